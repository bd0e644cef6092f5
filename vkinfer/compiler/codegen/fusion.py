"""Fuses elementwise tasks with each other, and into the kernel before them as its epilogue.

A task joins a group if only that group reads its result, and reads element `i` to compute its own element `i`. Elements
are numbered in memory order, so reshapes and transposes between the two do not matter. A group has only one result, so
fusion cannot create a cycle.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from vkinfer.core.traits import Traits
from vkinfer.kernels.base.encoding import LARGE_INPUTS, LARGE_STEPS, SMALL_INPUTS, SMALL_STEPS
from vkinfer.kernels.base.storage import Storage, View
from vkinfer.kernels.base.task import ElementwiseOp, Job, Kernel, Target, Task
from vkinfer.kernels.map.elementwise import ElementwiseKernel, fits_float_program


def fits_shader(inputs: int, steps: int, traits: Traits, *, wide_ops: int = 0) -> bool:
    """Tell whether one shader can read that many views, and run that many ops or take that many scalars.

    Wide ops have loops and branches, and SwiftShader takes minutes to compile a long program with several of them.
    """
    large = wide_ops <= 1 and traits.max_storage_buffers > LARGE_INPUTS
    max_inputs, max_steps = (LARGE_INPUTS, LARGE_STEPS) if large else (SMALL_INPUTS, SMALL_STEPS)
    return inputs <= max_inputs and steps <= max_steps


def readers_and_writers(jobs: Sequence[Job]) -> tuple[dict[Storage, set[int]], dict[Storage, set[int]]]:
    """Return the indices of the jobs that read each storage, and of those that write it."""
    readers: dict[Storage, set[int]] = defaultdict(set)
    writers: dict[Storage, set[int]] = defaultdict(set)
    for index, job in enumerate(jobs):
        writers[job.output.storage].add(index)
        for view in (*job.inputs, *job.operands):
            readers[view.storage].add(index)
    return readers, writers


@dataclass(eq=False)
class _Group:
    """The tasks that will become one job: elementwise ops, and perhaps the kernel (`anchor`) that they follow."""

    position: int = 0
    """The index of the group's last task among all tasks. The whole group runs at that point."""
    steps: list[Task] = field(default_factory=list)
    anchor: Task | None = None
    operands: tuple[View, ...] = ()
    length: int = 0
    scalars: int = 0
    wide_ops: int = 0
    """How many ops need the shader that handles every dtype, which cannot be an epilogue."""

    def add(self, task: Task, target: Target) -> bool:
        """Add a task at the front of the group if the shaders' limits allow, and tell whether they did."""
        views = task.views
        operands = [view for view in self.operands if view.storage is not task.output.storage]
        length, scalars, wide_ops = self.length, self.scalars, self.wide_ops
        if isinstance(task.work, ElementwiseOp):
            operands, views = list(dict.fromkeys(views + operands)), []
            length += task.work.function != "copy"
            scalars += len(task.inputs) - len(task.views)
            wide_ops += not fits_float_program(task.work)
        elif wide_ops:
            return False
        if not fits_shader(len(operands) + len(views), max(length, scalars), target.traits, wide_ops=wide_ops):
            return False
        self.operands, self.length, self.scalars, self.wide_ops = tuple(operands), length, scalars, wide_ops
        if isinstance(task.work, ElementwiseOp):
            self.steps.insert(0, task)
        else:
            self.anchor = task
        return True

    def job(self) -> Job:
        tasks = [self.anchor, *self.steps] if self.anchor else self.steps
        origins = tuple(dict.fromkeys([task.origin for task in tasks if task.origin]))
        if self.anchor is None:
            kernel = ElementwiseKernel(wide=self.wide_ops > 0)
            return Job(kernel, (), None, tuple(self.steps), self.operands, tasks[-1].output, origins)
        assert isinstance(self.anchor.work, Kernel)
        inputs, result = tuple(self.anchor.views), self.anchor.output.storage
        return Job(self.anchor.work, inputs, result, tuple(self.steps), self.operands, tasks[-1].output, origins)


class _Flow(NamedTuple):
    """How data passes between tasks."""

    readers: dict[Storage, list[tuple[Task, View]]]
    depths: dict[Storage, int]
    """The most kernels on any path to each storage."""
    shared: set[Storage]
    """Storages with several writers."""
    deadlines: dict[Task, int]
    """The index of the first task that overwrites what a task reads. Fusion may only delay the task to before that."""


def _flow(tasks: Sequence[Task]) -> _Flow:
    readers: dict[Storage, list[tuple[Task, View]]] = defaultdict(list)
    depths: dict[Storage, int] = {}
    shared: set[Storage] = set()
    deadlines: dict[Task, int] = {}
    for position, task in enumerate(tasks):
        depth, output = 0, task.output.storage
        for view in task.views:
            readers[view.storage].append((task, view))
            if depths.get(view.storage, 0) > depth:
                depth = depths[view.storage]
        for reader, _ in readers.get(output, ()):
            deadlines.setdefault(reader, position)
        depth += isinstance(task.work, Kernel)
        if output in depths:
            shared.add(output)
            depth = max(depth, depths[output])
        depths[output] = depth
    return _Flow(readers, depths, shared, deadlines)


def fuse(tasks: Sequence[Task], kept: Collection[Storage], target: Target) -> list[Job]:
    """Group tasks, given in an order in which they can run, into jobs. Storages in `kept` stay in memory."""
    readers, depths, shared, deadlines = _flow(tasks)
    groups: dict[Task, _Group] = {}

    def join(task: Task) -> bool:
        storage = task.output.storage
        uses = readers[storage]
        if not (target.fuse and uses) or storage in kept or storage in shared or not task.output.is_whole:
            return False
        group = groups.get(uses[0][0])
        if group is None or group.anchor is not None or deadlines.get(task, len(tasks)) <= group.position:
            return False
        for reader, view in uses:
            if groups.get(reader) is not group or not view.is_whole:
                return False
        if not group.add(task, target):
            return False
        groups[task] = group
        return True

    roots: dict[Task, _Group] = {}
    for position, task in reversed(list(enumerate(tasks))):
        if isinstance(task.work, ElementwiseOp) and not join(task):
            groups[task] = roots[task] = _Group(position)
            roots[task].add(task, target)
    # If two kernels feed one group, the one with more kernels before it gets the group as its epilogue. The other can
    # then run alongside those earlier kernels.
    kernels = [(task, task.work) for task in tasks if isinstance(task.work, Kernel)]
    for task, kernel in sorted(kernels, key=lambda pair: -depths[pair[0].output.storage]):
        if not (kernel.has_epilogue and join(task)):
            roots[task] = _Group(anchor=task)
    return [roots[task].job() for task in tasks if task in roots]
