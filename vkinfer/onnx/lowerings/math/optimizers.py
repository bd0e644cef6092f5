"""The optimisers of the training domain. Inputs and outputs are grouped by role: tensors, gradients, then state."""

from collections.abc import Callable, Sequence

from vkinfer import ops
from vkinfer.core.errors import ModelError
from vkinfer.onnx.ir.registry import lowering
from vkinfer.ops import Value

DOMAIN = "ai.onnx.preview.training"


def _update_all(
    update: Callable[..., tuple[Value, ...]], rate: Value, count: Value, tensors: Sequence[Value], roles: int
) -> tuple[Value, ...]:
    """Call `update(rate, count, tensor, gradient, *state)` for each optimised tensor."""
    optimised, surplus = divmod(len(tensors), roles)
    if surplus or not optimised:
        raise ModelError(f"each optimised tensor needs {roles} inputs, but there are {len(tensors)} in all")
    results = []
    for index in range(optimised):
        scalars = (ops.cast(ops.reshape(scalar, ()), tensors[index].dtype) for scalar in (rate, count))
        results.append(update(*scalars, *tensors[index::optimised]))
    return tuple(value for role in zip(*results, strict=True) for value in role)


@lowering("Adagrad", domain=DOMAIN)
def adagrad(
    rate: Value,
    count: Value,
    *tensors: Value,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> tuple[Value, ...]:
    def update(rate: Value, count: Value, x: Value, gradient: Value, squares: Value) -> tuple[Value, ...]:
        gradient = gradient + x * norm_coefficient
        squares = squares + gradient * gradient
        return x - rate / (count * decay_factor + 1) * gradient / (ops.sqrt(squares) + epsilon), squares

    return _update_all(update, rate, count, tensors, 3)


@lowering("Momentum", domain=DOMAIN)
def momentum(
    rate: Value, count: Value, *tensors: Value, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> tuple[Value, ...]:
    if mode not in ("standard", "nesterov"):
        raise ModelError(f'mode "{mode}" is not standard or nesterov')

    def update(rate: Value, count: Value, x: Value, gradient: Value, velocity: Value) -> tuple[Value, ...]:
        gradient = gradient + x * norm_coefficient
        velocity = velocity * alpha + ops.where(count > 0, gradient * beta, gradient)
        return x - rate * (gradient + velocity * alpha if mode == "nesterov" else velocity), velocity

    return _update_all(update, rate, count, tensors, 3)


@lowering("Adam", domain=DOMAIN)
def adam(
    rate: Value,
    count: Value,
    *tensors: Value,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> tuple[Value, ...]:
    def update(rate: Value, count: Value, x: Value, gradient: Value, mean: Value, squares: Value) -> tuple[Value, ...]:
        gradient = gradient + x * norm_coefficient
        mean = mean * alpha + gradient * (1 - alpha)
        squares = squares * beta + gradient * gradient * (1 - beta)
        first, second = (1 - ops.elementwise("power", decay, count) for decay in (alpha, beta))
        rate = ops.where(count > 0, rate * ops.sqrt(second) / first, rate)
        return (x - rate * mean / (ops.sqrt(squares) + epsilon)) * (1 - norm_coefficient_post), mean, squares

    return _update_all(update, rate, count, tensors, 4)
