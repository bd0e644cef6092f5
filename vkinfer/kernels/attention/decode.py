"""The kernel of `DecodeAttention`."""

import math
from dataclasses import dataclass
from typing import Literal

from vkinfer.core.dtypes import FLOAT32
from vkinfer.core.graph import Value
from vkinfer.core.shapes import ceil_div, next_power_of_two
from vkinfer.core.symbolic import hint
from vkinfer.core.traits import Traits
from vkinfer.kernels.attention.flash import CombineSplits, can_read, mask_names
from vkinfer.kernels.base.encoding import LARGE_INPUTS, Encoder, divisor, threads_for
from vkinfer.kernels.base.storage import View
from vkinfer.kernels.base.task import Builder, Job, Kernel, Launch, Target, planner
from vkinfer.kernels.reduce.axis import team_variant
from vkinfer.ops.linalg import DecodeAttention

LONGEST_UNSPLIT = 1024
"""Keys. Up to here, one workgroup reads them in less time than joining parts would take."""
MAX_SPLITS = 16
WIDEST_HEAD = 512


def can_decode(k: Value, v: Value, target: Target) -> bool:
    """Tell whether the kernel takes these keys and values. It holds no tiles, so its heads can be wide."""
    widths = all(width % 4 == 0 and width <= WIDEST_HEAD for width in (k.shape[-1], v.shape[-1]))
    return widths and can_read(k) and target.traits.max_storage_buffers > LARGE_INPUTS


@dataclass(frozen=True)
class DecodeAttentionKernel(Kernel):
    """Q [*rows, head], K [*rows, keys, head], V [*rows, keys, values] and any masks [*rows, keys]."""

    op: DecodeAttention
    threads: int
    splits: int

    @property
    def has_epilogue(self) -> bool:
        return self.splits == 1

    @property
    def narrow_inputs(self) -> bool:
        return True

    @property
    def narrow_output(self) -> Literal["always", "never"]:
        return "always" if self.splits == 1 else "never"

    def launch(self, job: Job, traits: Traits) -> Launch:
        q, k, v, *masks = job.inputs
        (keys, head), values, rows = k.shape[-2:], v.shape[-1], math.prod(q.shape[:-1])
        encoder = Encoder(job, traits)
        for view in job.inputs:
            encoder.read_batches(view, len(q.shape) - 1, chunks=True)
        shader, constants = team_variant("attention_decode", traits)
        quads = next_power_of_two(max(head, values) // 4)
        # Within a subgroup a team needs no barriers, which is worth a few quads for each member.
        across = min(quads, max(traits.subgroup_size or quads, quads // 4), self.threads)
        constants |= {"ACROSS": across, "BLOCKS": 1 if traits.software or quads > across else 2}
        named = mask_names(masks)
        constants |= {"HEAD": head, "VALUES": values, "MASKED": "mask" in named, "SELECTS": "visible" in named}
        sizes = {"groups": rows * self.splits, "rows": rows, "keys": keys, "split_keys": ceil_div(keys, self.splits)}
        sizes |= {"k_pitch": k.strides[-2], "v_pitch": v.strides[-2]}
        sizes |= {f"{name}_pitch": mask.strides[-1] for name, mask in named.items()}
        return encoder.launch(
            shader,
            name=f"attention {rows}x1x{keys}x{head}",
            threads=self.threads,
            groups=rows * self.splits,
            constants={**constants, "GUARDED": self.op.guarded, "SKIPS": self.op.skips, "SPLIT": self.splits > 1},
            params={**sizes, "splits": divisor(self.splits), "scale": self.op.scale, "fill": self.op.fill},
            flops=2 * rows * keys * (head + values),
            program=True,
        )


def _for_each_query(view: View, rows: tuple[int, ...]) -> View:
    spread = view._replace(
        shape=(*view.shape[:-2], 1, *view.shape[-2:]), strides=(*view.strides[:-2], 0, *view.strides[-2:])
    )
    return spread.broadcast(rows + view.shape[-2:])


@planner(DecodeAttention)
def plan_decode_attention(op: DecodeAttention, value: Value, builder: Builder) -> View:
    """Give each query a workgroup, and several if the keys are many and the device would be idle."""
    traits, rows = builder.target.traits, value.shape[:-1]
    q, k, v = (builder.aligned(builder.view(source), 4) for source in value.inputs[:3])
    keys, values, count = k.shape[-2], v.shape[-1], math.prod(rows)
    views = [q.broadcast(rows + q.shape[-1:]), _for_each_query(k, rows), _for_each_query(v, rows)]
    views += [builder.view(mask).broadcast((*rows, keys)) for mask in value.inputs[3:]]

    idle = min(2 * traits.compute_units // hint(count), MAX_SPLITS)
    splits = idle if idle > 1 and keys > LONGEST_UNSPLIT else 1
    wanted = 32 if traits.software else 512 if idle else 128
    threads = threads_for(traits, builder.choose("decode", lambda: wanted, lambda _: True))
    kernel, output = DecodeAttentionKernel(op, threads, splits), builder.temporary(value.dtype, value.shape)
    if splits == 1:
        return builder.emit(kernel, views, output)
    parts = builder.emit(kernel, views, builder.temporary(FLOAT32, (splits, count, values + 4)))
    return builder.emit(CombineSplits(op.guarded), [parts], output)
