"""The benchmarks. Run `python -m bench`, `python -m bench.gpu` or `python -m bench.render` from a checkout."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "python"))  # This checkout's soag_net, whether or not it is installed.
