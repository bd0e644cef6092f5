"""The kernel of `DecodeAttention`: attention for a few queries over a KV cache, as in flash decoding."""

import math
from dataclasses import dataclass
from typing import Literal

from vkinfer.core.dtypes import FLOAT32
from vkinfer.core.graph import Value
from vkinfer.core.shapes import ceil_div, next_power_of_two
from vkinfer.core.symbolic import hint
from vkinfer.core.traits import Traits
from vkinfer.kernels.attention.flash import CombineSplits, masks_by_name, supports_keys
from vkinfer.kernels.base.encoding import LARGE_INPUTS, Encoder, divisor, threads_for
from vkinfer.kernels.base.storage import View
from vkinfer.kernels.base.task import Builder, Job, Kernel, Launch, Target, planner
from vkinfer.kernels.base.teams import team_variant
from vkinfer.ops.linalg import DecodeAttention

MAX_UNSPLIT_KEYS = 1024
"""Up to this many keys, one workgroup for each query is faster than splitting the keys and combining the splits."""
MAX_SPLITS = 16
MAX_HEAD_DIM = 512


def can_decode(k: Value, v: Value, target: Target) -> bool:
    """Tell whether the kernel supports these keys and values. It keeps no tiles, so it allows wider heads."""
    widths = all(width % 4 == 0 and width <= MAX_HEAD_DIM for width in (k.shape[-1], v.shape[-1]))
    return widths and supports_keys(k) and target.traits.max_storage_buffers > LARGE_INPUTS


@dataclass(frozen=True)
class DecodeAttentionKernel(Kernel):
    """Reads Q [*rows, head_dim], K [*rows, keys, head_dim], V [*rows, keys, value_dim] and any masks [*rows, keys]."""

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
        (keys, head_dim), value_dim, rows = k.shape[-2:], v.shape[-1], math.prod(q.shape[:-1])
        encoder = Encoder(job, traits)
        for view in job.inputs:
            encoder.read_batches(view, len(q.shape) - 1, chunks=True)
        shader, constants = team_variant("attention_decode", traits)
        quads = next_power_of_two(max(head_dim, value_dim) // 4)
        # Threads that share a key need no barrier if they are in one subgroup. That is worth giving each up to four
        # quads of the head.
        threads_d = min(quads, max(traits.subgroup_size or quads, quads // 4), self.threads)
        constants |= {"THREADS_D": threads_d, "KEY_QUADS": 1 if traits.software or quads > threads_d else 2}
        named = masks_by_name(masks)
        constants |= {
            "HEAD_DIM": head_dim,
            "VALUE_DIM": value_dim,
            "MASKED": "mask" in named,
            "SELECTS": "visible" in named,
        }
        sizes = {
            "groups": rows * self.splits,
            "rows": rows,
            "keys": keys,
            "keys_per_split": ceil_div(keys, self.splits),
        }
        sizes |= {"k_pitch": k.strides[-2], "v_pitch": v.strides[-2]}
        sizes |= {f"{name}_pitch": mask.strides[-1] for name, mask in named.items()}
        return encoder.launch(
            shader,
            name=f"attention {rows}x1x{keys}x{head_dim}",
            threads=self.threads,
            groups=rows * self.splits,
            constants={
                **constants,
                "GUARDED": self.op.guarded,
                "SKIPS_HIDDEN": self.op.skips,
                "SPLIT": self.splits > 1,
            },
            params={**sizes, "splits": divisor(self.splits), "scale": self.op.scale, "fill": self.op.fill},
            flops=2 * rows * keys * (head_dim + value_dim),
            program=True,
        )


def _for_each_query(view: View, rows: tuple[int, ...]) -> View:
    """Broadcast K or V, [..., keys, width], to [*rows, keys, width] without a copy."""
    spread = view._replace(
        shape=(*view.shape[:-2], 1, *view.shape[-2:]), strides=(*view.strides[:-2], 0, *view.strides[-2:])
    )
    return spread.broadcast(rows + view.shape[-2:])


@planner(DecodeAttention)
def plan_decode_attention(op: DecodeAttention, value: Value, builder: Builder) -> View:
    """Give each query one workgroup, or split its keys among several if they are many and the device would be idle."""
    traits, rows = builder.target.traits, value.shape[:-1]
    q, k, v = (builder.aligned(builder.view(source), 4) for source in value.inputs[:3])
    keys, value_dim, queries = k.shape[-2], v.shape[-1], math.prod(rows)
    views = [q.broadcast(rows + q.shape[-1:]), _for_each_query(k, rows), _for_each_query(v, rows)]
    views += [builder.view(mask).broadcast((*rows, keys)) for mask in value.inputs[3:]]

    groups_per_query = min(2 * traits.compute_units // hint(queries), MAX_SPLITS)
    splits = groups_per_query if groups_per_query > 1 and keys > MAX_UNSPLIT_KEYS else 1
    wanted = 32 if traits.software else 512 if groups_per_query else 128
    threads = threads_for(traits, builder.choose("decode", lambda: wanted, lambda _: True))
    kernel, output = DecodeAttentionKernel(op, threads, splits), builder.temporary(value.dtype, value.shape)
    if splits == 1:
        return builder.emit(kernel, views, output)
    partials = builder.emit(kernel, views, builder.temporary(FLOAT32, (splits, queries, value_dim + 4)))
    return builder.emit(CombineSplits(op.guarded), [partials], output)
