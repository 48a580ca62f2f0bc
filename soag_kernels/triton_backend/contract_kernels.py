"""The moments form's contractions of `stats` with the weights. None reads `x`, and all keep fp32 accuracy."""

import triton
import triton.language as tl
from torch import Tensor

from ..backend import Weights
from . import tiles
from .blocks import divide, dot, load_bias, load_matrix, load_vector
from .launch import launch
from .moments_kernels import load_drift, load_mean, store_symmetric
from .tiles import cdiv


@triton.jit
def _project_mean(
    stats_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    n: tl.tensor,
    width: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    TYPE: tl.constexpr,
) -> tl.tensor:
    """Rows `n` of `W μ + bias`, summed in `TYPE`."""
    total = load_bias(bias_ptr, n, width, stats_ptr.dtype.element_ty).to(TYPE)
    for k in range(0, CHANNELS, BLOCK_C):
        channel = k + tl.arange(0, BLOCK_C)
        weight = load_matrix(weight_ptr, n[:, None], channel[None, :], width, CHANNELS).to(stats_ptr.dtype.element_ty)
        total += tl.sum(weight.to(TYPE) * load_mean(stats_ptr, channel, CHANNELS, TYPE)[None, :], 1)
    return total.to(stats_ptr.dtype.element_ty)


@triton.jit
def _contract_kernel(
    stats_ptr: tl.tensor,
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
    """`z[n] = A[n] S B[n]ᵀ + u[n] v[n]`, [batch, width]. A program owns some `n` of one sample."""
    PRECISE: tl.constexpr = stats_ptr.dtype.element_ty
    sample, block = divide(tl.program_id(0), tl.cdiv(width, BLOCK_N))
    stats_ptr += sample.to(tl.int64) * (CHANNELS + 2) * CHANNELS
    n, lane = block * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_C)
    z = _project_mean(stats_ptr, weight_a_ptr, bias_a_ptr, n, width, CHANNELS, BLOCK_C, PRECISE)
    z *= _project_mean(stats_ptr, weight_b_ptr, bias_b_ptr, n, width, CHANNELS, BLOCK_C, PRECISE)
    for j in range(0, CHANNELS, BLOCK_C):
        column = j + lane[None, :]
        a_s = tl.zeros((BLOCK_N, BLOCK_C), PRECISE)
        for i in range(0, CHANNELS, BLOCK_C):
            row = i + lane[:, None]
            # Read across the diagonal: fp32 tensor cores want the summed index adjacent in memory.
            covariance = load_matrix(stats_ptr, column, row, CHANNELS, CHANNELS)
            covariance -= load_drift(stats_ptr, row, CHANNELS) * load_drift(stats_ptr, column, CHANNELS)
            a = load_matrix(weight_a_ptr, n[:, None], i + lane[None, :], width, CHANNELS).to(PRECISE)
            a_s = dot(a, covariance, a_s, False)
        z += tl.sum(a_s * load_matrix(weight_b_ptr, n[:, None], column, width, CHANNELS).to(PRECISE), 1)
    tl.store(z_ptr + sample.to(tl.int64) * width + n, z, mask=n < width)


def contract(stats: Tensor, weights: Weights) -> Tensor:
    batch, _, channels = stats.shape
    width = weights.weight_a.shape[0]
    tile = tiles.choose("contract", 4, channels)
    z = stats.new_empty((batch, width))
    launch(_contract_kernel, batch * cdiv(width, tile.width), tile, (stats, *weights, z), width, channels)
    return z


