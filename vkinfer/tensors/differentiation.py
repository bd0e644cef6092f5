"""`grad`: the gradient of a function of tensors."""

import functools
from collections.abc import Callable
from typing import Any

from vkinfer.autodiff import gradients
from vkinfer.autodiff.backward import watched
from vkinfer.core.errors import KindError
from vkinfer.tensors.array import Tensor, source_of
from vkinfer.tensors.execution import values_of
from vkinfer.tensors.jitting import flatten, jit, rebuild
from vkinfer.tensors.traced import TRACE


def grad(function: Callable[..., Any], *, with_value: bool = False) -> Callable[..., Any]:
    """Return a jitted function that gives the gradient of `function`, which returns one float, by its first argument.

    That is a tensor, or nested tuples, lists and dictionaries of them, and the gradient has the same form.
    `with_value` makes the result a pair of the function's value and the gradient.
    """
    if not callable(function):
        raise KindError(f"grad takes a function, not a {type(function).__name__}")

    @functools.wraps(function)
    def differentiated(*arguments: Any, **options: Any) -> Any:
        trace = TRACE.get()
        assert trace is not None
        leaves: list[Any] = []
        form = flatten(arguments[0], leaves) if arguments else None
        if not leaves:
            raise KindError(
                "a gradient is taken by the first positional argument, which must hold a tensor or an array"
            )
        sources = [watched(value) for value in values_of([source_of(leaf) for leaf in leaves])]
        first = rebuild(form, (Tensor(trace.holding(source)) for source in sources))
        result = function(first, *arguments[1:], **options)
        if not isinstance(result, Tensor):
            raise KindError(f"grad needs a function that returns a tensor, not a {type(result).__name__}")
        found = gradients(values_of([source_of(result)])[0], sources)
        slopes = rebuild(form, (Tensor(trace.holding(value)) for value in found))
        return (result, slopes) if with_value else slopes

    return jit(differentiated)
