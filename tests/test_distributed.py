"""DistributedDataParallel, FSDP2 and DTensor, in two real processes over gloo."""

import copy
import os
import sys
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from dropin import BOTH, NEITHER, kernel_calls, small
from routes import needs_extension, off_the_kink, sample
from torch import nn

from soag_kernels import explain
from soag_kernels.testing import assert_accurate, reference_of


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def check_two_steps(model, wrap, rank, limit=torch.float32):
    """Each rank trains on half of a batch. The gradients are the reference's on all of it."""
    exact, x = reference_of(model), sample((4, 6, 5, 4), channels_last=True)
    wrapped = wrap(model)
    optimisers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, exact)]
    for _ in range(2):
        with kernel_calls() as seen:
            wrapped(x.chunk(2)[rank]).float().square().mean().backward()
        exact(x.double()).square().mean().backward()
        assert seen == BOTH
        got, want = ({name: whole(p.grad) for name, p in each.named_parameters()} for each in (model, exact))
        assert_accurate(got, want, limit)
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()


def run_rank(rank, store):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.distributed.tensor import Replicate, distribute_module, distribute_tensor

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    torch.set_warn_always(True)
    warnings.filterwarnings("error", "Grad strides")
    dist.init_process_group(
        "gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2, timeout=timedelta(minutes=5)
    )
    mesh = dist.device_mesh.DeviceMesh("cpu", [0, 1])
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(6, 6, 3), off_the_kink(small()), off_the_kink(small(width=7, bias=False)))

    for options in ({}, {"gradient_as_bucket_view": True, "find_unused_parameters": True}, {"static_graph": True}):
        twin = copy.deepcopy(model).to(memory_format=torch.channels_last)
        check_two_steps(twin, lambda m, options=options: nn.parallel.DistributedDataParallel(m, **options), rank)

    for dtype in (torch.float32, torch.bfloat16):

        def shard(model, dtype=dtype):
            for part in (model[1], model):
                fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype))
            return model

        check_two_steps(copy.deepcopy(model), shard, rank, dtype)

    layer, x = small(), sample((4, 6, 5, 4))
    want = reference_of(layer)(x.double())
    layer, x = distribute_module(layer, mesh), distribute_tensor(x, mesh, [Replicate()])
    assert "DTensor" in explain(layer, x).reason
    with kernel_calls() as seen:
        assert_accurate({"y": layer(x).full_tensor()}, {"y": want}, torch.float32)
    assert seen == NEITHER
    dist.destroy_process_group()


@needs_extension
@pytest.mark.skipif(not (dist.is_available() and dist.is_gloo_available()), reason="needs gloo")
def test_two_ranks_get_the_reference_gradients_with_no_stride_warning(tmp_path, capfd):
    torch.multiprocessing.spawn(run_rank, (str(tmp_path / "store"),), nprocs=2)
    assert "Grad strides" not in capfd.readouterr().err
