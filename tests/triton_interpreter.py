"""Two changes to Triton's interpreter: importing this makes it quicker, and `tensor_cores` makes it round."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
from triton.runtime import interpreter

_run, _call = interpreter.InterpretedFunction.run, interpreter.InterpretedFunction.__call__
_patched = set()


def run(kernel, *arguments, **options):
    _patched.clear()
    return _run(kernel, *arguments, **options)


def call(function, *arguments, **options):
    """Triton patches its whole language at each call of a device function. Once for each module and launch will do."""
    if function.fn.__module__ in _patched:
        return function.rewrite()(*arguments, **options)
    _patched.add(function.fn.__module__)
    return _call(function, *arguments, **options)


interpreter.InterpretedFunction.run, interpreter.InterpretedFunction.__call__ = run, call


def tf32(values, half_step=0x1000):
    """Rounds to nearest as `cvt.rna` does, or with no `half_step` truncates as a tensor core does."""
    return ((np.ascontiguousarray(values).view(np.int32) + half_step) & -0x2000).view(np.float32)


@contextmanager
def tensor_cores():
    """Dots round their fp32 operands as their `input_precision` says. Sums still round to nearest, unlike a card's.

    Gives the set of the precisions that were asked for.
    """
    seen, exact = set(), interpreter.InterpreterBuilder.create_dot

    def create_dot(builder, a, b, total, precision, *rest):
        seen.add(precision.name.lower())
        high_a, high_b = tf32(a.data), tf32(b.data)
        terms = [(high_a, high_b)]
        if precision.name.lower() == "tf32x3":
            terms = [(tf32(a.data - high_a, 0), high_b), (high_a, tf32(b.data - high_b, 0)), *terms]
        for pair in terms:
            total = exact(builder, *(interpreter.TensorHandle(each, a.dtype) for each in pair), total, precision, *rest)
        return total

    with mock.patch.object(interpreter.InterpreterBuilder, "create_dot", create_dot):
        yield seen
