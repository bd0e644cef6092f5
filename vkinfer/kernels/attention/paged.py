"""The kernels of a paged KV cache: writing tokens to their slots, and attention for a batch of decoding sequences."""

from dataclasses import dataclass
from typing import Literal

from vkinfer.core.dtypes import FLOAT16, FLOAT32
from vkinfer.core.graph import Value
from vkinfer.core.shapes import ceil_div, next_power_of_two
from vkinfer.core.traits import Traits
from vkinfer.kernels.attention.decode import MAX_HEAD_DIM, MAX_SPLITS, MAX_UNSPLIT_KEYS
from vkinfer.kernels.attention.flash import CombineSplits
from vkinfer.kernels.attention.options import least_splits
from vkinfer.kernels.base.encoding import LARGE_INPUTS, Encoder, divisor, threads_for
from vkinfer.kernels.base.storage import View, chunk_width
from vkinfer.kernels.base.task import Builder, Job, Kernel, Launch, Target, planner
from vkinfer.kernels.base.teams import team_variant
from vkinfer.kernels.matmul.coopmat import uses_coopmat
from vkinfer.ops.attention.paged import PAGE, PagedAttention, WriteSlots

MAX_GROUP = 4
"""The most query heads that share the loads of one workgroup. Their statistics fit one vector."""
MAX_LEAN_GROUP = 2
"""The same for GPUs with few registers, whose threads also hold only two quads of a row, for four keys."""
MAX_COOPMAT_GROUP = 8
"""The same on cooperative matrices, where they are the upper lines of a fragment."""
MAX_GROUPED_SPLITS = 32
MAX_UNGROUPED_KEYS = 4096
"""Up to this many keys, query heads share a workgroup only if there are enough of them to fill the device anyway."""
_ROTATIONS = {None: 0, True: 1, False: 2}
"""The shader's constant for each value of `PagedAttention.interleaved`."""


def suits_paged_attention(width: int, traits: Traits) -> bool:
    """Tell whether `PagedAttention` has a kernel for heads of this width."""
    return width % 4 == 0 and width <= MAX_HEAD_DIM and traits.max_storage_buffers > LARGE_INPUTS


@dataclass(frozen=True)
class WriteSlotsKernel(Kernel):
    """Reads keys and values [tokens, heads, width] and slots [tokens]. Its output is the whole cache."""

    @property
    def reads_output(self) -> bool:
        return True

    @property
    def narrow_inputs(self) -> bool:
        return True

    @property
    def narrow_output(self) -> Literal["never"]:
        return "never"

    def launch(self, job: Job, traits: Traits) -> Launch:
        key, value, slots = job.inputs
        (tokens, heads, width), threads = key.shape, threads_for(traits, 128)
        quads, aligned = ceil_div(width, 4), width % 4 == 0
        encoder = Encoder(job, traits, aligned=aligned)
        encoder.read(key, aligned=aligned)
        encoder.read(value, aligned=aligned)
        encoder.read(slots)
        total = tokens * heads * quads
        sizes = {"total": total, "width": width, "slots": job.output.shape[2]}
        return encoder.launch(
            "write_slots",
            threads=threads,
            groups=ceil_div(total, threads),
            params={**sizes, "quads": divisor(quads), "heads": divisor(heads)},
        )


@planner(WriteSlots)
def plan_write_slots(_: WriteSlots, value: Value, builder: Builder) -> View:
    cache, *sources = map(builder.view, value.inputs)
    return builder.emit(WriteSlotsKernel(), sources, cache)


