"""Turns jobs into launches. Jobs that differ only in their storages, as a model's layers do, are encoded once."""

from collections.abc import Hashable, Iterator, Sequence

from vkinfer.compiler.codegen.task_builder import with_origin
from vkinfer.core.errors import Error
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.storage import Storage, View
from vkinfer.kernels.base.task import Binding, Cost, Job, Launch, Scalar, Task


def launches_of(jobs: Sequence[Job], traits: Traits) -> list[Launch]:
    """Return each job's launch. Equivalent jobs share their constants and parameters."""
    encoded: dict[Hashable, tuple[Launch, list[Storage]]] = {}
    launches = []
    for job in jobs:
        signature, storages = _signature(job)
        found = encoded.get(signature)
        if found is None:
            launches.append(_encode(job, traits))
            encoded[signature] = launches[-1], storages
            continue
        first, its_storages = found
        own = dict(zip(its_storages, storages, strict=True))
        bindings = tuple([Binding(own[storage], start, stop) for storage, start, stop in first.bindings])
        cost = Cost(first.cost.name, job.origins, *first.cost[2:])
        launches.append(Launch(first.shader, first.constants, first.params, bindings, first.grid, cost))
    return launches


def _signature(job: Job) -> tuple[Hashable, list[Storage]]:
    """Return a key of all that a job's encoding depends on, with its storages numbered, and those storages in order."""
    numbers: dict[Storage, int] = {}
    views = [*job.inputs, *job.operands, job.output]
    signature: list[Hashable] = [(numbers.setdefault(view.storage, len(numbers)), view[1:]) for view in views]
    kinds = [(storage.dtype, storage.size, storage.narrowed, storage.constant is None) for storage in numbers]
    signature += _program(job.steps, job.result, job.operands)
    if job.prologue:
        signature += ("prologue", *_program(job.prologue.steps, job.prologue.source, job.prologue_inputs))
    return (job.kernel, len(job.inputs), job.right_result is None, *signature, *kinds), list(numbers)


def _program(steps: Sequence[Task], source: Storage | None, operands: Sequence[View]) -> Iterator[Hashable]:
    """List each op with what it reads: a scalar, one of the operands, or an earlier result that stays in registers."""
    slots = {view: index for index, view in enumerate(operands)}
    results: dict[Storage | None, str] = {task.output.storage: f"step {n}" for n, task in enumerate(steps)}
    results[source] = "kernel"
    for task in steps:
        yield task.work
        yield from (x if isinstance(x, Scalar) else slots.get(x, results.get(x.storage)) for x in task.inputs)


def _encode(job: Job, traits: Traits) -> Launch:
    try:
        return job.kernel.launch(job, traits)
    except Error as error:
        raise with_origin(error, ", ".join(job.origins)) from None
