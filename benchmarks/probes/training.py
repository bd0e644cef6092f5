"""A training step of LeNet-5 at batch 64: forward, cross-entropy, backward, and SGD with momentum, in float32.

Both sides start from the same weights, pick each batch on the device by an index, and keep running sums of the loss
and of the right answers there. A timing covers many steps and the wait for the last. vkinfer's is a plain call of
`fit`, so it alone also checks and uploads the data, shuffles, and waits after each epoch.
"""

import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.cases import Array
from benchmarks.probes.support import require_right
from benchmarks.results import Reading
from benchmarks.timing import relative_error, sample

BATCH, BATCHES, EPOCHS = 64, 100, 5
RATE, MOMENTUM = 0.01, 0.9
CHECKED_STEPS = 3
TOLERANCE = 1e-2
"""Of the change in each tensor. Rounding may tip a ReLU or a maximum the other way, and so move a sample's share."""

SHAPES = {0: (6, 1, 5, 5), 3: (16, 6, 5, 5), 7: (120, 400), 9: (84, 120), 11: (10, 84)}
Weights = dict[str, Array]


def our_step(seconds: float, batches: int = BATCHES, epochs: int = EPOCHS) -> Reading:
    from vkinfer import nn

    features = [nn.Conv2d(6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 5), nn.ReLU(), nn.MaxPool2d(2)]
    network = nn.Sequential(*features, nn.Flatten(), nn.Dense(120), nn.ReLU(), nn.Dense(84), nn.ReLU(), nn.Dense(10))
    model = nn.Model(network, (1, 28, 28), loss=nn.CrossEntropy(), optimizer=nn.SGD(RATE, momentum=MOMENTUM))
    weights, x, y = _problem(batches)
    model.set_weights(weights)
    model.fit(x[: CHECKED_STEPS * BATCH], y[: CHECKED_STEPS * BATCH], batch_size=BATCH, shuffle=False, progress=False)
    error = _error(model.get_weights(), weights, x, y)
    return _reading(
        lambda: model.fit(x, y, epochs=epochs, batch_size=BATCH, progress=False), batches * epochs, seconds, error
    )


def torch_steps(seconds: float) -> Reading:
    readings = {mode: _torch_step(seconds, graph=mode == "graph") for mode in ("eager", "graph")}
    return Reading({f"{mode}_{key}": value for mode, each in readings.items() for key, value in each.values.items()})


def _torch_step(seconds: float, *, graph: bool) -> Reading:
    import torch

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    weights, x, y = _problem(BATCHES)
    network = _torch_lenet(weights).cuda()
    optimizer = torch.optim.SGD(network.parameters(), RATE, MOMENTUM, fused=True)
    images, labels = torch.from_numpy(x).cuda(), torch.from_numpy(y).cuda()
    order = torch.arange(len(x), device="cuda").view(BATCHES, BATCH)
    losses, right = torch.zeros((), device="cuda"), torch.zeros((), dtype=torch.int64, device="cuda")

    def step(rows: Any) -> None:
        optimizer.zero_grad()
        logits, targets = network(images.index_select(0, rows)), labels.index_select(0, rows)
        loss = torch.nn.functional.cross_entropy(logits, targets)
        loss.backward()
        optimizer.step()
        losses.add_(loss.detach())
        right.add_((logits.argmax(1) == targets).sum())

    with torch.cuda.stream(torch.cuda.Stream()):  # A capture needs its warm-up on a stream of its own.
        torch.cuda.synchronize()
        for rows in order[: CHECKED_STEPS - 1]:
            step(rows)
        torch.cuda.synchronize()
    advance = _captured(step, order[0].clone()) if graph else step
    advance(order[CHECKED_STEPS - 1])
    error = _error({name: value.cpu().numpy() for name, value in network.state_dict().items()}, weights, x, y)
    batches = list(torch.randperm(len(x), device="cuda").view(BATCHES, BATCH))

    def run() -> None:
        for rows in batches * EPOCHS:
            advance(rows)
        torch.cuda.synchronize()

    return _reading(run, BATCHES * EPOCHS, seconds, error)


def _captured(step: Callable[[Any], None], slot: Any) -> Callable[[Any], None]:
    import torch

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(slot)

    def replay(rows: Any) -> None:
        slot.copy_(rows)
        graph.replay()

    return replay


def _torch_lenet(weights: Weights) -> Any:
    import torch
    from torch import nn

    features = [
        nn.Conv2d(1, 6, 5, padding=2),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(6, 16, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
    ]
    head = [nn.Flatten(), nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)]
    network = nn.Sequential(*features, *head)
    network.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    return network


def _problem(batches: int) -> tuple[Weights, Array, Array]:
    generator, weights = np.random.default_rng(0), {}
    for layer, shape in SHAPES.items():
        scale = float(np.prod(shape[1:])) ** -0.5
        for name, sizes in (("weight", shape), ("bias", shape[:1])):
            weights[f"{layer}.{name}"] = generator.standard_normal(sizes, np.float32) * scale
    x = generator.standard_normal((batches * BATCH, 1, 28, 28), np.float32)
    return weights, x, generator.integers(0, 10, len(x))


def _reference(start: Weights, x: Array, y: Array) -> Weights:
    """Take the first steps with NumPy in float64, by way of the primitives' references. Both sides must agree."""
    from vkinfer import ops
    from vkinfer.autodiff import gradients
    from vkinfer.core.dtypes import FLOAT64
    from vkinfer.core.graph import evaluate, placeholder

    def sliding(size: int, stride: int, pad: int) -> ops.Window:
        return ops.Window((size, size), (stride, stride), (1, 1), (pad, pad), (pad, pad))

    values = {name: placeholder(FLOAT64, array.shape) for name, array in start.items()}
    weights = {name: array.astype(FLOAT64) for name, array in start.items()}
    velocity = {name: np.zeros_like(array) for name, array in weights.items()}
    for first in range(0, CHECKED_STEPS * BATCH, BATCH):
        h = ops.constant(x[first : first + BATCH], FLOAT64)
        for layer, shape in SHAPES.items():
            weight, bias = values[f"{layer}.weight"], values[f"{layer}.bias"]
            if len(shape) == 4:
                h = ops.conv(h, weight, sliding(5, 1, 0 if layer else 2)) + ops.reshape(bias, (-1, 1, 1))
                h = ops.pool("maximum", h, sliding(2, 2, 0))
            else:
                h = ops.matmul(ops.reshape(h, (BATCH, -1)), ops.transpose(weight, (1, 0))) + bias
            h = h if layer == max(SHAPES) else ops.relu(h)
        loss = -ops.mean(ops.log(ops.take_along_axis(ops.softmax(h), ops.constant(y[first : first + BATCH, None]), 1)))
        slopes = evaluate(gradients(loss, list(values.values())), {values[name]: weights[name] for name in values})
        for name, slope in zip(values, slopes, strict=True):
            velocity[name] = MOMENTUM * velocity[name] + slope
            weights[name] = weights[name] - RATE * velocity[name]
    return weights


def _error(trained: Weights, start: Weights, x: Array, y: Array) -> float:
    expected = _reference(start, x, y)
    return max(relative_error(trained[name] - old, expected[name] - old) for name, old in start.items())


def _reading(run: Callable[[], object], steps: int, seconds: float, error: float) -> Reading:
    require_right(error, TOLERANCE)
    return Reading({"us": 1e3 * statistics.median(sample(run, seconds)) / steps, "error": error})
