"""Turns jobs into launches. Jobs that differ only in which storages they touch, as layers do, are encoded once."""

from collections.abc import Hashable, Sequence

from vkinfer.compiler.layout import located
from vkinfer.core.errors import Error
from vkinfer.core.traits import Traits
from vkinfer.kernels.storage import Storage, View
from vkinfer.kernels.task import Binding, Cost, Job, Launch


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
    numbers: dict[Storage, int] = {} if job.result is None else {job.result: 0}
    parts = [*job.inputs, None, *job.operands, None, job.output]
    steps = [part for task in job.steps for part in (task.work, *task.inputs, task.output)]
    form = [
        (numbers.setdefault(part.storage, len(numbers)), part[1:]) if isinstance(part, View) else part
        for part in (*parts, *steps)
    ]
    kinds = [(storage.dtype, storage.size, storage.narrowed, storage.constant is None) for storage in numbers]
    return (job.kernel, job.result is None, *form, *kinds), list(numbers)


def _encode(job: Job, traits: Traits) -> Launch:
    try:
        return job.kernel.launch(job, traits)
    except Error as error:
        raise located(error, ", ".join(job.origins)) from None
