"""The gate of a layer that `tiles.gate_is_small`, in fp32 whatever its parameters' types. Its offsets fit 32 bits.

`fc1` mixes samples with the norm, so it has a kernel each way. `fc2` is a sample's own, and the scale's kernels run it.
The forward pass keeps `unit` and `rstd` from the norm, `before`, which is the activation's input, `factor`, and
`slope`, the derivative of `factor` by the logits.
"""

import triton
import triton.language as tl

from ...operands import Problem, precise
from . import tiles
from .blocks import add_row_sums, divide, dot, load_matrix, load_vector, row_sums, store_matrix
from .launch import Buffer, Chain, Workspace
from .norm_kernels import affine, layer_norm_backward_kernel, standardise, standardise_backward
from .sum_kernels import add_up
from .tiles import LAYER_NORM_TILE, cdiv


def kept_buffers(problem: Problem, kept: Workspace) -> dict[str, Buffer]:
    assert problem.rule
    (batch, channels, *_), dtype, norm = problem.image, precise(problem.dtype), problem.rule.norm
    sizes = {"unit": problem.width, "before": problem.hidden, "factor": channels, "slope": channels}
    buffers = {name: kept.take(dtype, batch, size) for name, size in sizes.items()}
    if norm == "none":
        return buffers | {"z": buffers["unit"]}
    return buffers | {"rstd": kept.take(dtype, batch if norm == "layer" else problem.width)}


