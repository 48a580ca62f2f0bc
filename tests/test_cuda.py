"""What only a GPU can show: sizes past 32 bits and the grid's limits, streams, devices, graphs and the compiler."""

import pytest
import torch
from dropin import call, check, layouts, small, upstream, with_input_gradient
from routes import TRITON, Pool, check_layer, check_pool, needs_cuda, off_the_kink, over, random_mask, sample
from torch import nn
from torch.utils.checkpoint import checkpoint

from soag_kernels import FusedSoAG, explain, second_order_pool
from soag_kernels.testing import assert_accurate, reference_of, results

pytestmark = [pytest.mark.gpu, needs_cuda]


@pytest.fixture(autouse=True)
def exact_products():
    """cuDNN's switch, which is on by default, would let the streamed form use TF32."""
    torch.compiler.reset()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
    torch.cuda.empty_cache()


def require_memory(gib):
    if torch.cuda.mem_get_info()[0] < gib * 2**30:
        pytest.skip(f"needs {gib} GiB of free GPU memory")


def on_gpu(shape=(3, 16, 9, 7), width=32, device="cuda"):
    return small(shape[1], width, device=device), sample(shape, device=device)


def exact_results(layer, x, dy):
    return results(reference_of(layer), x.double(), dy)


def test_triton_is_the_default_and_torchs_operators_take_float64():
    layer, x = on_gpu()
    assert explain(layer, x).backend == "triton"
    check(model=layer, x=x)
    route = explain(layer.double(), x.double())
    assert route.backend == "aten"
    assert "float64" in route.reason
    check(model=layer, x=x.double())


@pytest.mark.parametrize(("tf32", "form"), [(False, "streamed"), (True, "moments")])
def test_fp32_takes_the_moments_form_only_where_convolutions_round(tf32, form):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=tf32):
        assert explain(*on_gpu((128, 16, 32, 32), 512))[:2] == ("triton", form)


def at_a_stage(channels, side, dtype, channels_last, masked):
    """A layer of the paper's with BatchNorm, samples that differ, and any mask."""
    layer = off_the_kink(FusedSoAG(channels, norm_layer=nn.BatchNorm1d, device="cuda", dtype=dtype))
    x = sample((128, channels, side, side), dtype, "cuda", channels_last)
    return layer, x.mul_(torch.rand_like(x[:, :, :1, :1]) + 0.5), random_mask(x) if masked else None


@over(TRITON, [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("channels", "side", "channels_last", "masked"), [(16, 32, True, False), (32, 16, False, True), (64, 8, True, True)]
)
def test_a_stage_is_right_repeats_and_takes_eight_launches(target, dtype, channels, side, channels_last, masked):
    layer, x, mask = at_a_stage(channels, side, dtype, channels_last, masked)
    dy = torch.randn_like(x)
    first = check_layer(target, layer, x, dy, mask)
    with target.forced(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        repeats = [results(layer, x, dy, lambda x: layer(x, mask)) for _ in range(20)]
        torch.cuda.synchronize()
    launches = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert len(launches) == 8 * 20, launches[:12]
    for again in repeats:  # A race would show here.
        torch.testing.assert_close(again, {name: first[name] for name in again}, rtol=0, atol=0)


@over(TRITON)
@layouts
@pytest.mark.parametrize("shape", [(4, 24, 7, 9), (4, 100, 13, 11), (2, 16, 700, 701)], ids=str)
def test_nan_under_a_mask_reaches_nothing(target, channels_last, shape):
    x = sample(shape, device="cuda", channels_last=channels_last)
    mask = random_mask(x)
    check_pool(target, Pool(shape[1], 37).cuda(), x.masked_fill_(~mask[:, None], torch.nan), mask=mask)


@over(TRITON)
@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.LayerNorm])
@pytest.mark.parametrize("batch", [1000, 1100], ids=["our gate", "torch's gate"])
def test_a_norm_takes_a_batch_of_many_tiles(target, norm, batch):
    layer = FusedSoAG(24, 100, norm_layer=norm, act_layer=nn.SiLU, device="cuda")
    check_layer(target, layer, sample((batch, 24, 3, 3), device="cuda"))


def test_tensors_on_different_devices_are_refused():
    layer, x = on_gpu()
    with pytest.raises(ValueError, match="x is on cpu, expected it on cuda"):
        layer(x.cpu())
    with pytest.raises(ValueError, match="weight_b is on cpu"):
        second_order_pool(x, layer.proj_a.weight, layer.proj_b.weight.cpu())


