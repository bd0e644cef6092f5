"""The kernel of `Softmax` and `Normalize`, and the planner of group norms."""

import math
from dataclasses import dataclass, replace

from vkinfer.core.graph import Value
from vkinfer.core.shapes import Shape, ceil_div
from vkinfer.core.symbolic import always_equal, divides, hint, is_symbolic, upper_bound
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.encoding import Encoder, divisor, threads_for
from vkinfer.kernels.base.storage import View
from vkinfer.kernels.base.task import Builder, Job, Kernel, Launch, TuningChoice, planner
from vkinfer.kernels.base.teams import team_size, team_variant
from vkinfer.kernels.reduce.axis import ReduceAxis
from vkinfer.kernels.reduce.moments import has_channels_last
from vkinfer.ops.group_norms import NormalizeGroups, normalized_by_moments
from vkinfer.ops.reductions import Normalize, Softmax, fits_workgroup, normalize
from vkinfer.ops.views import reshape

KINDS = ("softmax", "layer_norm", "rms_norm")
LONG_ROW = 8192
"""A longer row, as in a group norm, gains more from the largest workgroup than it loses to slower barriers."""
SMALL_INSTANCE_NORM = 1 << 18
"""An instance norm of up to this many elements is read through its strides, which takes a launch fewer."""
SMALL_GROUP = 3 << 14
"""A group of up to this many elements takes one workgroup, which saves the two launches that find moments."""
MAX_HELD, MAX_LEAN_HELD = 8, 2
"""The most quads of a row that a thread keeps in registers, and the same on a GPU with few of those."""
MAX_PARTIALS = 16
"""The most quads of a matmul's partial sums that a thread loads at once."""