@triton.jit
def _activate(before: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        before = tl.where(before < 0, 0.0, before)  # `tl.maximum` would hide a NaN.
    elif ACTIVATION == "silu":
        before *= tl.sigmoid(before)
    return before


@triton.jit(do_not_specialize=["batch"])
def _fc1_kernel(
    z_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    norm_bias_ptr: tl.tensor,
    weight1_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    variance_ptr: tl.tensor,
    count_ptr: tl.tensor,
    unit_ptr: tl.tensor,
    rstd_ptr: tl.tensor,
    terms_ptr: tl.tensor,
    batch: tl.tensor,
    width: tl.tensor,
    hidden: tl.tensor,
    eps: tl.tensor,
    momentum: tl.tensor,
    NORM: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """The norm, and `terms`, [batch, blocks, hidden], which add up to `norm(z) W1ᵀ`. A program owns a tile of `z`."""
    blocks = tl.cdiv(width, BLOCK_N)
    i, j = divide(tl.program_id(0), blocks)
    sample, n = i * BLOCK_S + tl.arange(0, BLOCK_S), j * BLOCK_N + tl.arange(0, BLOCK_N)
    if NORM == "none":
        normed = load_matrix(z_ptr, sample[:, None], n[None, :], batch, width)
    else:
        unit = standardise(
            z_ptr,
            mean_ptr,
            variance_ptr,
            count_ptr,
            rstd_ptr,
            sample,
            n,
            i == 0,
            j == 0,
            batch,
            width,
            eps,
            momentum,
            NORM,
        )
        store_matrix(unit_ptr, unit, sample[:, None], n[None, :], batch, width)
        normed = tl.where(n[None, :] < width, affine(unit, norm_weight_ptr, norm_bias_ptr, n, width), 0.0)
    for start in range(0, hidden, BLOCK_H):
        h = start + tl.arange(0, BLOCK_H)[None, :]
        weight = load_matrix(weight1_ptr, h, n[:, None], hidden, width).to(normed.dtype)
        term = dot(normed, weight, tl.zeros((BLOCK_S, BLOCK_H), normed.dtype), False)
        store_matrix(terms_ptr, term, sample[:, None] * blocks + j, h, batch * blocks, hidden)


def plan_fc1(chain: Chain) -> int:
    """Returns the number of terms."""
    problem, tile = chain.problem, tiles.choose("fc1", 4, 1)
    batch, blocks = problem.image.batch, cdiv(problem.width, tile.width)
    chain.temporary("terms", batch, blocks, problem.hidden)
    chain.add(_fc1_kernel, cdiv(batch, tile.pixels) * blocks, tile)
    return blocks


@triton.jit
def fc2(
    terms_ptr: tl.tensor,
    bias1_ptr: tl.tensor,
    weight2_ptr: tl.tensor,
    bias2_ptr: tl.tensor,
    before_ptr: tl.tensor,
    sample: tl.tensor,
    channel: tl.tensor,
    first: tl.tensor,
    blocks: tl.tensor,
    hidden: tl.tensor,
    CHANNELS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> tl.tensor:
    """Some of a sample's logits, from `terms`. The program with its `first` channels stores `before`."""
    PRECISE: tl.constexpr = terms_ptr.dtype.element_ty
    logits = load_vector(bias2_ptr, channel, CHANNELS).to(PRECISE)
    for start in range(0, hidden, BLOCK_H):
        h = start + tl.arange(0, BLOCK_H)
        before = add_up(terms_ptr + sample * blocks * hidden, h, blocks, hidden, 8)
        before += load_vector(bias1_ptr, h, hidden).to(PRECISE)
        tl.store(before_ptr + sample * hidden + h, before, mask=(h < hidden) & first)
        weight = load_matrix(weight2_ptr, channel[:, None], h[None, :], CHANNELS, hidden).to(PRECISE)
        logits += tl.sum(weight * _activate(before, ACTIVATION)[None, :], 1)
    return logits


@triton.jit
def fc2_backward(
    dfactor_ptr: tl.tensor,
    slope_ptr: tl.tensor,
    weight2_ptr: tl.tensor,
    before_ptr: tl.tensor,
    dlogits_ptr: tl.tensor,
    dbefore_ptr: tl.tensor,
    sample: tl.tensor,
    hidden: tl.tensor,
    CHANNELS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    """Stores a sample's `dlogits = dfactor slope`, and `dbefore = (dlogits W2) activation′(before)`."""
    PRECISE: tl.constexpr = dfactor_ptr.dtype.element_ty
    for start in range(0, hidden, BLOCK_H):
        h, total = start + tl.arange(0, BLOCK_H), tl.zeros((BLOCK_H,), PRECISE)
        for k in range(0, CHANNELS, BLOCK_C):
            channel = k + tl.arange(0, BLOCK_C)
            dlogits = load_vector(dfactor_ptr + sample * CHANNELS, channel, CHANNELS)
            dlogits *= load_vector(slope_ptr + sample * CHANNELS, channel, CHANNELS)
            tl.store(dlogits_ptr + sample * CHANNELS + channel, dlogits, mask=(channel < CHANNELS) & (start == 0))
            weight = load_matrix(weight2_ptr, channel[:, None], h[None, :], CHANNELS, hidden).to(PRECISE)
            total += tl.sum(weight * dlogits[:, None], 0)
        before = load_vector(before_ptr + sample * hidden, h, hidden)
        if ACTIVATION == "relu":
            total = tl.where(before <= 0, 0.0, total)
        else:
            total *= tl.sigmoid(before) * (1 + before * tl.sigmoid(-before))
        tl.store(dbefore_ptr + sample * hidden + h, total, mask=h < hidden)


@triton.jit
def _linear_gradients(
    doutput_ptr: tl.tensor,
    input_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    norm_bias_ptr: tl.tensor,
    dweight_ptr: tl.tensor,
    dbias_ptr: tl.tensor,
    index: tl.tensor,
    batch: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    ACTIVATION: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    """One tile of a linear layer's `dweight`, [rows, columns], and `dbias`. Its input is remade from what was kept."""
    PRECISE: tl.constexpr = doutput_ptr.dtype.element_ty
    i, j = divide(index, tl.cdiv(columns, BLOCK_H))
    row, column = i * BLOCK_H + tl.arange(0, BLOCK_H), j * BLOCK_H + tl.arange(0, BLOCK_H)
    dweight, dbias = tl.zeros((BLOCK_H, BLOCK_H), PRECISE), tl.zeros((BLOCK_H, 16), PRECISE)
    for start in range(0, batch, BLOCK_S):
        sample = start + tl.arange(0, BLOCK_S)
        doutput = load_matrix(doutput_ptr, sample[None, :], row[:, None], batch, rows)
        kept = load_matrix(input_ptr, sample[:, None], column[None, :], batch, columns)
        remade = _activate(affine(kept, norm_weight_ptr, norm_bias_ptr, column, columns), ACTIVATION)
        dweight, dbias = dot(doutput, remade, dweight, False), add_row_sums(doutput, dbias, False)
    store_matrix(dweight_ptr, dweight, row[:, None], column[None, :], rows, columns)
    tl.store(dbias_ptr + row, row_sums(dbias), mask=(row < rows) & (j == 0))


@triton.jit(do_not_specialize=["batch"])
def _gate_backward_kernel(
    dlogits_ptr: tl.tensor,
    dbefore_ptr: tl.tensor,
    before_ptr: tl.tensor,
    unit_ptr: tl.tensor,
    rstd_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    norm_bias_ptr: tl.tensor,
    weight1_ptr: tl.tensor,
    dunit_ptr: tl.tensor,
    dz_ptr: tl.tensor,
    dnorm_weight_ptr: tl.tensor,
    dnorm_bias_ptr: tl.tensor,
    dweight1_ptr: tl.tensor,
    dbias1_ptr: tl.tensor,
    dweight2_ptr: tl.tensor,
    dbias2_ptr: tl.tensor,
    batch: tl.tensor,
    width: tl.tensor,
    hidden: tl.tensor,
    CHANNELS: tl.constexpr,
    NORM: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """All that sums over the batch. Three jobs share the launch.

    The first programs each own some `n` of the whole batch: `dbefore W1`, the norm's gradients, and `dz`, or for
    "layer" only `dunit`. The next each own a tile of the gradient of `fc1`, and the last a tile of that of `fc2`.
    """
    PRECISE: tl.constexpr = dz_ptr.dtype.element_ty
    index = tl.program_id(0) - tl.cdiv(width, BLOCK_N)
    if index >= 0:
        if dweight1_ptr is not None:
            later = index - tl.cdiv(hidden, BLOCK_H) * tl.cdiv(width, BLOCK_H)
            if later < 0:
                _linear_gradients(
                    dbefore_ptr, unit_ptr, norm_weight_ptr, norm_bias_ptr, dweight1_ptr, dbias1_ptr,
                    index, batch, hidden, width, "none", BLOCK_S // 2, BLOCK_H,
                )  # fmt: skip
            else:
                _linear_gradients(
                    dlogits_ptr, before_ptr, None, None, dweight2_ptr, dbias2_ptr,
                    later, batch, CHANNELS, hidden, ACTIVATION, BLOCK_S // 2, BLOCK_H,
                )  # fmt: skip
        return

    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    dweight, dbias = tl.zeros((BLOCK_N,), PRECISE), tl.zeros((BLOCK_N,), PRECISE)
    for start in range(0, batch, BLOCK_S):
        sample, dnormed = start + tl.arange(0, BLOCK_S)[:, None], tl.zeros((BLOCK_S, BLOCK_N), PRECISE)
        for k in range(0, hidden, BLOCK_H):
            h = k + tl.arange(0, BLOCK_H)
            weight = load_matrix(weight1_ptr, h[:, None], n[None, :], hidden, width).to(PRECISE)
            dnormed = dot(load_matrix(dbefore_ptr, sample, h[None, :], batch, hidden), weight, dnormed, False)
        dweight += tl.sum(dnormed * load_matrix(unit_ptr, sample, n[None, :], batch, width), 0)
        dbias += tl.sum(dnormed, 0)
        dunit = affine(dnormed, norm_weight_ptr, None, n, width)
        if dunit_ptr is None:  # The norm is no more than a fixed factor.
            store_matrix(dz_ptr, affine(dunit, rstd_ptr, None, n, width), sample, n[None, :], batch, width)
        else:
            store_matrix(dunit_ptr, dunit, sample, n[None, :], batch, width)
    if dnorm_weight_ptr is not None:
        tl.store(dnorm_weight_ptr + n, dweight, mask=n < width)
    if dnorm_bias_ptr is not None:
        tl.store(dnorm_bias_ptr + n, dbias, mask=n < width)
    if NORM == "batch":
        tl.debug_barrier()
        standardise_backward(dunit_ptr, unit_ptr, rstd_ptr, dz_ptr, n, width, batch, NORM)


def plan_gate_backward(chain: Chain) -> None:
    (batch, channels, *_), width, hidden = chain.problem.image, chain.problem.width, chain.problem.hidden
    tile, norm = tiles.choose("gate_backward", 4, 1), chain.scalars["NORM"]
    chain.temporary("dz", batch, width)
    if norm in ("batch", "layer"):
        chain.temporary("dunit", batch, width)
    weight_tiles = cdiv(hidden, tile.channels) * (cdiv(width, tile.channels) + cdiv(channels, tile.channels))
    chain.add(_gate_backward_kernel, cdiv(width, tile.width) + weight_tiles, tile)
    if norm == "layer":
        programs = cdiv(batch, LAYER_NORM_TILE.pixels)
        chain.add(layer_norm_backward_kernel, programs, LAYER_NORM_TILE, only_for=("dx", "dweight_a"))
