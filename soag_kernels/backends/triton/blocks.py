"""Pieces that the kernels share."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def divide(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return index // size, index % size


@triton.jit
def span_of(index: tl.tensor, pixels: tl.tensor, span: tl.tensor, BLOCK_P: tl.constexpr) -> tl.tensor:
    """Decode `sample * splits + split` into the sample, the split's first pixel and the pixel after its last."""
    sample, split = divide(index, tl.cdiv(tl.cdiv(pixels, BLOCK_P), span))
    first = split.to(tl.int64) * span * BLOCK_P
    return sample.to(tl.int64), first, tl.minimum(first + span * BLOCK_P, pixels)


@triton.jit
def locate(
    sample: tl.tensor,
    start: tl.tensor,
    channel: tl.tensor,
    pixel: tl.tensor,
    pixels: tl.tensor,
    channels: tl.tensor,
    CHANNELS_LAST: tl.constexpr,
) -> tl.tensor:
    """The 64-bit offsets of `x[sample, channel, start + pixel]`, and which of them exist."""
    start = tl.cast(start, tl.int64)
    origin = tl.cast(sample, tl.int64) * pixels * channels
    if CHANNELS_LAST:
        offsets = origin + start * channels + (pixel * channels + channel)
    else:
        offsets = origin + start + (channel.to(tl.int64) * pixels + pixel)
    return offsets, (channel < channels) & (pixel < tl.minimum(pixels - start, 1 << 30).to(tl.int32))


@triton.jit
def load_vector(pointer: tl.tensor, index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.load(pointer + index, mask=index < size, other=0.0)


@triton.jit
def load_matrix(
    pointer: tl.tensor, row: tl.tensor, column: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    """A tile of a row-major matrix, padded with zeros. `row` and `column` broadcast to the tile, either way round."""
    return tl.load(pointer + (row.to(tl.int64) * columns + column), mask=(row < rows) & (column < columns), other=0.0)


@triton.jit
def store_matrix(
    pointer: tl.tensor, tile: tl.tensor, row: tl.tensor, column: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> None:
    tl.store(pointer + (row.to(tl.int64) * columns + column), tile, mask=(row < rows) & (column < columns))


@triton.jit
def load_weight(
    pointer: tl.tensor, n: tl.tensor, channel: tl.tensor, width: tl.tensor, CHANNELS: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    return load_matrix(pointer, n[:, None], channel[None, :], width, CHANNELS).to(TYPE)


@triton.jit
def load_bias(pointer: tl.tensor, index: tl.tensor, width: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    """Zeros where the projection has no bias."""
    bias = tl.zeros(index.shape, PRECISE)
    if pointer is not None:
        bias = load_vector(pointer, index, width).to(PRECISE)
    return bias


@triton.jit
def store_dx(
    dx_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    dx: tl.tensor,
    offsets: tl.tensor,
    inside: tl.tensor,
    real: tl.tensor,
    sample: tl.tensor,
    channel: tl.tensor,
    CHANNELS: tl.constexpr,
    PIXEL_AXIS: tl.constexpr,
) -> None:
    """Store the pool's `dx`, plus any `dy * factor`. Given `real`, other pixels get just `dy`, or 0."""
    dy = tl.zeros(dx.shape, dx.dtype)
    if dy_ptr is not None:
        dy = tl.load(dy_ptr + offsets, mask=inside, other=0.0).to(dx.dtype)
        dx += dy * tl.expand_dims(load_vector(factor_ptr + sample * CHANNELS, channel, CHANNELS), PIXEL_AXIS)
    if real is not None:
        dx = tl.where(real, dx, dy)
    tl.store(dx_ptr + offsets, dx, mask=inside)


@triton.jit
def _round_to_tf32(x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, TF32: tl.constexpr) -> tl.tensor:
    """`total + a @ b` on tensor cores. fp32 operands keep fp32 accuracy, unless `TF32`."""
    if INTERPRETED:  # Its bf16 dot multiplies raw bits. It ignores the precision, which a test emulates.
        PRECISION: tl.constexpr = "tf32" if TF32 else "tf32x3"
        total = tl.dot(a.to(total.dtype), b.to(total.dtype), total, input_precision=PRECISION, out_dtype=total.dtype)
    elif a.dtype != tl.float32:
        total = tl.dot(a, b, total, input_precision="ieee")
    elif TF32:  # Left alone, tensor cores truncate, and the bias survives the pool.
        total = tl.dot(_round_to_tf32(a), _round_to_tf32(b), total, input_precision="tf32")
    else:
        total = tl.dot(a, b, total, input_precision="tf32x3")
    return total


@triton.jit
def add_row_sums(a: tl.tensor, sums: tl.tensor, TF32: tl.constexpr) -> tl.tensor:
    """Add each row's sum to all 16 columns of `sums`.

    It is a dot because a pipelined tile that feeds both `tl.sum` and a dot has raced (triton-lang/triton 6691).
    """
    return dot(a, tl.full((a.shape[1], 16), 1, sums.dtype).to(a.dtype), sums, TF32)


@triton.jit
def row_sums(sums: tl.tensor) -> tl.tensor:
    """One column of what `add_row_sums` gave, NaN included."""
    return tl.sum(tl.where(tl.arange(0, 16)[None, :] == 0, sums, 0.0), 1)


@triton.jit
def fp16_unit(largest: tl.tensor) -> tl.tensor:
    """What to divide by so that values up to `largest` neither overflow nor underflow fp16."""
    return tl.maximum(largest, 1e-30)
