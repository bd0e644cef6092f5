"""`vkinfer check --compare`: find the first node whose result on the device departs from the NumPy reference."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import vkinfer
from vkinfer.cli.outputs import Difference, difference, flatten
from vkinfer.core.dtypes import is_float
from vkinfer.core.errors import InputError
from vkinfer.core.text import printable
from vkinfer.onnx.ir.graph import Graph, Node
from vkinfer.onnx.reference import Reference
from vkinfer.runner import Runner

TOLERANCES = {"float32": 1e-3, "float16": 3e-2}


def compare(graph: Graph, runner: Runner, feeds: Mapping[str, Any], precision: str, tolerance: float | None) -> bool:
    """Print where the device departs from the reference. Return whether all outputs agree."""
    groups = list(_node_groups(graph))
    names = list(dict.fromkeys([*graph.outputs, *(name for group in groups for name in group[-1].outputs if name)]))
    reference = Reference(graph)
    expected = dict(zip(names, reference.run(feeds, names), strict=True))
    if reference.drew_numbers:
        raise InputError("the model draws random numbers, so its results cannot be compared")
    arrays = [array for name in names for _, array in flatten(name, expected[name]) if array is not None]
    low_precision = precision == "float16" or any(is_float(x.dtype) and x.dtype.itemsize < 4 for x in arrays)
    limit = TOLERANCES["float16" if low_precision else "float32"] if tolerance is None else tolerance

    def differences(wanted: Sequence[str]) -> dict[str, Difference]:
        actual = runner.run_until(feeds, wanted) if wanted else []
        return {name: _worst(name, got, expected[name]) for name, got in zip(wanted, actual, strict=True)}

    def departing(last: int) -> dict[str, Difference]:
        return {name: found for name, found in differences(_live(graph, groups, last)).items() if found.error > limit}

    final = differences(graph.outputs)
    print(f"Difference from the reference, where more than {limit:g} of the largest value counts as departing:")
    for name, found in final.items():
        print(f"  {printable(name)}: {found.text}")
    if all(found.error <= limit for found in final.values()):
        print("Every output agrees with the reference")
        return True

    # Bisect over prefixes of the model. Running each node alone would miss a fault in a kernel that only fusion makes.
    first = bisect_left(range(len(groups) - 1), True, key=lambda last: bool(departing(last)))
    if groups:
        _report(groups[first], departing(first), expected | dict(feeds), graph)
        kernels = runner.time_kernels(feeds, runs=1, results=_live(graph, groups, first))
        origins = {node.origin for node in groups[first]}
        kernel_names = dict.fromkeys(kernel.name for kernel in kernels if origins.intersection(kernel.nodes))
        print(f"  kernels: {', '.join(kernel_names) or 'none of its own'}")
    device = runner.device
    print(f"vkinfer {vkinfer.__version__}, {precision}, {device.name}, Vulkan {device.api_version}, {device.driver}")
    return False


def _node_groups(graph: Graph) -> Iterator[list[Node]]:
    """Yield the nodes that the outputs need, in groups of one. The nodes of a shortcut form a single group."""
    nodes, index = [node for node, _ in graph.full_schedule], 0
    while index < len(nodes):
        length = 1 if (shortcut := nodes[index].shortcut) is None else shortcut.length
        yield nodes[index : index + length]
        index += length


def _live(graph: Graph, groups: Sequence[Sequence[Node]], last: int) -> list[str]:
    """Return the names of the tensors that are live after the group at index `last`."""
    needed = {*graph.outputs, *(name for group in groups[last + 1 :] for node in group for name in node.reads)}
    return [name for group in groups[: last + 1] for name in group[-1].outputs if name in needed]


def _worst(name: str, actual: Any, expected: Any) -> Difference:
    ours, theirs = dict(flatten(name, actual)), dict(flatten(name, expected))
    found = [difference(ours.get(key), theirs.get(key)) for key in ours | theirs]
    return max(found, key=lambda item: item.error, default=difference(None, None))


def _report(
    group: Sequence[Node], departing: Mapping[str, Difference], values: Mapping[str, Any], graph: Graph
) -> None:
    start = f", with the {len(group) - 1} before it from {group[0].origin}" if len(group) > 1 else ""
    print(printable(f"The first node that departs is {group[-1].origin}{start}"))
    for name in group[0].reads:
        value = values.get(name, graph.constants.get(name))
        kind = f"{value.dtype}{list(np.shape(value))}" if hasattr(value, "dtype") else type(value).__name__
        print(printable(f"  input {name}: {kind}"))
    for name, found in departing.items():
        print(printable(f"  output {name}: {found.text}"))