@over(TRITON)
@layouts
def test_the_last_sample_past_2_to_the_31_elements_is_right(target, channels_last):
    require_memory(28)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    x = torch.empty((2049, 64, 128, 128), dtype=torch.float16, device="cuda", memory_format=layout).normal_()
    dy = torch.zeros_like(x)  # So the last sample alone makes the weights' gradients.
    dy[-1].normal_()
    layer = small(64, 32, device="cuda", dtype=torch.float16)
    with target.forced():
        got = results(layer, x, dy)
    got["y"], got["dx"] = got["y"][-1:], got["dx"][-1:]
    x, dy = x[-1:].clone(), dy[-1:].clone()
    assert_accurate(got, exact_results(layer, x, dy), x.dtype, lambda: results(reference_of(layer, None), x, dy))


@over(TRITON)
@layouts
@pytest.mark.parametrize("shape", [(65536, 16, 1, 1), (1, 16, 4096, 4096)], ids=str)
def test_sizes_past_the_grids_short_axes_are_right(target, channels_last, shape):
    require_memory(28 if shape[0] == 1 else 1)
    check_layer(target, small(16, 4, device="cuda"), sample(shape, device="cuda", channels_last=channels_last))


@over(TRITON)
@layouts
def test_2048_channels_fit_in_shared_memory(target, channels_last):
    check_pool(target, Pool(2048, 64).cuda(), sample((2, 2048, 7, 7), device="cuda", channels_last=channels_last))


@over(TRITON)
@pytest.mark.parametrize(("convolutions", "products"), [(False, "high"), (True, "highest"), (True, "high")])
def test_only_the_streamed_form_follows_only_the_convolutions_tf32_switch(target, convolutions, products):
    pool, x, dz = Pool(64, 128).cuda(), sample((4, 64, 16, 16), device="cuda"), torch.randn(4, 128, device="cuda")
    exact = reference_of(pool)
    torch.set_float32_matmul_precision(products)
    try:
        with target.forced(), torch.backends.cudnn.flags(enabled=True, allow_tf32=convolutions):
            got = results(pool, x, dz)
    finally:
        torch.set_float32_matmul_precision("highest")
    limit = torch.float16 if convolutions and target.form == "streamed" else torch.float32  # TF32 has fp16's digits.
    assert_accurate(got, results(exact, x.double(), dz, exact.as_drawn), limit)


@over(TRITON)
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_input_may_be_on_a_device_that_is_not_current(target):
    with torch.cuda.device(0):
        check_layer(target, *on_gpu(device="cuda:1"))
        assert torch.cuda.current_device() == 0


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_data_parallel_replicas_keep_the_kernels():
    check(lambda model, x: nn.DataParallel(model, [0, 1])(x), *on_gpu(), baseline=call)


@over(TRITON)
def test_kernels_wait_their_turn_on_a_side_stream(target):
    (layer, x), stream = on_gpu(), torch.cuda.Stream()
    late, dy = torch.zeros_like(x), torch.randn_like(x)
    with target.forced():
        results(layer, x, dy)  # Compiling would outlast the delay.
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(200_000_000)
            got = results(layer, late.copy_(x), dy)
    torch.cuda.synchronize()
    assert_accurate(got, exact_results(layer, x, dy), torch.float32)


@over(TRITON)
@pytest.mark.parametrize("masked", [False, True])
def test_nothing_waits_for_the_gpu(target, masked):
    layer, x, mask = at_a_stage(16, 64, torch.float32, False, masked)
    with target.forced():
        want = results(layer, x, x, lambda x: layer(x, mask))
        torch.cuda.set_sync_debug_mode("error")
        try:
            got = results(layer, x, x, lambda x: layer(x, mask))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@over(TRITON)