@dataclass(frozen=True)
class PagedAttentionKernel(Kernel):
    """Reads the operands of `PagedAttention` but the slots. A workgroup takes `group` query heads and one split."""

    op: PagedAttention
    threads: int
    threads_d: int
    """The threads that share a key, or 0 for `attention_paged_coopmat`, where a subgroup takes a page."""
    group: int
    splits: int

    @property
    def narrow_inputs(self) -> bool:
        return True

    @property
    def narrow_output(self) -> Literal["always", "never"]:
        return "always" if self.splits == 1 else "never"

    def launch(self, job: Job, traits: Traits) -> Launch:
        q, k, v, cache, tables, *extras = job.inputs
        rotates = self.op.interleaved is not None
        (sequences, heads, width), key_heads, keys = q.shape, k.shape[1], (tables.shape[1] - 2) * PAGE
        rows = sequences * heads
        encoder = Encoder(job, traits)
        for view in (q, k, v):
            encoder.read_batches(view, 2, chunks=True)
        encoder.read_batches(cache, 2, chunks=True)
        encoder.read_batches(tables, 1, chunks=False)
        for view in extras:
            encoder.read_batches(view, 1, chunks=rotates)
        if self.threads_d:
            shader, constants = team_variant("attention_paged", traits)
            few = width > 4 * self.threads_d or traits.family.lean_code
            key_quads = 1 if few else traits.family.attention.decode_key_quads
            constants |= {"THREADS_D": self.threads_d, "KEY_QUADS": key_quads}
        else:
            shader, constants = "attention_paged_coopmat", {"ROTATION": _ROTATIONS[self.op.interleaved]}
        constants |= {"HEAD_DIM": width, "GROUP": self.group, "PAGE": PAGE, "SPLIT": self.splits > 1}
        constants |= {"SINKS": len(extras) == 1, "CAPPED": self.op.softcap > 0}
        groups = rows // self.group * self.splits
        divisors = {"splits": divisor(self.splits), "heads": divisor(heads), "sharers": divisor(heads // key_heads)}
        sizes = {"groups": groups, "rows": rows, "key_heads": key_heads}
        return encoder.launch(
            shader,
            name=f"attention {rows}x1x{keys}x{width}",
            threads=self.threads,
            groups=groups,
            constants=constants,
            params={**sizes, **divisors, "scale": self.op.scale, "softcap": self.op.softcap},
            flops=4 * rows * keys * width,
            narrows=rotates,
        )


def _group(sharers: int, most: int) -> int:
    """Return the largest group of up to `most` into which the query heads of a KV head divide."""
    return max(size for size in range(1, most + 1) if sharers % size == 0)


def choose(op: PagedAttention, query: Value, key: Value, keys: int, traits: Traits) -> PagedAttentionKernel:
    """Share the loads of a KV head among its query heads, and split the keys if the device would then be idle."""
    (sequences, heads, width), sharers = query.shape, query.shape[1] // key.shape[1]
    lean = traits.family.lean_code
    group = _group(sharers, MAX_LEAN_GROUP if lean else MAX_GROUP)
    if keys <= MAX_UNGROUPED_KEYS and sequences * heads // group < traits.compute_units:
        group = 1
    spare = min(
        2 * traits.compute_units // (sequences * heads // group), MAX_SPLITS if group == 1 else MAX_GROUPED_SPLITS
    )
    splits = max(spare if keys > MAX_UNSPLIT_KEYS else 1, least_splits(keys, width, traits))
    wanted = traits.family.attention.decode_threads if spare else traits.family.attention.busy_decode_threads
    threads = threads_for(traits, wanted if group == 1 else min(wanted, 256))
    # Threads that share a key need no barrier if they are in one subgroup. Each query of a group has its own sum
    # across them, so it gains from half as many.
    quads = next_power_of_two(width // 4)
    least = quads // (2 if lean else 4)
    threads_d = min(ceil_div(quads, min(group, 2)), max(traits.subgroup_size or quads, least), threads)
    return PagedAttentionKernel(op, threads, threads_d, group, splits)


def choose_coopmat(op: PagedAttention, query: Value, key: Value, keys: int, traits: Traits) -> PagedAttentionKernel:
    """Give each KV head a workgroup, or several if they would leave compute units idle."""
    (sequences, heads, width), sharers = query.shape, query.shape[1] // key.shape[1]
    group = _group(sharers, MAX_COOPMAT_GROUP)
    spare = min(traits.compute_units // (sequences * heads // group), MAX_GROUPED_SPLITS)
    # Shared memory holds each subgroup's results. A thread finishes one quad of them.
    most = traits.max_shared_bytes // (group * (4 * width + 8))
    subgroups = max(min(12 if spare else 4, most), ceil_div(group * width, 128))
    return PagedAttentionKernel(op, 32 * subgroups, 0, group, max(spare, 1) if keys > MAX_UNSPLIT_KEYS else 1)


def _suits_coopmat(cache: Value, target: Target) -> bool:
    traits = target.traits
    roomy = traits.max_threads >= 384 and traits.max_shared_bytes >= 36 << 10
    known = traits.known_fragments and roomy and uses_coopmat(FLOAT32, target)
    return known and cache.dtype == FLOAT16 and cache.shape[-1] in (64, 128)


@planner(PagedAttention)
def plan_paged_attention(op: PagedAttention, value: Value, builder: Builder) -> View:
    """Attend first, and store the new tokens afterwards. The write then shares a barrier group with what follows.

    A kernel that rotates whole heads itself saves the barrier group before it.
    """
    coopmat, (rotated_op, rotated) = _suits_coopmat(value.inputs[3], builder.target), op.without_rotation(value.inputs)
    has_sinks, operands = len(rotated) > 6, value.inputs
    if op.interleaved is None or not coopmat or has_sinks or 2 * operands[-1].shape[-1] != value.shape[-1]:
        op, operands = rotated_op, tuple(rotated)
    q, k, v, cache, tables, slots, *extras = map(builder.view, operands)
    q, k, v = (builder.aligned(view, chunk_width(coopmat)) for view in (q, k, v))
    extras = extras if has_sinks else [builder.aligned(view, 4) for view in extras]
    keys = (tables.shape[1] - 2) * PAGE
    kernel = (choose_coopmat if coopmat else choose)(op, value.inputs[0], value.inputs[1], keys, builder.target.traits)
    views, output = [q, k, v, cache, builder.dense(tables), *extras], builder.temporary(value.dtype, value.shape)
    if kernel.splits == 1:
        builder.emit(kernel, views, output)
    else:
        sequences, heads, width = value.shape
        partials = builder.temporary(FLOAT32, (kernel.splits, sequences * heads, width + 4))
        builder.emit(
            CombineSplits(guarded=False, zero_empty_rows=False), [builder.emit(kernel, views, partials)], output
        )
    builder.emit(WriteSlotsKernel(), [builder.view(rotated[1]), v, slots], cache)
    return output
