"""Fused second-order channel attention (SoAG) for PyTorch."""

from .convert import fuse, unfuse
from .functional import second_order_pool
from .head import SecondOrderPool
from .layer import FusedSoAG, explain
from .reference import SoAG
from .routing import Route, use_backend

__version__ = "0.1.0"
__all__ = ["FusedSoAG", "Route", "SecondOrderPool", "SoAG", "explain", "fuse", "second_order_pool", "unfuse", "use_backend"]