@triton.jit(do_not_specialize=["batch"])
def _contract_stats_kernel(
    stats_ptr: tl.tensor,
    weight_a_ptr: tl.tensor,
    weight_b_ptr: tl.tensor,
    bias_a_ptr: tl.tensor,
    bias_b_ptr: tl.tensor,
    dz_ptr: tl.tensor,
    dstats_ptr: tl.tensor,
    duv_ptr: tl.tensor,
    batch: tl.tensor,
    width: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """`dstats`, and `duv = (dz v, dz u)`, [batch, 2, width].

    The first programs each own some of a sample's `g = Aᵀ du + Bᵀ dv`, and write `duv`. Each of the rest owns a tile,
    on or above the diagonal, of a sample's `G = Aᵀ diag(dz) B + Bᵀ diag(dz) A`.
    """
    PRECISE: tl.constexpr = stats_ptr.dtype.element_ty
    index, i = divide(tl.program_id(0), tl.cdiv(CHANNELS, BLOCK_C))
    role, sample = divide(index, batch)
    sample = sample.to(tl.int64)
    stats_ptr += sample * (CHANNELS + 2) * CHANNELS
    dstats_ptr += sample * (CHANNELS + 1) * CHANNELS
    dz_ptr += sample * width
    duv_ptr += sample * 2 * width
    row, j = i * BLOCK_C + tl.arange(0, BLOCK_C), role - 1

    if role == 0:
        terms = tl.zeros((BLOCK_N, BLOCK_C), PRECISE)
        for start in range(0, width, BLOCK_N):
            n = start + tl.arange(0, BLOCK_N)
            dz = load_vector(dz_ptr, n, width)
            # In fp64: the weights' gradients multiply these by `μ`, which magnifies what cancels in `W μ`.
            du = dz * _project_mean(stats_ptr, weight_b_ptr, bias_b_ptr, n, width, CHANNELS, BLOCK_C, tl.float64)
            dv = dz * _project_mean(stats_ptr, weight_a_ptr, bias_a_ptr, n, width, CHANNELS, BLOCK_C, tl.float64)
            terms += du[:, None] * load_matrix(weight_a_ptr, n[:, None], row[None, :], width, CHANNELS).to(PRECISE)
            terms += dv[:, None] * load_matrix(weight_b_ptr, n[:, None], row[None, :], width, CHANNELS).to(PRECISE)
            tl.store(duv_ptr + n, du, mask=(n < width) & (i == 0))
            tl.store(duv_ptr + width + n, dv, mask=(n < width) & (i == 0))
        tl.store(dstats_ptr + CHANNELS * CHANNELS + row, tl.sum(terms, 0), mask=row < CHANNELS)
    elif i <= j:
        column = j * BLOCK_C + tl.arange(0, BLOCK_C)
        steps = tl.cdiv(width, BLOCK_N)
        tile = tl.zeros((BLOCK_C, BLOCK_C), PRECISE)
        # On the diagonal the second term is the first's transpose.
        for step in range(tl.where(i == j, steps, 2 * steps)):
            swap = step >= steps
            n = (step - tl.where(swap, steps, 0)) * BLOCK_N + tl.arange(0, BLOCK_N)
            left = load_matrix(tl.where(swap, weight_b_ptr, weight_a_ptr), n[None, :], row[:, None], width, CHANNELS)
            right_ptr = tl.where(swap, weight_a_ptr, weight_b_ptr)
            right = load_matrix(right_ptr, n[:, None], column[None, :], width, CHANNELS)
            tile = dot(left.to(PRECISE) * load_vector(dz_ptr, n, width)[None, :], right.to(PRECISE), tile, False)
        if i == j:
            tile += tl.trans(tile)
        store_symmetric(dstats_ptr, tile, row, column, i != j, CHANNELS)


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
    BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """`dA[n] = T[n] B[n] + Σ du[n] μ` and `da[n] = Σ du[n]`, where `T[n] = Σ dz[n] S`; `dB` and `db` likewise.

    A program owns some `n` of one channel, and sums over the whole batch. It builds its row of `T` a tile at a time.
    """
    PRECISE: tl.constexpr = stats_ptr.dtype.element_ty
    channel, block = divide(tl.program_id(0), tl.cdiv(width, BLOCK_N))
    n, lane = block * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_P)
    row = channel.to(tl.int64) * CHANNELS

    dweight_a, dweight_b = tl.zeros((BLOCK_N,), PRECISE), tl.zeros((BLOCK_N,), PRECISE)
    dbias_a, dbias_b = tl.zeros((BLOCK_N,), PRECISE), tl.zeros((BLOCK_N,), PRECISE)
    for start in range(0, batch, BLOCK_P):
        sample = start + lane[:, None].to(tl.int64)
        drift_ptr = stats_ptr + (sample * (CHANNELS + 2) + CHANNELS) * CHANNELS + channel
        mean = tl.load(drift_ptr, mask=sample < batch, other=0.0)
        mean += tl.load(drift_ptr + CHANNELS, mask=sample < batch, other=0.0)
        du = load_matrix(duv_ptr, 2 * sample, n[None, :], 2 * batch.to(tl.int64), width)
        dv = load_matrix(duv_ptr, 2 * sample + 1, n[None, :], 2 * batch.to(tl.int64), width)
        dweight_a += tl.sum(du * mean, 0)
        dweight_b += tl.sum(dv * mean, 0)
        if channel == 0:
            dbias_a += tl.sum(du, 0)
            dbias_b += tl.sum(dv, 0)

    for j in range(0, CHANNELS, BLOCK_C):
        column = j + tl.arange(0, BLOCK_C)[None, :]
        t = tl.zeros((BLOCK_N, BLOCK_C), PRECISE)
        for start in range(0, batch, BLOCK_P):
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
    if dbias_a_ptr is not None:
        tl.store(dbias_a_ptr + n, dbias_a, mask=(n < width) & (channel == 0))
    if dbias_b_ptr is not None:
        tl.store(dbias_b_ptr + n, dbias_b, mask=(n < width) & (channel == 0))


def contract_backward(
    stats: Tensor, weights: Weights, dz: Tensor, need_input: bool, need_weights: bool
) -> tuple[Tensor | None, Weights | None]:
    batch, _, channels = stats.shape
    width = dz.shape[1]
    tile = tiles.choose("contract_stats", 4, channels)
    blocks = cdiv(channels, tile.channels)
    dstats, duv = stats.new_empty((batch, channels + 1, channels)), stats.new_empty((batch, 2, width))
    programs = batch * blocks * (1 + blocks if need_input else 1)
    launch(_contract_stats_kernel, programs, tile, (stats, *weights, dz, dstats, duv), batch, width, channels)

    gradients = None
    if need_weights:
        tile = tiles.choose("contract_weights", 4, channels)
        gradients = weights.empty_like()
        tensors = (stats, weights.weight_a, weights.weight_b, dz, duv, *gradients)
        launch(_contract_weights_kernel, channels * cdiv(width, tile.width), tile, tensors, batch, width, channels)
    return dstats if need_input else None, gradients
