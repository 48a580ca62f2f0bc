"""The C++ extension. csrc/binding.cpp defines its functions."""

from typing import Any

def __getattr__(name: str) -> Any: ...
