"""timm and PEFT, as installed."""

import pytest
import torch
from dropin import BOTH, NEITHER, check, image, kernel_calls, small
from routes import needs_extension
from torch import nn

from soag_kernels import FusedSoAG, explain
from soag_kernels.testing import assert_accurate, reference_of

pytestmark = needs_extension


@pytest.mark.parametrize(
    ("name", "options"),
    [("resnet50", {"block_args": {"attn_layer": FusedSoAG}}), ("efficientnet_b0", {"se_layer": FusedSoAG})],
)
def test_timm_models_train(name, options):
    model = pytest.importorskip("timm").create_model(name, num_classes=4, **options)
    layers = [module for module in model.modules() if isinstance(module, FusedSoAG)]
    assert len(layers) == 16
    x, labels, losses = torch.randn(4, 3, 64, 64), torch.arange(4), []
    optimiser = torch.optim.SGD(model.parameters(), 1e-3)
    with kernel_calls() as seen:
        for _ in range(2):  # A ResNet's branches start at zero, so its layers' first gradients are zero.
            optimiser.zero_grad()
            losses.append(nn.functional.cross_entropy(model(x), labels))
            losses[-1].backward()
            optimiser.step()
    assert seen == BOTH
    assert losses[1] < losses[0]
    assert all(layer.proj_a.weight.grad.any() for layer in layers)
    twin = reference_of(model.eval(), None)
    with torch.no_grad():
        assert_accurate({"logits": model(x)}, {"logits": twin(x)}, torch.float32)


@pytest.mark.parametrize(("child", "kernels"), [("proj_a", NEITHER), ("fc1", BOTH)])
def test_lora_changes_the_output_gets_its_gradients_and_merges(child, kernels):
    peft = pytest.importorskip("peft")
    layer, x = small(), image()
    before = layer(x)
    config = peft.LoraConfig(r=2, target_modules=[child], init_lora_weights=False)
    model = peft.get_peft_model(nn.Sequential(layer), config)
    got = check(model=model, x=x, kernels=kernels)
    assert not torch.allclose(got["y"], before)
    assert sum("lora" in name for name in got) == 2

    merged = model.merge_and_unload()
    assert explain(layer, x).backend == "cpu"
    torch.testing.assert_close(merged(x), got["y"])
