import subprocess
import sys

import pytest
import torch
from torch import nn

import soag_net
from soag_kernels import FusedSoAG, SoAG
from soag_net.heads import HEADS, RootNorm


def parameters(model):
    return sum(p.numel() for p in model.parameters())


def test_parameter_counts():
    assert parameters(soag_net.resnet20(num_classes=10)) == 272_474
    assert parameters(soag_net.sort_resnet20()) == 272_474
    assert parameters(soag_net.se_resnet20()) == 272_474 + 3 * (49 + 162 + 580)
    poster = sum(2 * 512 * (c + 1) + 256 * 513 + c * 257 for c in (16, 32, 64))
    assert parameters(soag_net.soag_resnet20(width=512, norm_layer=None)) == 272_474 + poster
    default = sum(2 * 256 * (c + 1) + 2 * 256 + 128 * 257 + c * 129 for c in (16, 32, 64))
    assert parameters(soag_net.soag_resnet20()) == 272_474 + default


@pytest.mark.parametrize("family", ["resnet", "se_resnet", "sort_resnet", "soag_resnet"])
@pytest.mark.parametrize("depth", [20, 32, 44, 56, 110])
def test_every_network_has_its_depth_and_classifies(family, depth):
    model = getattr(soag_net, f"{family}{depth}")(num_classes=7)
    assert sum(isinstance(m, nn.Conv2d) and m.kernel_size == (3, 3) for m in model.modules()) + 1 == depth
    assert sum(isinstance(m, FusedSoAG) for m in model.modules()) == 3 * (family == "soag_resnet")
    assert model(torch.randn(2, 3, 8, 8)).shape == (2, 7)


def test_bad_sizes_are_named():
    with pytest.raises(ValueError, match="depth is 21"):
        soag_net.ResNet(21)
    with pytest.raises(ValueError, match="num_classes is 0"):
        soag_net.resnet20(0)
    with pytest.raises(ValueError, match="head is 'third-order'"):
        soag_net.resnet20(head="third-order")


@pytest.mark.parametrize(
    ("head", "own"), [("second-order", 2 * 24 * 10), ("first-order", 2 * 24 * 10), ("conv", 24 * 10)]
)
def test_a_head_replaces_the_average_and_feeds_the_classifier(head, own):
    model = soag_net.soag_resnet20(7, width=4, head=head, head_width=24, last_channels=8)
    assert (parameters(model.head), model.classifier.in_features) == (own, 24)
    model(torch.randn(3, 3, 8, 8)).square().sum().backward()
    assert all(p.grad.abs().sum() > 0 for p in model.head.parameters())


@pytest.mark.parametrize("norm", [torch.nn.BatchNorm1d, torch.nn.LayerNorm, RootNorm])
@pytest.mark.parametrize("width", [64, 1024])
def test_the_classifiers_input_starts_equally_long_at_any_head_width(width, norm):
    head = soag_net.resnet20(head="second-order", head_width=width, head_norm=norm).head
    assert head(torch.randn(32, 64, 2, 2)).square().sum(1).mean().item() == pytest.approx(64, rel=0.01)


def test_the_heads_control_lacks_exactly_the_covariance():
    full, control = (HEADS[name](4, 6, norm_layer=None).double() for name in ("second-order", "first-order"))
    control.load_state_dict(full.state_dict())
    x = torch.randn(5, 4, 3, 3, dtype=torch.float64)
    a, b = (part - part.mean((2, 3), keepdim=True) for part in (full.proj_a(x), full.proj_b(x)))
    torch.testing.assert_close(full(x) - control(x), (a * b).mean((2, 3)))


def test_the_root_is_signed_and_has_a_finite_gradient_at_zero():
    z = torch.tensor([[-100.0, 0.0, 400.0]], requires_grad=True)
    root = RootNorm(3).eval()(z)
    root.sum().backward()
    assert root[0].tolist() == pytest.approx([-10, 0, 20], rel=1e-3) and z.grad[0, 1] == pytest.approx(10, rel=1e-3)


