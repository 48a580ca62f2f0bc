"""What users stored in format 1 still opens, and computes what it did. The files were written by commit 2fb6192."""

from pathlib import Path

import pytest
import torch
from dropin import BOTH, kernel_calls
from routes import needs_extension
from torch import nn

from soag_kernels import FusedSoAG, SoAG, fuse

FOLDER = Path(__file__).parent / "stored" / "format1_layers"
VALUES = torch.load(FOLDER / "values.pt")


def from_state_dict():
    model = nn.Sequential(
        FusedSoAG(4, 8, norm_layer=nn.BatchNorm1d),
        SoAG(4, 6, bias=False, act_layer=nn.SiLU),
        FusedSoAG(4, 8, gate_bias=-1),
    )
    model.load_state_dict(torch.load(FOLDER / "state_dict.pt"))
    return model.eval()


def test_a_state_dict_loads():
    torch.testing.assert_close(from_state_dict()(VALUES["x"]), VALUES["y"])


def test_a_pickled_model_loads_as_a_new_one_is_built():
    old, new = torch.load(FOLDER / "model.pt", weights_only=False), from_state_dict()
    torch.testing.assert_close(old(VALUES["x"]), VALUES["y"])
    assert [vars(layer).keys() for layer in old] == [vars(layer).keys() for layer in new]
    assert (old[0].channels, old[0].width, old[0].hidden, old[2].gate_bias) == (4, 8, 4, -1)
    mask = VALUES["x"][:, 0] > 0
    torch.testing.assert_close(fuse(old)[1](VALUES["x"], mask), new[1](VALUES["x"], mask))


def test_a_pickled_network_loads():
    network = torch.load(FOLDER / "network.pt", weights_only=False)
    torch.testing.assert_close(network(VALUES["images"]), VALUES["logits"])


@needs_extension
@pytest.mark.parametrize("name", ["exported", "decomposed_moments", "decomposed_streamed"])
def test_an_exported_program_loads_and_trains_in_the_kernels(name):
    def outcome(model, x):
        y = model(x)
        return y, torch.autograd.grad(y, x, y)[0]

    program, x = torch.export.load(FOLDER / f"{name}.pt2").module(), torch.randn(5, 4, 3, 7, requires_grad=True)
    torch.testing.assert_close(program(VALUES["x"]), VALUES["y"])
    with kernel_calls() as seen:
        got = outcome(program, x)
    assert seen == BOTH
    torch.testing.assert_close(got, outcome(from_state_dict(), x))
