"""If, Loop and Scan. They are resolved while tracing: a plan holds only the branch taken, and loops are unrolled."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

from vkinfer import ops
from vkinfer.core.dtypes import BOOL, FLOAT32, INT64, Array, DType
from vkinfer.core.errors import ModelError, ShapeError
from vkinfer.onnx.interpreting.interpreter import Subgraph, keeping_items
from vkinfer.onnx.interpreting.unrolling import check_iterations, unrolling
from vkinfer.onnx.ir.graph import Graph
from vkinfer.onnx.ir.limits import MAX_ITERATIONS
from vkinfer.onnx.ir.registry import Host, Item, lowering
from vkinfer.ops import Value


def _single(array: Array, role: str) -> int:
    if array.size != 1:
        raise ShapeError(f"{role} must have one element, but has shape {list(array.shape)}")
    return int(array.reshape(()))


@lowering("If", host=True)
def if_(condition: Host, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Item, ...]:
    return then_branch() if _single(condition, "the condition") else else_branch()


@lowering("Loop", host=True)
def loop(trip_count: Host | None, condition: Value | None, *initial: Item, body: Subgraph) -> tuple[Item, ...]:
    graph = body.graph
    if len(graph.inputs) < 2 or len(graph.outputs) <= len(initial):
        raise ModelError("its body must take a counter and a condition, and return a condition and all it carries")
    trips = MAX_ITERATIONS + 1 if trip_count is None else _single(trip_count, "the trip count")
    keep_going = _scalar_input(body, 1, True, BOOL) if condition is None else condition
    state: Sequence[Item] = initial
    scanned: dict[int, list[Value]] = {position: [] for position in range(1 + len(initial), len(graph.outputs))}
    checked, counted = None, _keeps_condition(graph)
    with keeping_items(lambda: chain([keep_going], state, *scanned.values())):
        for iteration in range(trips):
            # Most bodies return their condition unchanged, and it then needs to be read only once.
            if keep_going is not checked and not _single(keep_going.numpy(), "the condition"):
                break
            checked = keep_going
            with unrolling(trips if counted else iteration + 1):
                results = body(_scalar_input(body, 0, iteration, INT64), keep_going, *state)
            keep_going, state = results[0], results[1 : 1 + len(initial)]
            for position, parts in scanned.items():
                parts.append(results[position])
    return (*state, *(ops.stack(parts) if parts else _no_rows(body, position) for position, parts in scanned.items()))


def _keeps_condition(body: Graph) -> bool:
    """Tell whether the body cannot end the loop, which then runs for its whole trip count."""
    given, returned = body.inputs[1], body.outputs[0]
    copied = [node.inputs[0] for node in body.nodes if node.op_type == "Identity" and node.outputs == (returned,)]
    fixed = [body.constants[name] for name in (returned, *copied) if name in body.constants and name not in body.inputs]
    return given in (returned, *copied) or any(condition.numpy().all() for condition in fixed)


def _scalar_input(body: Subgraph, position: int, number: int, dtype: DType) -> Value:
    """Return the body's counter or condition as a constant. Some exporters declare these with shape [1]."""
    declared = body.graph.types[body.graph.inputs[position]].shape
    return ops.constant([number] if declared and len(declared) == 1 else number, dtype)


def _no_rows(body: Subgraph, position: int) -> Value:
    """Return the scan output of a loop with no iterations. The shape of a row comes from the body's declaration."""
    declared = body.graph.types[body.graph.outputs[position]]
    row = [size if isinstance(size, int) else 0 for size in declared.shape or ()]
    return ops.full((0, *row), 0, FLOAT32 if declared.dtype is None else declared.dtype)


@lowering("Scan", since=9, host=True)
def scan(
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Value, ...]:
    carried = _count_carried(inputs, num_scan_inputs, body)
    sources = [
        ops.flip(ops.move_axis(x, axis, 0), [0] if backwards else [])
        for x, (axis, backwards) in zip(
            inputs[carried:], _axes_and_directions(num_scan_inputs, scan_input_axes, scan_input_directions), strict=True
        )
    ]
    results = _scan_first_axis(body, inputs[:carried], sources)
    output_layouts = _axes_and_directions(len(results) - carried, scan_output_axes, scan_output_directions)
    scanned = [
        ops.move_axis(ops.flip(rows, [0] if backwards else []), 0, axis)
        for rows, (axis, backwards) in zip(results[carried:], output_layouts, strict=True)
    ]
    return (*results[:carried], *scanned)


def _count_carried(inputs: Sequence[Value], num_scan_inputs: int, body: Subgraph) -> int:
    if not 1 <= num_scan_inputs <= len(inputs):
        raise ModelError(f"num_scan_inputs is {num_scan_inputs}, but the node has {len(inputs)} inputs")
    carried = len(inputs) - num_scan_inputs
    if len(body.graph.outputs) < carried:
        raise ModelError(f"its body returns {len(body.graph.outputs)} values, but {carried} are carried")
    return carried


def _axes_and_directions(count: int, axes: Sequence[int], directions: Sequence[int]) -> list[tuple[int, int]]:
    if any(given and len(given) != count for given in (axes, directions)):
        raise ModelError(f"axes {list(axes)} and directions {list(directions)} do not describe {count} tensors")
    return list(zip(axes or [0] * count, directions or [0] * count, strict=True))


def _scan_first_axis(body: Subgraph, initial: Sequence[Value], sources: Sequence[Value]) -> list[Value]:
    lengths = [x.shape[0] for x in sources]
    if len(set(lengths)) != 1:
        raise ShapeError(f"the scanned inputs have different lengths: {lengths}")
    if lengths[0] == 0:
        # The body is traced once to find the shapes of the rows. Its results are unused, so it never runs.
        rows = body(*initial, *(ops.full(x.shape[1:], 0, x.dtype) for x in sources))[len(initial) :]
        return [*initial, *(ops.full((0, *row.shape), 0, row.dtype) for row in rows)]
    state = initial
    scanned_rows: list[tuple[Any, ...]] = []
    with unrolling(lengths[0]), keeping_items(lambda: chain(state, sources, *scanned_rows)):
        for index in range(lengths[0]):
            results = body(*state, *(ops.index_axis(x, 0, index) for x in sources))
            state = results[: len(initial)]
            scanned_rows.append(results[len(initial) :])
    return [*state, *(ops.stack(parts) for parts in zip(*scanned_rows, strict=True))]


@lowering("Scan", host=True)
def batched_scan(
    sequence_lens: Host | None, *inputs: Value, body: Subgraph, num_scan_inputs: int, directions: Sequence[int] = ()
) -> tuple[Value, ...]:
    """In opset 8 every tensor has a batch axis, and each entry of the batch is scanned by itself."""
    carried = _count_carried(inputs, num_scan_inputs, body)
    batch, longest = inputs[-1].shape[:2]
    check_iterations(batch)
    lengths = [longest] * batch if sequence_lens is None else sequence_lens.reshape(-1).tolist()
    if len(lengths) != batch or not all(0 <= length <= longest for length in lengths):
        raise ShapeError(f"sequence lengths {lengths} do not fit a batch of {batch} with {longest} steps")
    entries = []
    for index, length in enumerate(lengths):
        entry = [ops.index_axis(x, 0, index) for x in inputs]
        sources = [ops.slice_axis(x, 0, 0, length) for x in entry[carried:]]
        with unrolling(batch):
            results = scan(
                *entry[:carried], *sources, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions
            )
        entries.append([*results[:carried], *(ops.pad(rows, [(0, longest - length)]) for rows in results[carried:])])
    return tuple(ops.stack(parts) for parts in zip(*entries, strict=True))
