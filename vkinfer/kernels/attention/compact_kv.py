"""The kernel of `CompactKV`, which closes the gap between a padded KV cache's past tokens and its new ones."""

from dataclasses import dataclass
from typing import Literal

from vkinfer.core.graph import Value
from vkinfer.core.shapes import ceil_div
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.encoding import Encoder, divisor, threads_for
from vkinfer.kernels.base.storage import View
from vkinfer.kernels.base.task import Builder, Job, Kernel, Launch, planner
from vkinfer.ops.kv_cache import CompactKV

THREADS_PER_WORD = 16
"""The threads that divide the clearing of one word of every padding token, which keeps each thread's loop short."""


@dataclass(frozen=True)
class CompactKVKernel(Kernel):
    """Compacts its output in place. Its only input is each sequence's start. It skips sequences with no padding."""

    first: int

    @property
    def reads_output(self) -> bool:
        return True

    @property
    def narrow_output(self) -> Literal["never"]:
        return "never"

    def launch(self, job: Job, traits: Traits) -> Launch:
        (batches, heads, tokens, width), itemsize = job.output.shape, job.output.storage.stored_dtype.itemsize
        words, batch_pitch, head_pitch, pitch = (count * itemsize // 4 for count in (width, *job.output.strides[:3]))
        threads, total = threads_for(traits, 128), batches * heads * THREADS_PER_WORD * words
        encoder = Encoder(job, traits)
        encoder.read(job.inputs[0])
        sizes = {"total": total, "first": self.first, "end": tokens, "words": divisor(words), "heads": divisor(heads)}
        return encoder.launch(
            "compact_kv",
            threads=threads,
            groups=ceil_div(total, threads),
            constants={"THREADS_PER_WORD": THREADS_PER_WORD},
            params={**sizes, "batch_pitch": batch_pitch, "head_pitch": head_pitch, "pitch": pitch},  # type: ignore[dict-item]
        )


@planner(CompactKV)
def plan_compact_kv(op: CompactKV, value: Value, builder: Builder) -> View:
    """Compact the KV cache in place if that is allowed, and otherwise a row-major copy of it."""
    output, starts = (builder.view(source) for source in value.inputs)
    if not op.in_place:
        source, output = output, builder.temporary(value.dtype, value.shape)
        builder.copy(source, output)
    return builder.emit(CompactKVKernel(op.first), [starts], output)
