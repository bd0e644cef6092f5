"""Counts what each model's plan for a Hopper GPU would do. It needs no device: `python -m benchmarks.counts`.

The first run exports the models, which needs the `benchmarks` extra, and caches them.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
from platformdirs import user_cache_path

from benchmarks.cases import TITLES, Case
from benchmarks.export import export_without_arithmetic
from vkinfer.compiler import Plan, compile_graph
from vkinfer.compiler.arena import lay_out
from vkinfer.core.families import load_family
from vkinfer.core.graph import placeholder
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.task import Target
from vkinfer.onnx.interpreting.interpreter import interpret, tensors_in
from vkinfer.onnx.loading.loader import load

HOPPER = Traits(
    "H200",
    compute_units=132,
    compute_units_reported=True,
    max_shared_bytes=49152,
    max_invocations=1024,
    max_workgroup_size=(1024, 1024, 64),
    max_storage_buffers=32,
    max_binding_bytes=1 << 31,
    subgroup_size=32,
    matrix_shape=(16, 16, 16),
    known_fragments=True,
    packed_float16=True,
    bfloat16_matrices=True,
    family=load_family("hopper"),
)
PRODUCTS = ("matmul", "conv", "gemv", "winograd", "attention")
"""The launches whose names contain one of these do a model's arithmetic."""
MIB = 1 << 20


class Counts(NamedTuple):
    launches: int
    barrier_groups: int
    other_bytes: int
    """The bytes that launches other than products and attention read and write."""
    arena_bytes: int
    live_bytes: int
    """The most bytes of the plan's activations that are in use in one barrier group."""


def counts_of(plan: Plan, target: Target) -> Counts:
    sizes = {storage: storage.nbytes for storage in plan.lifetimes}
    arena = lay_out(plan.lifetimes, sizes, target.traits.max_binding_bytes)
    live = np.zeros(len(plan.barrier_groups), np.int64)
    for storage, (first, last) in plan.lifetimes.items():
        live[first : last + 1] += sizes[storage]
    costs = [launch.cost for launch in plan.launches]
    other = sum(cost.nbytes for cost in costs if not any(word in cost.name for word in PRODUCTS))
    return Counts(len(costs), len(plan.barrier_groups), other, sum(arena.buffer_bytes), int(live.max()))


def plan_of(case: Case, target: Target) -> Plan:
    file = case.file("uncalibrated.onnx")
    if not file.exists():
        export_without_arithmetic(case, file)
    given = {name: placeholder(array.dtype, array.shape) for name, array in case.feeds().items()}
    return compile_graph(list(tensors_in(interpret(load(file), given))), target)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.counts", description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of: {', '.join(TITLES)} (default: all)")
    parser.add_argument("--precision", choices=["float16", "float32"], default="float16")
    parser.add_argument("--cache", type=Path, default=user_cache_path("vkinfer-benchmarks"))
    args = parser.parse_args()
    if unknown := [model for model in args.models if model not in TITLES]:
        parser.error(f"no such model: {', '.join(unknown)}")
    target = Target(HOPPER, half=args.precision == "float16")
    print("| Model | Launches | Barrier groups | Outside products, MiB | Activations, MiB | Over the live peak |")
    print("|---|--:|--:|--:|--:|--:|")
    for model in args.models or TITLES:
        plan = plan_of(Case(model, 1, args.cache, "torchscript"), target)
        launches, groups, other, arena, live = counts_of(plan, target)
        sizes = f"{other / MIB:.1f} | {arena / MIB:.1f} | {arena / live:.2f}x"
        print(f"| {TITLES[model]} | {launches} | {groups} | {sizes} |", flush=True)


if __name__ == "__main__":
    main()
