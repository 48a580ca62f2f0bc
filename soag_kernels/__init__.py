"""Fused second-order channel attention (SoAG) for PyTorch."""

from .engine import operators as _operators  # noqa: F401 (Importing it registers them.)
from .engine.route import Route, use_backend
from .functional import explain, second_order_pool
from .head import SecondOrderPool
from .layer import FusedSoAG
from .norm import AnyBatchNorm1d
from .reference import SoAG
from .surgery import fuse, insert, unfuse

__version__ = "0.1.0"
__all__ = [
    "AnyBatchNorm1d",
    "FusedSoAG",
    "Route",
    "SecondOrderPool",
    "SoAG",
    "explain",
    "fuse",
    "insert",
    "second_order_pool",
    "unfuse",
    "use_backend",
]
