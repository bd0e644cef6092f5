"""The backward pass, and the table of the rules that it applies."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from vkinfer import ops
from vkinfer.core.dtypes import is_float
from vkinfer.core.elementwise import Map
from vkinfer.core.errors import InputError, ShapeError, UnsupportedError
from vkinfer.core.graph import Value, walk
from vkinfer.core.primitive import Primitive
from vkinfer.core.tracing import ORIGIN

P = TypeVar("P", bound=Primitive)

Rule: TypeAlias = Callable[[P, Value, Value, int], Value | None]
"""A vector-Jacobian product: `rule(primitive, result, result's gradient, operand's index)` is that operand's gradient.

None stands for zeros. The gradient may have any float dtype, and the shape to which the operand was broadcast.
"""

RULES: dict[type[Primitive], Rule[Any]] = {}


def rule(primitive: type[P]) -> Callable[[Rule[P]], Rule[P]]:
    """Register how a primitive is differentiated."""

    def register(function: Rule[P]) -> Rule[P]:
        RULES[primitive] = function
        return function

    return register


def watched(x: Value) -> Value:
    """Return a copy of `x` to differentiate by, which `ops` neither simplifies away nor folds if `x` is constant."""
    value = Value(x.dtype, x.shape, Map("copy", x.dtype), (x,))
    value.is_constant = False
    return value


def gradients(output: Value, sources: Sequence[Value], seed: Value | None = None) -> list[Value]:
    """Return the gradient of `sum(output * seed)` for each source. Without a seed, `output` must be one number.

    Integers and booleans count as constants. `ops` folds constants and merges reshapes, transposes and broadcasts,
    which can remove such a value from the graph. So a source of those kinds must be `watched` before it is used.
    """
    for value in (output, *sources):
        if not is_float(value.dtype):
            raise InputError(f"only floats have gradients, and this tensor is {value.dtype}{list(value.shape)}")
    if seed is None:
        if output.size != 1:
            raise ShapeError(f"a gradient needs a result of one element, not of shape {list(output.shape)}")
        seed = ops.full(output.shape, 1, output.dtype)
    leaves = set(sources)
    requires_grad, path = set(leaves), []
    for value in walk([output], lambda value: value.is_constant or value in leaves):
        if value not in leaves and is_float(value.dtype) and not requires_grad.isdisjoint(value.inputs):
            requires_grad.add(value)
            path.append(value)
    grads = {output: seed}
    for value in reversed(path):
        if value in grads:
            _backpropagate(value, grads, requires_grad)
    return [grads[source] if source in grads else ops.full(source.shape, 0, source.dtype) for source in sources]


def _backpropagate(value: Value, grads: dict[Value, Value], requires_grad: set[Value]) -> None:
    """Add the contribution of `value` to the gradient of each of its operands that requires one."""
    assert value.op is not None
    if type(value.op) not in RULES:
        raise UnsupportedError(f"{value.origin or 'an operation'} has no gradient: it uses {type(value.op).__name__}")
    token = ORIGIN.set(value.origin and f"{value.origin} backward")
    try:
        for index, operand in enumerate(value.inputs):
            contribution = (
                RULES[type(value.op)](value.op, value, grads[value], index) if operand in requires_grad else None
            )
            if contribution is not None:
                contribution = ops.cast(_unbroadcast(contribution, operand), operand.dtype)
                grads[operand] = grads[operand] + contribution if operand in grads else contribution
    finally:
        ORIGIN.reset(token)


def _unbroadcast(gradient: Value, operand: Value) -> Value:
    """Sum a gradient over the axes along which its operand was broadcast."""
    padded = (1,) * (gradient.rank - operand.rank) + operand.shape
    repeated = [axis for axis, size in enumerate(padded) if size != gradient.shape[axis]]
    return ops.reshape(ops.reduce("add", gradient, repeated) if repeated else gradient, operand.shape)
