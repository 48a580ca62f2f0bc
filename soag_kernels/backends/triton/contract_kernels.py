"""The moments form's contractions of `stats` with the weights. None reads `x`, and all keep fp32 accuracy.

`stats` is [batch, channels + 2, channels]. With `x' = x − shift`, its rows are the mean of `x' x'ᵀ`, then `drift`, the
mean of `x'`, then `shift`. So `μ = shift + drift` and `S = mean(x' x'ᵀ) − drift driftᵀ`, and the statistics of split
pixels simply add up.

`dstats` is [batch, rows, channels]: the symmetric `G`, twice the gradient of `S`, then rows that add up to `g`, the
gradient of `μ`.
"""

import triton
import triton.language as tl

from . import tiles
from .blocks import divide, dot, load_bias, load_matrix, load_vector, load_weight
from .launch import Chain
from .tiles import cdiv


@triton.jit
def load_drift(stats_ptr: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    return load_vector(stats_ptr + CHANNELS * CHANNELS, channel, CHANNELS)


@triton.jit
def load_mean(stats_ptr: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    shift = load_vector(stats_ptr + (CHANNELS + 1) * CHANNELS, channel, CHANNELS)
    return shift.to(TYPE) + load_drift(stats_ptr, channel, CHANNELS).to(TYPE)


@triton.jit
def store_symmetric(
    pointer: tl.tensor, tile: tl.tensor, row: tl.tensor, column: tl.tensor, mirror: tl.tensor, CHANNELS: tl.constexpr
) -> None:
    """Store a tile of a symmetric matrix, and with `mirror` its image across the diagonal."""
    row, column = row[:, None].to(tl.int64), column[None, :].to(tl.int64)
    mask = (row < CHANNELS) & (column < CHANNELS)
    tl.store(pointer + row * CHANNELS + column, tile, mask=mask)
    if mirror:
        tl.store(pointer + column * CHANNELS + row, tile, mask=mask)


@triton.jit
def _project_mean(
    stats_ptr: tl.tensor,
    share_ptr: tl.tensor,
    weight_a_ptr: tl.tensor,
    weight_b_ptr: tl.tensor,
    bias_a_ptr: tl.tensor,
    bias_b_ptr: tl.tensor,
    sample: tl.tensor,
    n: tl.tensor,
    width: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    SUM: tl.constexpr,
) -> tl.tensor:
    """Rows `n` of `u = A μ + a` and `v = B μ + b`, summed in the type `SUM`. They are 0 if no pixel is real."""
    PRECISE: tl.constexpr = stats_ptr.dtype.element_ty
    u, v = load_bias(bias_a_ptr, n, width, PRECISE).to(SUM), load_bias(bias_b_ptr, n, width, PRECISE).to(SUM)
    for k in range(0, CHANNELS, BLOCK_C):
        channel = k + tl.arange(0, BLOCK_C)
        mean = load_mean(stats_ptr, channel, CHANNELS, SUM)[None, :]
        u += tl.sum(load_weight(weight_a_ptr, n, channel, width, CHANNELS, PRECISE).to(SUM) * mean, 1)
        v += tl.sum(load_weight(weight_b_ptr, n, channel, width, CHANNELS, PRECISE).to(SUM) * mean, 1)
    if share_ptr is not None:
        some = tl.load(share_ptr + sample) > 0
        u, v = tl.where(some, u, 0.0), tl.where(some, v, 0.0)
    return u.to(PRECISE), v.to(PRECISE)


@triton.jit
def contract(
    stats_ptr: tl.tensor,
    share_ptr: tl.tensor,
    weight_a_ptr: tl.tensor,
    weight_b_ptr: tl.tensor,
    bias_a_ptr: tl.tensor,
    bias_b_ptr: tl.tensor,
    z_ptr: tl.tensor,
    sample: tl.tensor,
    n: tl.tensor,
    width: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Stores some of a sample's `z[n] = A[n] S B[n]ᵀ + u[n] v[n]`. `stats_ptr` points at that sample's."""
    PRECISE: tl.constexpr = stats_ptr.dtype.element_ty
    lane = tl.arange(0, BLOCK_C)
    u, v = _project_mean(
        stats_ptr, share_ptr, weight_a_ptr, weight_b_ptr, bias_a_ptr, bias_b_ptr,
        sample, n, width, CHANNELS, BLOCK_C, PRECISE,
    )  # fmt: skip
    z = u * v
    for j in range(0, CHANNELS, BLOCK_C):
        column = j + lane[None, :]
        a_s = tl.zeros((n.shape[0], BLOCK_C), PRECISE)
        for i in range(0, CHANNELS, BLOCK_C):
            row = i + lane[:, None]
            # Read across the diagonal: fp32 tensor cores want the summed index adjacent in memory.
            covariance = load_matrix(stats_ptr, column, row, CHANNELS, CHANNELS)
            covariance -= load_drift(stats_ptr, row, CHANNELS) * load_drift(stats_ptr, column, CHANNELS)
            a_s = dot(load_weight(weight_a_ptr, n, i + lane, width, CHANNELS, PRECISE), covariance, a_s, False)
        z += tl.sum(a_s * load_weight(weight_b_ptr, n, j + lane, width, CHANNELS, PRECISE), 1)
    tl.store(z_ptr + sample.to(tl.int64) * width + n, z, mask=n < width)


@triton.jit
def _contract_kernel(
    stats_ptr: tl.tensor,
    share_ptr: tl.tensor,
    weight_a_ptr: tl.tensor,
    weight_b_ptr: tl.tensor,
    bias_a_ptr: tl.tensor,
    bias_b_ptr: tl.tensor,
    z_ptr: tl.tensor,
    width: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """`z`, [batch, width], from `stats`. A program owns some `n` of one sample."""
    sample, block = divide(tl.program_id(0), tl.cdiv(width, BLOCK_N))
    stats_ptr += sample.to(tl.int64) * (CHANNELS + 2) * CHANNELS
    contract(
        stats_ptr, share_ptr, weight_a_ptr, weight_b_ptr, bias_a_ptr, bias_b_ptr, z_ptr,
        sample, block * BLOCK_N + tl.arange(0, BLOCK_N), width, CHANNELS, BLOCK_C,
    )  # fmt: skip


def plan_contract(chain: Chain) -> None:
    batch, channels, *_ = chain.problem.image
    tile = tiles.choose("contract", 4, channels)
    chain.add(_contract_kernel, batch * cdiv(chain.problem.width, tile.width), tile)


@triton.jit(do_not_specialize=["matrix_programs", "rows"])
def _contract_stats_kernel(
    stats_ptr: tl.tensor,
    share_ptr: tl.tensor,
    weight_a_ptr: tl.tensor,
    weight_b_ptr: tl.tensor,
    bias_a_ptr: tl.tensor,
    bias_b_ptr: tl.tensor,
    dz_ptr: tl.tensor,
    dstats_ptr: tl.tensor,
    duv_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    matrix_programs: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """`dstats`, [batch, rows, channels], and `duv = (dz v, dz u)`, [batch, 2, width]. Two jobs share the launch.

    The first `matrix_programs` each own a tile, on or above the diagonal, of `G = Aᵀ diag(dz) B + Bᵀ diag(dz) A`.
    The rest each own `2 BLOCK_N` entries of one sample's `du` and `dv`, and their part of `g = Aᵀ du + Bᵀ dv`.
    """
    PRECISE: tl.constexpr = stats_ptr.dtype.element_ty
    BLOCKS: tl.constexpr = (CHANNELS + BLOCK_C - 1) // BLOCK_C
    lane = tl.arange(0, BLOCK_C)
    if tl.program_id(0) >= matrix_programs:
        sample, part = divide(tl.program_id(0) - matrix_programs, rows - CHANNELS)
        n = part * 2 * BLOCK_N + tl.arange(0, 2 * BLOCK_N)
        stats_ptr += sample.to(tl.int64) * (CHANNELS + 2) * CHANNELS
        dstats_ptr += (sample.to(tl.int64) * rows + CHANNELS + part) * CHANNELS
        duv_ptr += sample.to(tl.int64) * 2 * width
        dz = load_vector(dz_ptr + sample.to(tl.int64) * width, n, width)
        # In fp64: the weights' gradients multiply these by `μ`, which magnifies whatever cancels in `A μ`.
        u, v = _project_mean(
            stats_ptr, share_ptr, weight_a_ptr, weight_b_ptr, bias_a_ptr, bias_b_ptr,
            sample, n, width, CHANNELS, BLOCK_C, tl.float64,
        )  # fmt: skip
        du, dv = dz * v, dz * u
        tl.store(duv_ptr + n, du, mask=n < width)
        tl.store(duv_ptr + width + n, dv, mask=n < width)
        for k in range(0, CHANNELS, BLOCK_C):
            terms = du[:, None] * load_weight(weight_a_ptr, n, k + lane, width, CHANNELS, PRECISE)
            terms += dv[:, None] * load_weight(weight_b_ptr, n, k + lane, width, CHANNELS, PRECISE)
            tl.store(dstats_ptr + k + lane, tl.sum(terms, 0), mask=k + lane < CHANNELS)
        return

    sample, block = divide(tl.program_id(0), BLOCKS * BLOCKS)
    i, j = divide(block, BLOCKS)
    if (i > j) | (dx_ptr is None):  # Only `dx` needs `G`.
        return
    row, column = i * BLOCK_C + lane, j * BLOCK_C + lane
    dz_ptr += sample.to(tl.int64) * width
    steps = tl.cdiv(width, BLOCK_N)
    tile = tl.zeros((BLOCK_C, BLOCK_C), PRECISE)
    # On the diagonal the second term is the first's transpose.
    for step in range(tl.where(i == j, steps, 2 * steps)):
        swap = step >= steps
        n = (step - tl.where(swap, steps, 0)) * BLOCK_N + tl.arange(0, BLOCK_N)
        left = load_matrix(tl.where(swap, weight_b_ptr, weight_a_ptr), n[None, :], row[:, None], width, CHANNELS)
        right = load_weight(tl.where(swap, weight_a_ptr, weight_b_ptr), n, column, width, CHANNELS, PRECISE)
        tile = dot(left.to(PRECISE) * load_vector(dz_ptr, n, width)[None, :], right, tile, False)
    if i == j:
        tile += tl.trans(tile)
    store_symmetric(dstats_ptr + sample.to(tl.int64) * rows * CHANNELS, tile, row, column, i != j, CHANNELS)


@triton.jit(do_not_specialize=["batch"])
def _contract_weights_kernel(
    stats_ptr: tl.tensor,
    weight_a_ptr: tl.tensor,
    weight_b_ptr: tl.tensor,
    dz_ptr: tl.tensor,
    duv_ptr: tl.tensor,
    dweight_a_ptr: tl.tensor,
    dweight_b_ptr: tl.tensor,
    dbias_a_ptr: tl.tensor,
    dbias_b_ptr: tl.tensor,
    batch: tl.tensor,
    width: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """`dA[n] = T[n] B[n] + Σ du[n] μ` and `da[n] = Σ du[n]`, where `T[n] = Σ dz[n] S`; `dB` and `db` likewise.

    A program owns some `n` of one channel, and sums over the whole batch. It builds its row of `T` a tile at a time.
    """
    PRECISE: tl.constexpr = stats_ptr.dtype.element_ty
    channel, block = divide(tl.program_id(0), tl.cdiv(width, BLOCK_N))
    n, lane = block * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_S)
    row = channel.to(tl.int64) * CHANNELS

    sum_du, sum_dv = tl.zeros((BLOCK_S, BLOCK_N), PRECISE), tl.zeros((BLOCK_S, BLOCK_N), PRECISE)
    sum_du_mean, sum_dv_mean = sum_du, sum_dv
    for start in range(0, batch, BLOCK_S):
        sample = start + lane[:, None].to(tl.int64)
        drift_ptr = stats_ptr + (sample * (CHANNELS + 2) + CHANNELS) * CHANNELS + channel
        mean = tl.load(drift_ptr, mask=sample < batch, other=0.0)
        mean += tl.load(drift_ptr + CHANNELS, mask=sample < batch, other=0.0)
        du = load_matrix(duv_ptr, 2 * sample, n[None, :], 2 * batch.to(tl.int64), width)
        dv = load_matrix(duv_ptr, 2 * sample + 1, n[None, :], 2 * batch.to(tl.int64), width)
        sum_du, sum_dv = sum_du + du, sum_dv + dv
        sum_du_mean, sum_dv_mean = sum_du_mean + du * mean, sum_dv_mean + dv * mean
    if channel == 0:
        if dbias_a_ptr is not None:
            tl.store(dbias_a_ptr + n, tl.sum(sum_du, 0), mask=n < width)
        if dbias_b_ptr is not None:
            tl.store(dbias_b_ptr + n, tl.sum(sum_dv, 0), mask=n < width)

    dweight_a, dweight_b = tl.sum(sum_du_mean, 0), tl.sum(sum_dv_mean, 0)
    for j in range(0, CHANNELS, BLOCK_C):
        column = j + tl.arange(0, BLOCK_C)[None, :]
        t = tl.zeros((BLOCK_N, BLOCK_C), PRECISE)
        for start in range(0, batch, BLOCK_S):
            present = start + lane[:, None] < batch
            sample_ptr = stats_ptr + (start + lane[:, None]).to(tl.int64) * (CHANNELS + 2) * CHANNELS
            mask = present & (column < CHANNELS)
            drift = tl.load(sample_ptr + CHANNELS * CHANNELS + channel, mask=present, other=0.0)
            covariance = tl.load(sample_ptr + row + column, mask=mask, other=0.0)
            covariance -= drift * tl.load(sample_ptr + CHANNELS * CHANNELS + column, mask=mask, other=0.0)
            t = dot(load_matrix(dz_ptr, start + lane[None, :], n[:, None], batch, width), covariance, t, False)
        dweight_a += tl.sum(t * load_matrix(weight_b_ptr, n[:, None], column, width, CHANNELS).to(PRECISE), 1)
        dweight_b += tl.sum(t * load_matrix(weight_a_ptr, n[:, None], column, width, CHANNELS).to(PRECISE), 1)

    tl.store(dweight_a_ptr + n.to(tl.int64) * CHANNELS + channel, dweight_a, mask=n < width)
    tl.store(dweight_b_ptr + n.to(tl.int64) * CHANNELS + channel, dweight_b, mask=n < width)


def plan_contract_backward(chain: Chain) -> int:
    """Returns the rows of `dstats`."""
    (batch, channels, *_), width = chain.problem.image, chain.problem.width
    tile = tiles.choose("contract_stats", 4, channels)
    parts = cdiv(width, 2 * tile.width)
    chain.temporary("dstats", batch, channels + parts, channels)
    chain.temporary("duv", batch, 2, width)
    matrix_programs, rows = batch * cdiv(channels, tile.channels) ** 2, channels + parts
    programs, needed = matrix_programs + batch * parts, ("dx", "dweight_a")
    chain.add(_contract_stats_kernel, programs, tile, only_for=needed, matrix_programs=matrix_programs, rows=rows)
    tile = tiles.choose("contract_weights", 4, channels)
    chain.add(_contract_weights_kernel, channels * cdiv(width, tile.width), tile, only_for=("dweight_a",))
    return rows
