"""The kernel of pooling and depthwise convolution."""

import math
from dataclasses import dataclass

from vkinfer.core.graph import Value
from vkinfer.core.shapes import ceil_div
from vkinfer.core.symbolic import always_equal, divides, hint
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.encoding import OPCODES, Encoder, divisor, threads_for
from vkinfer.kernels.base.storage import View
from vkinfer.kernels.base.task import Builder, Job, Kernel, Launch, planner
from vkinfer.kernels.matmul import expand_depthwise
from vkinfer.kernels.matmul.geometry import geometry, innermost_first
from vkinfer.ops.convolution import Pool, Window

LINE_TEAM = 8
"""The threads that share the lines of a tall window, if there are few outputs."""


def is_pointwise(window: Window) -> bool:
    """Tell whether each output pixel is computed from the input pixel at the same position, in every call."""
    unpadded = all(always_equal(pad, 0) for pad in window.before + window.after)
    return unpadded and all(always_equal(number, 1) for number in window.size + window.strides)


def channels_last(value: Value, builder: Builder) -> View:
    """Return a view of [batch, *space, channels], reordered in memory if that allows vector loads."""
    view = builder.view(value)
    return builder.dense(view) if divides(4, value.shape[-1]) and not always_equal(view.strides[-1], 1) else view


@dataclass(frozen=True)
class SlidingWindow(Kernel):
    """Reduces each window of each channel by `function`.

    If `weighted`, it is a depthwise convolution, and a second input holds [taps, channels rounded up to four] weights.
    """

    window: Window
    function: str
    weighted: bool
    skips_padding: bool = False

    @property
    def has_epilogue(self) -> bool:
        return True

    @property
    def narrow_inputs(self) -> bool:
        return self.weighted

    def absorb(self, producer: Job, job: Job, traits: Traits) -> Job | None:
        """Compute the 1 x 1 convolution or the stem before a depthwise convolution, a patch of pixels at a time."""
        if not self.weighted or self.skips_padding or not (producer.kernel.is_plain_product or producer.kernel.stem):
            return None
        return expand_depthwise.fused(producer, job, self.window, traits)

    def launch(self, job: Job, traits: Traits) -> Launch:
        source, window = job.inputs[0], self.window
        channels, threads = source.shape[-1], threads_for(traits, 128)
        width, height, depth = innermost_first(window.output(source.shape[1:-1]), 1)
        window_width, window_height, window_depth = innermost_first(window.size, 1)
        lines = source.shape[0] * depth * height * ceil_div(channels, 4)
        # A thread can compute a strip of neighbouring outputs, and load the pixels that their windows share only once.
        # That helps if the windows overlap and enough threads remain to fill the device.
        overlaps = window.dilations[-1] == 1 and window.strides[-1] < window_width
        longest = [min((8, 7), key=lambda n: -hint(width) % n)] * (window.strides[-1] == 1)
        strips = [n for n in (*longest, 4, 2) if overlaps and n <= traits.family.small_kernels.max_strip]
        strip = next((n for n in strips if hint(lines * (width // n)) >= traits.compute_units * 256), 1)
        total = lines * ceil_div(width, strip)
        is_small = strip == 1 and hint(total) <= traits.compute_units * 320 and not traits.family.cpu_code
        team = LINE_TEAM if is_small and window_height * window_depth > 3 else 1

        aligned, window_params = divides(4, channels), geometry(source, window, 1)
        encoder = Encoder(job, traits, aligned=aligned)
        vectorized = aligned and source.has_chunks(-1, 4)
        encoder.read_batches(source, 0, chunks=vectorized)
        if self.weighted:
            encoder.read(job.inputs[1])
        return encoder.launch(
            "window",
            name="depthwise" if self.weighted else "pool",
            threads=threads,
            groups=ceil_div(total, threads // team),
            constants={
                "OP": OPCODES[self.function],
                "WEIGHTED": self.weighted,
                "SKIPS_PADDING": self.skips_padding,
                "STRIP": strip,
                "TEAM": team,
                "WIDTH": window_width,
                "HEIGHT": window_height,
                "DEPTH": window_depth,
                "THREE_D": len(window.size) == 3,
                "STRIDE": window.strides[-1] if strip > 1 else 1,
            },
            params={
                **window_params,
                "quads": divisor(ceil_div(channels, 4)),
                "strips": divisor(ceil_div(width, strip)),
                "heights": divisor(height),
                "depths": divisor(depth),
                "total": total,
                "channels": channels,
                "channel_pitch": source.strides[-1],
                "column_step": window_params["pitches"][0] * window.dilations[-1] // (4 if vectorized else 1),
                "output_width": width,
            },
            flops=job.output.size * math.prod(window.size) * (1 + self.weighted),
            program=True,
        )


@planner(Pool)
def plan_pool(op: Pool, value: Value, builder: Builder) -> View:
    """Pool with channels last."""
    kernel = SlidingWindow(op.window, op.function, weighted=False)
    return builder.emit(kernel, [channels_last(value.inputs[0], builder)], builder.temporary(value.dtype, value.shape))