@pytest.mark.parametrize("captured", [(3, 16, 9, 7), (5, 16, 37, 41)], ids=["seen", "unseen"])
def test_a_captured_graph_replays_on_new_inputs_and_weights(target, captured):
    (layer, seen), stream, graph = on_gpu(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    x, dy = sample(captured, device="cuda"), sample(captured, device="cuda")
    stream.wait_stream(torch.cuda.current_stream())
    with target.forced():
        with torch.cuda.stream(stream):  # Autograd has to meet the parameters on this stream first.
            results(layer, seen, seen)
        with torch.cuda.graph(graph, stream=stream):
            got = results(layer, x, dy)
    for _ in range(2):
        x.copy_(sample(captured))
        with torch.no_grad():
            layer.proj_a.weight.mul_(1.5)
        graph.replay()
        assert_accurate(got, exact_results(layer, x, dy), torch.float32)


@over(TRITON)
def test_each_replay_of_a_graph_moves_batch_norm_and_reads_the_mask_anew(target):
    layer, stream, graph = (
        FusedSoAG(16, 32, norm_layer=nn.BatchNorm1d, act_layer=nn.SiLU).cuda(),
        torch.cuda.Stream(),
        torch.cuda.CUDAGraph(),
    )
    x, dy = (sample((12, 16, 9, 7), device="cuda") for _ in "xy")
    mask = random_mask(x)
    stream.wait_stream(torch.cuda.current_stream())
    with target.forced():
        with torch.cuda.stream(stream):
            results(layer, x, dy, lambda x: layer(x, mask))
        with torch.cuda.graph(graph, stream=stream):
            got = results(layer, x, dy, lambda x: layer(x, mask))
    exact = reference_of(layer)
    for _ in range(3):
        x.copy_(sample(x.shape)), mask.copy_(random_mask(x))
        graph.replay()
        want = results(exact, x.double(), dy, lambda x: exact(x, mask)) | dict(exact.named_buffers())
        assert_accurate(got | dict(layer.named_buffers()), want, torch.float32)
    assert layer.norm.num_batches_tracked == 4


def test_the_first_call_of_a_process_may_be_captured():
    from triton_offline import without_interpreter

    script = """
import torch
from soag_kernels import FusedSoAG, explain

layer, x = FusedSoAG(16, 32, device="cuda").requires_grad_(False), torch.randn(3, 16, 9, 7, device="cuda")
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    y = layer(x)
graph.replay()
print(explain(layer, x).backend, torch.equal(y, layer(x)))
"""
    assert without_interpreter("-c", script) == ["triton True"]


@over(TRITON)
def test_fifty_image_sizes_compile_a_handful_of_kernels(target, monkeypatch):
    import triton

    names = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda *, fn, **_: names.append(fn.name))
    layer = small(40, 48, device="cuda")  # Sizes that no other test has compiled for.
    with target.forced():
        for batch, side in [(8, side) for side in range(7, 57)] + [(3, 56), (1, 56)]:
            x = torch.randn(batch, 40, side, side, device="cuda")
            results(layer, x, x)
    assert {"moments": "_moments_kernel", "streamed": "_stream_kernel"}[target.form] in names
    assert max(map(names.count, names)) <= 8


@over(TRITON, [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("half_input", [False, True])
def test_autocast_takes_either_input_type(target, dtype, half_input):
    def action(model, x):
        with torch.autocast("cuda", dtype):
            return model(x)

    layer, x = on_gpu()
    with target.forced():
        got = check(action, layer, x.to(dtype) if half_input else x, baseline=call)
    assert got["y"].dtype == (dtype if half_input else torch.float32)


@layouts
@pytest.mark.parametrize("memory", ["reentrant", "non_reentrant", "offloaded"])
def test_checkpointing_and_offloading(channels_last, memory):
    def action(model, x):
        if memory != "offloaded":
            return checkpoint(model, x, use_reentrant=memory == "reentrant")
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            return model(x)

    check(action, on_gpu()[0], sample((3, 16, 9, 7), device="cuda", channels_last=channels_last), baseline=call)


@over(TRITON)
@pytest.mark.parametrize("options", [{}, {"dynamic": True}, {"mode": "reduce-overhead"}], ids=str)
def test_inductor_runs_the_kernels(target, options):
    model = nn.Sequential(nn.Conv2d(16, 16, 3), small(16, 32), nn.Conv2d(16, 4, 1)).cuda()
    compiled = torch.compile(model, fullgraph=True, **options)
    for step in range(4):  # CUDA graphs warm up, record and then replay.
        x = sample((3 + step if "dynamic" in options else 3, 16, 9, 7), device="cuda")
        dy = upstream(x[:, :4, 2:, 2:])
        want = exact_results(model, x, dy)
        torch.compiler.cudagraph_mark_step_begin()
        with target.forced():
            assert_accurate(results(model, x, dy, compiled.__call__), want, torch.float32)


@over(TRITON)
def test_an_exported_program_runs_the_kernels(target):
    layer, x = on_gpu()
    with target.forced():
        program = torch.export.export(layer, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)).module()
    x = sample((5, 16, 9, 7), device="cuda")
    check(lambda _, x: with_input_gradient(program, x), layer, x, baseline=with_input_gradient)