@dataclass(frozen=True)
class Rows(Kernel):
    """Computes softmax, layer norm or RMS norm over the last axis, with `team` threads for each row."""

    kind: str
    team: int
    epsilon: float = 0.0
    groups: int = 0
    """If not zero, the input is [batch, pixels, channels], and a row is one of this many groups of channels."""
    splits: int = 0
    """If not zero, the input is a matmul's partial sums, along a first axis of this size."""
    matmul: TuningChoice | None = None
    """That matmul's choice. If the output is twice a split's size, its first half gets the matmul's result."""

    @property
    def choice(self) -> TuningChoice | None:
        return self.matmul

    @property
    def has_epilogue(self) -> bool:
        return True

    def _held(self, size: int, traits: Traits) -> int:
        """Return how many quads of a row a thread keeps in registers."""
        most = MAX_LEAN_HELD if traits.family.lean_code or traits.family.cpu_code else MAX_HELD
        return 1 if is_symbolic(size) else min(ceil_div(size, 4 * self.team), most)

    def _size(self, shape: Shape) -> int:
        """Return the elements of a row."""
        return math.prod(shape[-2:]) // self.groups if self.groups else shape[-1]

    def absorb(self, producer: Job, job: Job, traits: Traits) -> Job | None:
        """Add up a matmul's splits while loading the rows."""
        total, shape = producer.kernel, job.inputs[0].shape
        size = self._size(shape)
        if not (isinstance(total, ReduceAxis) and total.matmul) or is_symbolic(total.size) or is_symbolic(size):
            return None
        held = self._held(size, traits)
        if size % 4 or size > 4 * self.team * held or held * total.size > MAX_PARTIALS:
            return None
        partials = View.dense(producer.inputs[0].storage, (total.size, *shape))
        kernel = replace(self, splits=total.size, matmul=total.matmul)
        return replace(job, kernel=kernel, inputs=(partials,)).after(producer)

    def launch(self, job: Job, traits: Traits) -> Launch:
        source = job.inputs[0]
        size, elements = self._size(source.shape), math.prod(source.shape[bool(self.splits) :])
        rows, team, held = elements // size, self.team, self._held(size, traits)
        params: dict[str, int | float | Shape] = {"rows": rows, "size": size, "epsilon": self.epsilon}
        threads = threads_for(traits, max(team, 128))
        shader, constants = team_variant("rows", traits)
        constants |= {"KIND": KINDS.index(self.kind), "TEAM": team, "HELD": held}
        constants["LONG"] = upper_bound(size) > 4 * team * held
        if self.groups:
            constants["GROUPED"] = True
            params |= {
                "channel_groups": divisor(self.groups),
                "group_channels": divisor(source.shape[-1] // self.groups),
            }
        if self.splits:
            constants |= {"SPLITS": self.splits, "KEEPS_INPUT": not always_equal(job.output.size, elements)}
        encoder = Encoder(job, traits, aligned=divides(4, size))
        encoder.read(source, aligned=divides(4, size))
        return encoder.launch(
            shader,
            name=self.kind,
            threads=threads,
            groups=ceil_div(rows, threads // team),
            constants=constants,
            params=params,
            flops=5 * source.size,
            program=True,
        )


def _team(size: int, rows: int, traits: Traits) -> int:
    quads, largest = ceil_div(size, 4), threads_for(traits, 1024 if hint(size) > LONG_ROW else 256)
    least = 32 if is_symbolic(size) else max(ceil_div(quads, MAX_HELD), 8)
    return team_size(quads, rows, largest, traits, least)


def _plan_rows(kind: str, epsilon: float, value: Value, builder: Builder) -> View:
    size = value.shape[-1]
    kernel = Rows(kind, _team(size, value.size // size, builder.target.traits), epsilon)
    return builder.emit(kernel, [builder.view(value.inputs[0])], builder.temporary(value.dtype, value.shape))


@planner(Softmax)
def plan_softmax(_: Softmax, value: Value, builder: Builder) -> View:
    """Compute softmax in one launch, from a source with any strides."""
    return _plan_rows("softmax", 0.0, value, builder)


@planner(Normalize)
def plan_normalize(op: Normalize, value: Value, builder: Builder) -> View:
    """Compute a layer norm or an RMS norm in one launch, from a source with any strides, unless its rows are long."""
    (x,), length = value.inputs, value.shape[-1]
    if op.center and hint(length) > LONG_ROW and x.rank == 3 and has_channels_last(builder.view(x)):
        return builder.view(normalized_by_moments(x, 1, op.epsilon))
    if op.center and not fits_workgroup(length):
        rows = reshape(x, (math.prod(x.shape[:-1]), 1, length))
        return builder.view(reshape(normalized_by_moments(rows, 1, op.epsilon), x.shape))
    return _plan_rows("layer_norm" if op.center else "rms_norm", op.epsilon, value, builder)


@planner(NormalizeGroups)
def plan_normalize_groups(op: NormalizeGroups, value: Value, builder: Builder) -> View:
    """Leave channels last if they are. Otherwise each group is a row in memory, which `Normalize` takes."""
    (x,) = value.inputs
    view, (batch, channels), pixels = builder.view(x), x.shape[:2], math.prod(x.shape[2:])
    width, order = channels // op.groups, [0, *range(2, x.rank), 1]
    interleaved = has_channels_last(view) and hint(pixels) > 1
    source = view.transposed(order).reshaped((batch, pixels, channels))
    if interleaved and source and divides(4, width) and upper_bound(pixels * width) <= SMALL_GROUP:
        team = _team(pixels * width, batch * op.groups, builder.target.traits)
        output = builder.temporary(value.dtype, value.shape, order)
        builder.emit(Rows("layer_norm", team, op.epsilon, op.groups), [source], output.transposed(order))
        return output
    if interleaved and (width > 1 or hint(x.size) > SMALL_INSTANCE_NORM):
        return builder.view(normalized_by_moments(x, width, op.epsilon))
    rows = reshape(x, (x.shape[0], op.groups, pixels * width))
    return builder.view(reshape(normalize(rows, 2, op.epsilon), x.shape))
