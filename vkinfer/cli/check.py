"""`vkinfer check`: say whether a model runs on a device, and which of its nodes the host takes care of."""

from __future__ import annotations

import argparse
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import vkinfer
from vkinfer.cli.feeds import read_feeds
from vkinfer.core.errors import InputError

if TYPE_CHECKING:
    from vkinfer.onnx.declarations import DeclaredType
    from vkinfer.onnx.program import Graph

TRIAL_SIZES = (1, 64)
"""For the free axes of made-up inputs. The first axis is taken for a batch, and stays 1."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="an ONNX file")
    parser.add_argument(
        "inputs", nargs="*", metavar="[NAME=]INPUT", help="inputs to try, as for `vkinfer run` (default: zeros)"
    )
    parser.add_argument("--device", help="an index or a part of a name from `vkinfer devices`")
    parser.add_argument("--precision", choices=["float32", "float16"], default="float32", help="default: float32")
    parser.add_argument("--nodes", action="store_true", help="name every node that does not run on the device")


def run(args: argparse.Namespace) -> int:
    from vkinfer.onnx.loader import load  # Here, so that other commands do not wait for onnx to load.

    graph = load(args.model)
    print(f"{args.model}: every operator is supported")
    _print_places(graph, name_nodes=args.nodes)
    declared = {name: graph.types[name] for name in graph.inputs if name not in graph.constants}
    del graph  # The session reads the weights again.

    with vkinfer.InferenceSession(args.model, device=args.device, precision=args.precision) as session:
        if args.inputs:
            session.run(None, read_feeds(args.inputs, session.get_inputs()))
        elif (fault := _try_zeros(session, declared)) is not None:
            print(f"Not tried on {session.device.name}, because made-up inputs do not suit the model: {fault}")
            print("Give input files, as for `vkinfer run`, to try it.")
            return 0
        print(f"It runs on {session.device.name} in {args.precision}, on {'these inputs' if args.inputs else 'zeros'}")
    return 0


def _print_places(graph: Graph, *, name_nodes: bool) -> None:
    from vkinfer.onnx.placement import Place, place_nodes

    placed = place_nodes(graph)
    for place in Place:
        steps = [step for step, where in placed if where is place]
        if not steps:
            continue
        print(f"{len(steps):6} {'node ' if len(steps) == 1 else 'nodes'}  {place.value}")
        if place is Place.DEVICE:
            continue
        counts = Counter(step.op_type for step in steps).most_common()
        lines = [step.origin for step in steps] if name_nodes else [", ".join(f"{n} {name}" for name, n in counts)]
        for line in lines:
            print(f"{'':14}{line}")


def _try_zeros(session: vkinfer.InferenceSession, inputs: dict[str, DeclaredType]) -> InputError | None:
    """Run on zeros, and return the fault if no guess at the free sizes fits. With none free, the model is at fault."""
    guessed = any(kind.shape is None or not all(isinstance(n, int) for n in kind.shape) for kind in inputs.values())
    fault = None
    for size in TRIAL_SIZES:
        try:
            session.run(None, {name: _zeros(kind, size) for name, kind in inputs.items()})
        except InputError as error:
            # Zeros may be bad values, too, where an input gives a shape, a step or a file.
            if not guessed and all(kind.dtype is not None and kind.dtype.kind == "f" for kind in inputs.values()):
                raise
            fault = error
        else:
            return None
    return fault


def _zeros(declared: DeclaredType, free_size: int) -> Any:
    sizes = enumerate(declared.shape or ())
    shape = [size if isinstance(size, int) else free_size if axis else 1 for axis, size in sizes]
    dtype = np.dtype(np.float32) if declared.dtype is None else declared.dtype
    array = np.broadcast_to(np.array("" if dtype.kind == "O" else 0, dtype), shape)
    return [array] if declared.sequence else array
