"""`python -m soag_net` is the `soag` command, in the form that `torchrun -m` takes."""

import sys

from .cli import main

sys.exit(main())
