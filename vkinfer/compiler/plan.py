"""Runs the passes in order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from vkinfer.compiler.arena import place
from vkinfer.compiler.attention import narrow_attention, recognise_attention
from vkinfer.compiler.fusion import fuse
from vkinfer.compiler.launches import launches_of
from vkinfer.compiler.layout import Choices
from vkinfer.compiler.norms import recognise_norm
from vkinfer.compiler.oversize import BoundedLayout
from vkinfer.compiler.precision import narrow
from vkinfer.compiler.projections import merge_projections
from vkinfer.compiler.rewrite import simplify
from vkinfer.compiler.schedule import schedule
from vkinfer.core.elementwise import Map
from vkinfer.core.graph import Value
from vkinfer.kernels.storage import Storage
from vkinfer.kernels.task import Launch, Target


@dataclass(frozen=True)
class Plan:
    """Launches, and where their tensors lie. Inputs and outputs are row-major, and outside the arena."""

    inputs: Mapping[Value, Storage]
    outputs: tuple[Storage, ...]
    waves: Sequence[Sequence[Launch]]
    offsets: Mapping[Storage, int]
    arena_bytes: int
    choices: Choices = field(default_factory=dict)
    """What the planners chose where sizes decide, such as tiles."""
    borrowed: bool = False
    """Whether any of those choices came from another plan."""

    @property
    def launches(self) -> list[Launch]:
        """All launches, in order."""
        return [launch for wave in self.waves for launch in wave]


def compile_graph(
    roots: Sequence[Value], target: Target, given: Mapping[Value, Value] | None = None, like: Choices | None = None
) -> Plan:
    """Plan the computation of `roots`. `given` maps values that exist already to the placeholders that hold them.

    With the choices of a plan for other sizes as `like`, this plan uses the same kernels wherever they can do the work.
    """
    if target.fuse:
        roots = merge_projections(simplify(roots, given, lambda value: _recognise(value, target)), target)
    else:
        roots = simplify(roots, given)
    layout = BoundedLayout(target, like)
    outputs = tuple(layout.export(root) for root in roots)
    outside = {*layout.inputs.values(), *outputs}
    jobs = fuse(layout.tasks, outside, target)
    if target.half:
        narrow(jobs, outside)
    waves = schedule(launches_of(jobs, target.traits))
    return Plan(layout.inputs, outputs, waves, *place(waves, outside), layout.choices, layout.borrowed)


def _recognise(value: Value, target: Target) -> Value | None:
    if not isinstance(value.op, Map):
        return recognise_attention(value, target)
    if value.op.function == "cast":
        return narrow_attention(value, target)
    return recognise_norm(value) if value.op.function in ("divide", "multiply") else None
