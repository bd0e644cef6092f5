"""Runs the passes in order."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field

from vkinfer.compiler.arena import assign_offsets
from vkinfer.compiler.codegen.concat import elide_copies
from vkinfer.compiler.codegen.fusion import fuse
from vkinfer.compiler.codegen.inplace import Destination, in_turns, unsafe
from vkinfer.compiler.codegen.launches import launches_of
from vkinfer.compiler.codegen.min_max import fuse_min_max
from vkinfer.compiler.codegen.oversize import BoundedTaskBuilder
from vkinfer.compiler.codegen.precision import narrow, saturating
from vkinfer.compiler.codegen.sensitivity import Sensitive, sensitive_values
from vkinfer.compiler.codegen.task_builder import IndexCheck, KernelChoices
from vkinfer.compiler.rewrites.attention import narrow_attention, recognise_attention
from vkinfer.compiler.rewrites.norms import recognise_norm
from vkinfer.compiler.rewrites.projections import projection_rule
from vkinfer.compiler.rewrites.prologues import with_prologues
from vkinfer.compiler.rewrites.quantized import with_quantized_matmuls
from vkinfer.compiler.rewrites.rebuild import eliminate_duplicates, rewrite, runtime_values
from vkinfer.compiler.rewrites.rotary import recognise_half_turn
from vkinfer.compiler.rewrites.tied import tied_rule
from vkinfer.compiler.rewrites.weight_only import with_packed_weights
from vkinfer.compiler.schedule import schedule
from vkinfer.core.elementwise import Map
from vkinfer.core.graph import Value
from vkinfer.kernels.base.storage import Storage
from vkinfer.kernels.base.task import Job, Launch, Target, Widened
from vkinfer.ops.creation import Append, Concat
from vkinfer.ops.indexing import Take
from vkinfer.ops.kv_cache import CompactKV
from vkinfer.ops.statistics import sums_halves, with_wide_statistics


@dataclass(frozen=True)
class Plan:
    """Launches, and where their tensors lie. Inputs and outputs are outside the arena."""

    inputs: Mapping[Value, Storage]
    outputs: tuple[Storage, ...]
    barrier_groups: Sequence[Sequence[Launch]]
    offsets: Mapping[Storage, int]
    arena_bytes: int
    choices: KernelChoices = field(default_factory=dict)
    """What the planners chose where sizes decide, such as tiles."""
    borrowed: bool = False
    """Whether any of those choices came from another plan."""
    checks: Mapping[Storage, IndexCheck] = field(default_factory=dict)
    """The records to which launches report stray indices, in the graph's order. They are outside the arena too."""
    widened: Widened = field(default_factory=Widened)
    """That of the target for which it was compiled."""

    @property
    def launches(self) -> list[Launch]:
        """All launches, in order."""
        return [launch for barrier_group in self.barrier_groups for launch in barrier_group]


def compile_graph(
    roots: Sequence[Value],
    target: Target,
    given: Mapping[Value, Value] | None = None,
    like: KernelChoices | None = None,
    into: Sequence[Destination] = (),
    growing: Sequence[Value] = (),
) -> Plan:
    """Plan the computation of `roots`. `given` maps values that exist already to the placeholders that hold them.

    With the choices of a plan for other sizes as `like`, this plan uses the same kernels wherever they can do the work.
    The last roots are written `into` their destinations, and the others row-major. The concatenations that are
    `growing` are no outputs: each extends its first operand, an input, in place.
    """
    count = len(roots)
    roots, order = eliminate_duplicates([*roots, *growing], given)
    if target.fuse:
        roots, order = with_quantized_matmuls(roots, order, target)
    roots, order = with_packed_weights(roots, order)
    if target.fuse or growing:
        settled = [root.inputs[0] for root in roots[count:] if isinstance(root.op, CompactKV)]
        roots = _rewritten(roots, order, target, {*roots[count:], *settled})
    if any(map(sums_halves, order)):
        roots = with_wide_statistics(roots, runtime_values(roots))
    if target.fuse:
        roots = with_prologues(roots, order, target, like or {})
    sensitive = sensitive_values(roots, target.widened) if target.half else Sensitive()
    roots, growing = roots[:count], roots[count:]
    own = len(roots) - len(into)
    geometries = [*[None] * own, *[destination.geometry for destination in into]]
    detoured: set[int] = set()
    while True:
        layout = BoundedTaskBuilder(target, like, sensitive)
        outputs = tuple(layout.export(root, geometries[n], detour=n in detoured) for n, root in enumerate(roots))
        for cache in growing:
            layout.view(cache)
        outside = {*layout.inputs.values(), *outputs, *layout.checks}
        kept = outside | layout.detours
        jobs: Sequence[Job] = fuse(layout.tasks, kept, target)
        if target.fuse:
            jobs = elide_copies(jobs, kept, target.traits)
        written = dict(zip(outputs[own:], into, strict=True))
        clashing = unsafe(jobs, written, layout.inputs)
        if not clashing:
            break
        detoured.update(map(outputs.index, clashing))
    if target.half:
        narrow(jobs, kept, target.traits)
    if target.fuse:
        jobs = fuse_min_max(jobs, kept, target.traits)
    barrier_groups = [
        barrier_group
        for turn in in_turns(jobs, written)
        for barrier_group in schedule(launches_of(turn, target.traits))
    ]
    if target.widened != Widened():
        barrier_groups = [list(map(saturating, barrier_group)) for barrier_group in barrier_groups]
    memory = assign_offsets(barrier_groups, outside)
    return Plan(
        layout.inputs, outputs, barrier_groups, *memory, layout.choices, layout.borrowed, layout.checks, target.widened
    )


def _rewritten(roots: Sequence[Value], order: Sequence[Value], target: Target, growing: Set[Value]) -> list[Value]:
    merge, untie = projection_rule(order, target), tied_rule(order)

    def rule(value: Value, old: Value) -> Value | None:
        if old in growing:
            assert isinstance(value.op, (Concat, CompactKV))
            op = Append(value.op.axis) if isinstance(value.op, Concat) else CompactKV(value.op.first, in_place=True)
            return Value(value.dtype, value.shape, op, value.inputs)
        if not target.fuse:
            return None
        part = untie(value, old) if isinstance(value.op, Take) else merge(value, old)
        return _recognise(value, target) if part is None else part

    return rewrite(roots, order, rule)


def _recognise(value: Value, target: Target) -> Value | None:
    if isinstance(value.op, Concat):
        return recognise_half_turn(value)
    if not isinstance(value.op, Map):
        return recognise_attention(value, target)
    if value.op.function == "cast":
        return narrow_attention(value, target)
    return recognise_norm(value) if value.op.function in ("divide", "multiply") else None
