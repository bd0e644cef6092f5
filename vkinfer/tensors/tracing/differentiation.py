"""`grad`: the gradient of a function of tensors."""

from collections.abc import Callable
from typing import Any

from vkinfer.autodiff import gradients
from vkinfer.autodiff.backward import watched
from vkinfer.core.errors import KindError
from vkinfer.tensors.array import Tensor, data_of
from vkinfer.tensors.execution import values_of
from vkinfer.tensors.traced import TRACE
from vkinfer.tensors.tracing.guards import is_plain
from vkinfer.tensors.tracing.jitting import with_trace_cache, wraps
from vkinfer.tensors.tracing.pytree import flatten, unflatten
from vkinfer.tensors.tracing.search.traversal import find_reachable
from vkinfer.tensors.tracing.sources import Route


def _require_no_weights(others: list[Any]) -> None:
    """Refuse objects that hold tensors. They would be returned unchanged, so weights would look like gradients."""
    for other in others:
        if is_plain(other):
            continue
        reachable = find_reachable((None, [other], None), Route.ATTRIBUTE, every_attribute=True)
        if any(source.route is not Route.OUTSIDE for source in (*reachable.tensors, *reachable.input_arrays)):
            raise KindError(
                f"grad cannot differentiate by the tensors in a {type(other).__name__}: "
                "pass them in tuples, lists and dictionaries"
            )


def grad(function: Callable[..., Any], *, with_value: bool = False) -> Callable[..., Any]:
    """Return a function that computes the gradient of `function` with respect to its first argument.

    `function` must return one float. Its first argument is a tensor, or nested tuples, lists and dictionaries of
    tensors, and the gradient has the same structure. With `with_value`, the result is a pair of the function's value
    and the gradient.
    """
    if not callable(function):
        raise KindError(f"grad takes a function, not a {type(function).__name__}")

    @wraps(function)
    def differentiated(*arguments: Any, **options: Any) -> Any:
        trace = TRACE.get()
        assert trace is not None
        leaves: list[Any] = []
        others: list[Any] = []
        treespec = flatten(arguments[0], leaves, others) if arguments else None
        _require_no_weights(others)
        if not leaves:
            raise KindError(
                "a gradient is taken by the first positional argument, which must hold a tensor or an array"
            )
        variables = [watched(value) for value in values_of([data_of(leaf) for leaf in leaves])]
        first = unflatten(treespec, (Tensor(trace.holding(value)) for value in variables))
        result = function(first, *arguments[1:], **options)
        if not isinstance(result, Tensor):
            raise KindError(f"grad needs a function that returns a tensor, not a {type(result).__name__}")
        found = gradients(values_of([data_of(result)])[0], variables)
        gradient = unflatten(treespec, (Tensor(trace.holding(value)) for value in found))
        return (result, gradient) if with_value else gradient

    return with_trace_cache(differentiated, eager_semantics=True)
