"""`grad`: the gradient of a function of tensors."""

from collections.abc import Callable
from typing import Any

from vkinfer.autodiff import gradients
from vkinfer.autodiff.backward import watched
from vkinfer.core.errors import KindError
from vkinfer.tensors.array import Tensor, source_of
from vkinfer.tensors.execution import values_of
from vkinfer.tensors.traced import TRACE
from vkinfer.tensors.tracing.guards import is_plain
from vkinfer.tensors.tracing.jitting import traced, wraps
from vkinfer.tensors.tracing.nesting import flatten, rebuild
from vkinfer.tensors.tracing.reach import Reach, Route


def _require_no_weights(others: list[Any]) -> None:
    """What is no tensor comes back as it is, so an object's weights would pass for their own gradient."""
    for other in others:
        if is_plain(other):
            continue
        reach = Reach((None, [other], None), Route.ATTRIBUTE, every_attribute=True)
        if any(place.route is not Route.OUTSIDE for place in (*reach.tensors, *reach.inputs)):
            raise KindError(
                f"grad cannot differentiate by the tensors in a {type(other).__name__}: "
                "pass them in tuples, lists and dictionaries"
            )


def grad(function: Callable[..., Any], *, with_value: bool = False) -> Callable[..., Any]:
    """Return a function that gives the gradient of `function`, which returns one float, by its first argument.

    That is a tensor, or nested tuples, lists and dictionaries of them, and the gradient has the same form.
    `with_value` makes the result a pair of the function's value and the gradient.
    """
    if not callable(function):
        raise KindError(f"grad takes a function, not a {type(function).__name__}")

    @wraps(function)
    def differentiated(*arguments: Any, **options: Any) -> Any:
        trace = TRACE.get()
        assert trace is not None
        leaves: list[Any] = []
        others: list[Any] = []
        form = flatten(arguments[0], leaves, others) if arguments else None
        _require_no_weights(others)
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

    return traced(differentiated, exact=True)
