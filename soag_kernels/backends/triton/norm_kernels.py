"""The gate's norm, in both directions: `unit = (z − mean) rstd`, and then any weight and bias.

A *line* is what one mean is taken over: a column of `z`, [batch, width], for "batch", and a row for "layer".
"""

import triton
import triton.language as tl

from .blocks import load_matrix, load_vector
from .tiles import NORM_STEP

_STEP = tl.constexpr(NORM_STEP)


@triton.jit
def _locate_lines(
    line: tl.tensor, start: tl.tensor, lines: tl.tensor, length: tl.tensor, NORM: tl.constexpr
) -> tl.tensor:
    """The offsets of a step along some lines, [lines, step], and which of them exist."""
    line, along = line[:, None], start + tl.arange(0, _STEP)[None, :]
    offsets = line * length + along if NORM == "layer" else along * lines + line
    return offsets, (line < lines) & (along < length)


@triton.jit
def _statistics(
    z_ptr: tl.tensor, line: tl.tensor, lines: tl.tensor, length: tl.tensor, NORM: tl.constexpr
) -> tl.tensor:
    """The mean of some lines, and then their variance about it."""
    PRECISE: tl.constexpr = z_ptr.dtype.element_ty
    total, squares = tl.zeros(line.shape, PRECISE), tl.zeros(line.shape, PRECISE)
    for start in range(0, length, _STEP):
        offsets, inside = _locate_lines(line, start, lines, length, NORM)
        total += tl.sum(tl.load(z_ptr + offsets, mask=inside, other=0.0), 1)
    mean = total / tl.cast(length, PRECISE)
    for start in range(0, length, _STEP):
        offsets, inside = _locate_lines(line, start, lines, length, NORM)
        centred = tl.where(inside, tl.load(z_ptr + offsets, mask=inside, other=0.0) - mean[:, None], 0.0)
        squares += tl.sum(centred * centred, 1)
    return mean, squares / tl.cast(length, PRECISE)


@triton.jit
def _move(running_ptr: tl.tensor, n: tl.tensor, width: tl.tensor, value: tl.tensor, momentum: tl.tensor) -> None:
    step = tl.full((), momentum, value.dtype)
    moved = (1 - step) * load_vector(running_ptr, n, width).to(value.dtype) + step * value
    tl.store(running_ptr + n, moved, mask=n < width)


@triton.jit
def standardise(
    z_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    variance_ptr: tl.tensor,
    count_ptr: tl.tensor,
    rstd_ptr: tl.tensor,
    sample: tl.tensor,
    n: tl.tensor,
    first_samples: tl.tensor,
    first_entries: tl.tensor,
    batch: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    momentum: tl.tensor,
    NORM: tl.constexpr,
) -> tl.tensor:
    """A tile of `unit`. Each tile of a line finds its statistics. The first stores `rstd`, and moves running ones."""
    PRECISE: tl.constexpr = z_ptr.dtype.element_ty
    if NORM == "layer":
        mean, variance = _statistics(z_ptr, sample, batch, width, NORM)
    elif NORM == "batch":
        mean, variance = _statistics(z_ptr, n, width, batch, NORM)
        if mean_ptr is not None:  # noqa: SIM102  The outer test is the compiler's, and the inner one the program's.
            if first_samples:
                _move(mean_ptr, n, width, mean, momentum)
                _move(variance_ptr, n, width, variance * (batch.to(PRECISE) / (batch - 1).to(PRECISE)), momentum)
        if count_ptr is not None:  # noqa: SIM102
            if first_samples & first_entries:
                tl.store(count_ptr, tl.load(count_ptr) + 1)
    else:
        mean, variance = load_vector(mean_ptr, n, width).to(PRECISE), load_vector(variance_ptr, n, width).to(PRECISE)
    rstd = 1 / tl.sqrt(variance + tl.full((), eps, PRECISE))
    z = load_matrix(z_ptr, sample[:, None], n[None, :], batch, width)
    if NORM == "layer":
        tl.store(rstd_ptr + sample, rstd, mask=(sample < batch) & first_entries)
        unit = (z - mean[:, None]) * rstd[:, None]
    else:
        tl.store(rstd_ptr + n, rstd, mask=(n < width) & first_samples)
        unit = (z - mean[None, :]) * rstd[None, :]
    return unit


@triton.jit
def affine(tile: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, n: tl.tensor, width: tl.tensor) -> tl.tensor:
    """`tile * weight + bias` for its columns `n`, without whichever is None."""
    if weight_ptr is not None:
        tile *= load_vector(weight_ptr, n, width).to(tile.dtype)[None, :]
    if bias_ptr is not None:
        tile += load_vector(bias_ptr, n, width).to(tile.dtype)[None, :]
    return tile


@triton.jit
def standardise_backward(
    dunit_ptr: tl.tensor,
    unit_ptr: tl.tensor,
    rstd_ptr: tl.tensor,
    dz_ptr: tl.tensor,
    line: tl.tensor,
    lines: tl.tensor,
    length: tl.tensor,
    NORM: tl.constexpr,
) -> None:
    """Stores `dz = rstd (dunit − mean(dunit) − unit mean(dunit unit))` for some whole lines."""
    PRECISE: tl.constexpr = dz_ptr.dtype.element_ty
    plain, weighted = tl.zeros(line.shape, PRECISE), tl.zeros(line.shape, PRECISE)
    for start in range(0, length, _STEP):
        offsets, inside = _locate_lines(line, start, lines, length, NORM)
        dunit = tl.load(dunit_ptr + offsets, mask=inside, other=0.0)
        plain += tl.sum(dunit, 1)
        weighted += tl.sum(dunit * tl.load(unit_ptr + offsets, mask=inside, other=0.0), 1)
    plain, weighted = plain / tl.cast(length, PRECISE), weighted / tl.cast(length, PRECISE)
    rstd = load_vector(rstd_ptr, line, lines)
    for start in range(0, length, _STEP):
        offsets, inside = _locate_lines(line, start, lines, length, NORM)
        dz = tl.load(dunit_ptr + offsets, mask=inside, other=0.0) - plain[:, None]
        dz -= tl.load(unit_ptr + offsets, mask=inside, other=0.0) * weighted[:, None]
        tl.store(dz_ptr + offsets, dz * rstd[:, None], mask=inside)


@triton.jit(do_not_specialize=["batch"])
def layer_norm_backward_kernel(
    dunit_ptr: tl.tensor,
    unit_ptr: tl.tensor,
    rstd_ptr: tl.tensor,
    dz_ptr: tl.tensor,
    batch: tl.tensor,
    width: tl.tensor,
    BLOCK_S: tl.constexpr,
) -> None:
    """`dz` from `dunit`, [batch, width], whose rows come from many programs. A program owns some samples."""
    sample = tl.program_id(0) * BLOCK_S + tl.arange(0, BLOCK_S)
    standardise_backward(dunit_ptr, unit_ptr, rstd_ptr, dz_ptr, sample, batch, width, "layer")
