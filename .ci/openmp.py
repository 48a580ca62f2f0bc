"""Imports the named modules in order, then checks that the kernels use torch's threads beside scikit-learn's."""

import importlib
import os
import sys

for name in sys.argv[1:]:
    importlib.import_module(name)

import torch  # noqa: E402
from sklearn.cluster import KMeans  # noqa: E402

from soag_kernels import _C, FusedSoAG, use_backend  # noqa: E402
from soag_kernels.testing import assert_accurate, reference_of, results  # noqa: E402

torch.manual_seed(0)
torch.set_num_threads(2)  # With more, any smaller team would end threads, and the next would replace them.
layer, (x, dy) = FusedSoAG(16, 64, act_layer=torch.nn.SiLU), torch.randn(2, 32, 16, 32, 32)
want = results(reference_of(layer), x.double(), dy)
assert _C.threaded
for _ in range(2):  # Before and after scikit-learn starts its own.
    x.exp()  # Starts torch's pool.
    threads = set(os.listdir("/proc/self/task"))
    with use_backend("cpu"):
        got = results(layer, x, dy)
    assert set(os.listdir("/proc/self/task")) <= threads, "the kernels started threads of their own"
    assert_accurate(got, want, torch.float32)
    KMeans(4, n_init=1, random_state=0).fit(x.view(-1, 64).numpy())
print("One pool, and the right results, after importing", " then ".join(sys.argv[1:]))
