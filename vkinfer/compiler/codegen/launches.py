"""Turns jobs into launches. Jobs that differ only in which storages they touch, as layers do, are encoded once."""

from collections.abc import Hashable, Sequence

from vkinfer.compiler.codegen.task_builder import located
from vkinfer.core.errors import Error
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.storage import Storage
from vkinfer.kernels.base.task import Binding, Cost, Job, Launch, Scalar


def launches_of(jobs: Sequence[Job], traits: Traits) -> list[Launch]:
    """Return each job's launch. Those of like jobs share their constants and parameters."""
    encoded: dict[Hashable, tuple[Launch, list[Storage]]] = {}
    launches = []
    for job in jobs:
        form, storages = _form(job)
        found = encoded.get(form)
        if found is None:
            launches.append(_encode(job, traits))
            encoded[form] = launches[-1], storages
            continue
        first, its_storages = found
        own = dict(zip(its_storages, storages, strict=True))
        bindings = tuple([Binding(own[storage], start, stop) for storage, start, stop in first.bindings])
        cost = Cost(first.cost.name, job.origins, *first.cost[2:])
        launches.append(Launch(first.shader, first.constants, first.params, bindings, first.grid, cost))
    return launches


def _form(job: Job) -> tuple[Hashable, list[Storage]]:
    """Return all that a kernel can see of a job, with numbers in place of its storages, and those storages."""
    numbers: dict[Storage, int] = {}
    views = [*job.inputs, *job.operands, job.output]
    form: list[Hashable] = [(numbers.setdefault(view.storage, len(numbers)), view[1:]) for view in views]
    kinds = [(storage.dtype, storage.size, storage.narrowed, storage.constant is None) for storage in numbers]
    storages = list(numbers)
    # A step reads a scalar, one of the job's operands, or a result that never reaches memory.
    sources: dict[Hashable, object] = {view: place for place, view in enumerate(job.operands)}
    results: dict[Storage | None, str] = {task.output.storage: f"step {n}" for n, task in enumerate(job.steps)}
    results[job.result] = "kernel"
    for task in job.steps:
        form += (
            task.work,
            *[x if isinstance(x, Scalar) else sources.get(x, results.get(x.storage)) for x in task.inputs],
        )
    return (job.kernel, len(job.inputs), results.get(job.output.storage), *form, *kinds), storages


def _encode(job: Job, traits: Traits) -> Launch:
    try:
        return job.kernel.launch(job, traits)
    except Error as error:
        raise located(error, ", ".join(job.origins)) from None
