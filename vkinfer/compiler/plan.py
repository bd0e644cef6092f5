"""Runs the passes in order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from vkinfer.compiler.arena import place
from vkinfer.compiler.attention import narrow_attention, recognise_attention
from vkinfer.compiler.fusion import fuse
from vkinfer.compiler.layout import located
from vkinfer.compiler.norms import recognise_norm
from vkinfer.compiler.oversize import BoundedLayout
from vkinfer.compiler.precision import narrow
from vkinfer.compiler.projections import merge_projections
from vkinfer.compiler.rewrite import merge_repeats, rewrite
from vkinfer.compiler.schedule import schedule
from vkinfer.core.errors import Error
from vkinfer.core.graph import Value
from vkinfer.kernels.storage import Storage
from vkinfer.kernels.task import Job, Launch, Target


@dataclass(frozen=True)
class Plan:
    """Launches, and where their tensors lie. Inputs and outputs are row-major, and outside the arena."""

    inputs: Mapping[Value, Storage]
    outputs: tuple[Storage, ...]
    waves: Sequence[Sequence[Launch]]
    offsets: Mapping[Storage, int]
    arena_bytes: int

    @property
    def launches(self) -> list[Launch]:
        """All launches, in order."""
        return [launch for wave in self.waves for launch in wave]


def compile_graph(roots: Sequence[Value], target: Target, given: Mapping[Value, Value] | None = None) -> Plan:
    """Plan the computation of `roots`. `given` maps values that exist already to the placeholders that hold them."""
    roots = merge_repeats(roots, given)
    if target.fuse:
        roots = rewrite(roots, lambda value, _: recognise_norm(value))
        roots = rewrite(roots, lambda value, _: recognise_attention(value, target))
        roots = rewrite(roots, lambda value, _: narrow_attention(value, target))
        roots = merge_projections(roots, target)
    layout = BoundedLayout(target)
    outputs = tuple(layout.export(root) for root in roots)
    outside = {*layout.inputs.values(), *outputs}
    jobs = fuse(layout.tasks, outside, target)
    if target.half:
        narrow(jobs, outside)
    waves = schedule([_launch(job, target) for job in jobs])
    return Plan(layout.inputs, outputs, waves, *place(waves, outside))


def _launch(job: Job, target: Target) -> Launch:
    try:
        return job.kernel.launch(job, target.traits)
    except Error as error:
        raise located(error, ", ".join(job.origins)) from None