def test_soag_layers_keep_their_own_initialisation():
    built = []

    def layer(*args, **kwargs):
        module = FusedSoAG(*args, **kwargs)
        built.append({name: value.clone() for name, value in module.state_dict().items()})
        return module

    model = soag_net.soag_resnet20(width=8, norm_layer=nn.BatchNorm1d, gate_bias=-6.0, layer=layer)
    torch.testing.assert_close([dict(m.state_dict()) for m in model.attention], built, rtol=0, atol=0)
    assert all((m.fc2.bias == -6).all() and isinstance(m.norm, nn.BatchNorm1d) for m in model.attention)


def test_one_seed_gives_plain_and_soag_networks_the_same_backbone():
    torch.manual_seed(0)
    plain = soag_net.resnet20().state_dict()
    torch.manual_seed(0)
    soag = soag_net.soag_resnet20(width=8).state_dict()
    assert all(torch.equal(value, soag[name]) for name, value in plain.items())


def test_sort_and_se_merge_as_their_papers_say():
    x, residual = torch.tensor([4.0, -1.0]), torch.tensor([9.0, 2.0])
    torch.testing.assert_close(soag_net.SORTBlock(16, 16, 1).merge(x, residual), torch.tensor([19.0, 1.01]))
    block = soag_net.SEBlock(16, 16, 1)
    for parameter in block.gate.parameters():
        nn.init.zeros_(parameter)
    x, residual = torch.randn(2, 2, 16, 3, 3)
    torch.testing.assert_close(block.merge(x, residual), x + residual / 2)


def test_the_control_scales_as_soag_does_on_the_mean_image():
    torch.manual_seed(0)
    control = soag_net.FirstOrderSoAG(4, 8, norm_layer=nn.BatchNorm1d, dtype=torch.float64)
    reference = SoAG(4, 8, norm_layer=nn.BatchNorm1d, dtype=torch.float64)
    reference.load_state_dict(control.state_dict())
    x = torch.randn(5, 4, 3, 3, dtype=torch.float64)
    mean = x.mean((2, 3), keepdim=True)
    torch.testing.assert_close(control(x), x * reference(mean) / mean)
    assert not torch.allclose(control(x), reference(x))


@pytest.mark.parametrize("norm_layer", [None, nn.BatchNorm1d])
def test_fused_and_reference_networks_train_alike(norm_layer):
    # In float64, so that no ReLU flips on rounding and the two runs can be held to the same digits.
    torch.manual_seed(0)
    fused = soag_net.soag_resnet20(norm_layer=norm_layer).double()
    reference = soag_net.soag_resnet20(norm_layer=norm_layer, layer=SoAG).double()
    reference.load_state_dict(fused.state_dict())
    x, labels = torch.randn(8, 3, 12, 12, dtype=torch.float64), torch.arange(8)

    def losses(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
        for _ in range(5):
            loss = nn.functional.cross_entropy(model(x), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    got, want = list(losses(fused)), list(losses(reference))
    assert got == pytest.approx(want, rel=1e-9)
    assert got[-1] < got[0]
    torch.testing.assert_close(fused.state_dict(), reference.state_dict(), rtol=1e-7, atol=1e-9)


def test_the_networks_need_only_torch_and_the_command_names_its_extra():
    script = """
import sys
sys.path[:0] = sys.argv[1:]
sys.modules.update(dict.fromkeys(["torchvision", "PIL", "matplotlib", "tqdm", "timm", "psutil"]))
import soag_net.cli
print(soag_net.soag_resnet20(pretrained=True).classifier)
sys.exit(soag_net.cli.main(["eval", "run", "--data", "cifar10"]))
"""
    done = subprocess.run([sys.executable, "-c", script, *sys.path], capture_output=True, text=True)
    assert "Linear" in done.stdout
    assert done.returncode == 1 and "soag-kernels[train]" in done.stderr and "Traceback" not in done.stderr
