"""One kernel for a whole inverted residual block of a small image: `ExpandDepthwise`, and the projection after it."""

from dataclasses import dataclass, replace

from vkinfer.core.dtypes import FLOAT16
from vkinfer.core.shapes import Shape, ceil_div
from vkinfer.core.symbolic import always_equal, divides, is_symbolic
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.encoding import Encoder, repeats_in_rows
from vkinfer.kernels.base.storage import WIDEST_CHUNK, View, same_layout
from vkinfer.kernels.base.task import ElementwiseOp, Job, Kernel, Launch, Prologue
from vkinfer.kernels.matmul.expand_depthwise import CHANNELS, ExpandDepthwise, expansion_params
from vkinfer.ops.convolution import Window

SHADER = "inverted_residual"
SIDE = 4
"""That of a workgroup's tile."""
MAX_WIDTH, MAX_CHANNELS = 64, 256
"""The most channels around the block and inside it. With more, loading all weights takes longer than a launch."""
MAX_TILES_PER_UNIT = 2
"""With more, the work that the tiles repeat takes longer than a launch."""
MAX_SUBGROUPS = 12
"""Those for which a compute unit has registers. Two subgroups share each set of channels if that stays within it."""


@dataclass(frozen=True)
class InvertedResidual(Kernel):
    """Reads the inputs of `ExpandDepthwise`, and the projection's weights [1, channels, filters]."""

    window: Window
    image: Shape
    first_steps: int
    """The ops of the prologue that follow the expansion. The others follow the depthwise convolution."""
    narrows: bool
    """Whether a tensor between the convolutions is float32 that would have been stored as float16."""

    def launch(self, job: Job, traits: Traits) -> Launch:
        pixels, expansion, _, projection = job.own_inputs
        (size_k, columns), filters = expansion.shape[-2:], projection.shape[-1]
        height, width = self.window.output(self.image[1:])
        groups = self.image[0] * ceil_div(height, SIDE) * ceil_div(width, SIDE)
        params = expansion_params(job, self.window, self.image, SIDE)
        sets = ceil_div(columns, CHANNELS)
        has_room = 2 * sets * ceil_div(groups, traits.compute_units) <= min(MAX_SUBGROUPS, traits.max_threads // 32)
        team = 2 if has_room else 1
        encoder = Encoder(job, traits)
        for view in job.own_inputs:
            encoder.read_batches(view, 0, chunks=True)
        return encoder.launch(
            SHADER,
            name=f"{SHADER} {pixels.shape[-2]}x{filters}x{columns}x{size_k}",
            threads=32 * sets * team,
            groups=groups,
            constants={
                "STRIDE": self.window.strides[0],
                "K_STEPS": ceil_div(size_k, 32),
                "ROUNDS": ceil_div(filters, 32),
                "FIRST_STEPS": self.first_steps,
                "TEAM": team,
                "RESIDUAL": job.right_result is not None,
            },
            params={**params, "groups": groups, "filters": filters, "filter_pitch": projection.strides[-1]},
            flops=2 * columns * (pixels.size + self.image[0] * height * width * (9 + filters)),
            narrows=self.narrows,
        )


def _suits(kernel: ExpandDepthwise, size_k: int, columns: int, filters: int, traits: Traits) -> bool:
    if any(map(is_symbolic, (*kernel.image, filters))) or kernel.window.size != (3, 3) or not divides(4, filters):
        return False
    height, width = kernel.window.output(kernel.image[1:])
    sets, patch = ceil_div(columns, CHANNELS), (SIDE - 1) * kernel.window.strides[0] + 3
    return (
        kernel.image[0] * ceil_div(height, SIDE) * ceil_div(width, SIDE) <= MAX_TILES_PER_UNIT * traits.compute_units
        and max(size_k, filters) <= MAX_WIDTH
        and 2 * CHANNELS < columns <= min(MAX_CHANNELS, traits.max_threads // 32 * CHANNELS)
        and 64 * patch**2 * (sets + ceil_div(size_k, 32)) <= traits.max_shared_bytes
    )


def fused(depthwise: Job, matmul: Job, traits: Traits) -> Job | None:
    """Merge the two jobs, if the shader can run them in less time. The second must be a plain product."""
    kernel, first, (between, projection) = depthwise.kernel, depthwise.prologue, matmul.inputs
    if not isinstance(kernel, ExpandDepthwise) or kernel.stem_window or first is None or depthwise.result is None:
        return None
    pixels, expansion, taps = depthwise.own_inputs
    (size_k, columns), filters = expansion.shape[-2:], projection.shape[-1]
    if not (always_equal(projection.shape[-2], columns) and projection.has_chunks(-2, WIDEST_CHUNK)):
        return None
    if any(view.storage.stored_dtype != FLOAT16 for view in (between, taps, projection)):
        return None
    if not (_suits(kernel, size_k, columns, filters, traits) and taps.has_chunks(-1, WIDEST_CHUNK)):
        return None
    if not all(repeats_in_rows(view, columns) for view in depthwise.operands):
        return None
    if any(isinstance(task.work, ElementwiseOp) and task.work.function == "copy" for task in first.steps):
        return None  # A copy takes no step, so the first activation would end at another than its last.

    # Both activations start from the prologue's source.
    own = {view for task in depthwise.steps for view in task.views if view.storage is depthwise.result}
    second = depthwise.with_views({view: view._replace(storage=first.source) for view in own}).steps
    operands = (*depthwise.prologue_inputs, *depthwise.operands)
    result = second[-1].output.storage if second else first.source
    narrows = first.result.narrowed or between.storage.narrowed
    merged = replace(
        _with_residual(matmul, pixels),
        kernel=InvertedResidual(kernel.window, kernel.image, len(first.steps), narrows),
        inputs=(pixels, expansion, taps, projection, *operands),
        origins=tuple(dict.fromkeys([*depthwise.origins, *matmul.origins])),
    )
    return replace(merged, prologue=Prologue(first.source, (*first.steps, *second), len(operands), result))


def _with_residual(matmul: Job, pixels: View) -> Job:
    """Let the epilogue read the block's input from the kernel's own binding, since there are few to spare."""
    same = [x for x in matmul.operands if x.storage is pixels.storage and same_layout(x.merged(), pixels.merged())]
    if len(same) != 1 or not same_layout(pixels.merged(), pixels._replace(shape=(pixels.size,), strides=(1,))):
        return matmul
    job, (residual,) = matmul.from_registers(same)
    return replace(job, right_result=residual)
