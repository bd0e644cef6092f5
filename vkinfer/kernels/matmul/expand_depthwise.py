"""One kernel for a 1 x 1 convolution, its activation and the depthwise convolution after it, as in MobileNet."""

import math
from dataclasses import dataclass, replace

from vkinfer.core.dtypes import FLOAT16, FLOAT32
from vkinfer.core.shapes import Shape, ceil_div, same_shape
from vkinfer.core.symbolic import always_equal, hint, is_symbolic, upper_bound
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.encoding import Encoder, column_operands, divisor, repeats_in_rows
from vkinfer.kernels.base.storage import WIDEST_CHUNK, View
from vkinfer.kernels.base.task import Job, Kernel, Launch
from vkinfer.kernels.matmul.geometry import window_params
from vkinfer.kernels.matmul.problem import MatMulProblem
from vkinfer.ops.convolution import Window

SHADER = "expand_depthwise"
MAX_K = 192
"""The most channels before the expansion. A subgroup holds the weights for all of them in registers."""
CHANNELS = 32
"""Those of one workgroup."""


@dataclass(frozen=True)
class ExpandDepthwise(Kernel):
    """Reads pixels [1, rows, K], weights [1, K, channels] and taps. The rows are those of `image`, [batch, h, w]."""

    window: Window
    image: Shape
    sums_tiles: bool = False
    """Whether the output has, after the results, the float32 sums of each tile [batch, tiles, channels]."""
    stem_window: Window | None = None
    """If the first convolution has a window, its input is [1, batch, height, width, channels]."""

    def tiling(self, columns: int, traits: Traits) -> tuple[int, int, int, int]:
        """Return the side of a tile, the outputs of one thread, and the tiles down and across an image."""
        height, width = self.window.output(self.image[1:])
        planes = hint(self.image[0]) * ceil_div(columns, CHANNELS)
        side, strip = _tile(hint(height), hint(width), planes, self.window.strides[0], traits)
        return side, strip, ceil_div(height, side), ceil_div(width, side)

    def launch(self, job: Job, traits: Traits) -> Launch:
        pixels, weights, taps = job.inputs[:3]
        (size_k, columns), (height, width) = weights.shape[-2:], self.window.output(self.image[1:])
        size, stride, sets = self.window.size[0], self.window.strides[0], ceil_div(columns, CHANNELS)
        side, strip, tiles_y, tiles_x = self.tiling(columns, traits)
        groups, results = self.image[0] * tiles_y * tiles_x * sets, self.image[0] * height * width * columns
        params = expansion_params(job, self.window, self.image, side)
        encoder = Encoder(job, traits)
        for view in (pixels, weights, taps):
            encoder.read_batches(view, 0, chunks=view is not pixels or not self.stem_window)
        constants = {"SIDE": side, "STRIP": strip, "WINDOW": size, "STRIDE": stride, "K_STEPS": ceil_div(size_k, 32)}
        if self.stem_window:
            constants["SPATIAL"] = 2
            params |= {**window_params(pixels, self.stem_window, pixels.shape[-1]), "a_k_pitch": pixels.strides[-1]}
        rows = math.prod(self.image)
        return encoder.launch(
            SHADER,
            name=f"expand_depthwise {rows}x{columns}x{size_k}",
            threads=CHANNELS // 4 * side * ceil_div(side, strip),
            groups=groups,
            constants={**constants, "SUMS_TILES": self.sums_tiles, "COLUMN_OPERANDS": column_operands(job, columns)},
            params={**params, "sets": divisor(sets), "groups": groups, "results": results},
            flops=2 * (rows * size_k * columns + results * size * size),
            narrows=job.prologue is not None and job.prologue.result.narrowed,
        )


def expansion_params(job: Job, window: Window, image: Shape, side: int) -> dict[str, int | Shape]:
    """Return the parameters by which a shader expands the pixels under a tile of `side` x `side` outputs."""
    (pixels, weights), (height, width) = job.inputs[:2], window.output(image[1:])
    return {
        "tiles_x": divisor(ceil_div(width, side)),
        "tiles_y": divisor(ceil_div(height, side)),
        "image": image[:0:-1],
        "margins": window.before[::-1],
        "output_width": width,
        "output_height": height,
        "columns": weights.shape[-1],
        "size_k": weights.shape[-2],
        "a_row_pitch": pixels.strides[-2],
        "b_column_pitch": weights.strides[-1],
    }


def _tile(height: int, width: int, planes: int, stride: int, traits: Traits) -> tuple[int, int]:
    """Return the side of a tile, and the outputs of one thread. Large tiles expand fewer pixels twice."""

    def tiles(side: int) -> int:
        return ceil_div(height, side) * ceil_div(width, side)

    large, small = (min(sides, key=lambda side: tiles(side) * side**2) for sides in ((16, 14), (8, 7)))
    if stride == 1 and min(height, width) > 8 and planes * tiles(large) >= 2 * traits.compute_units:
        return large, large // 2
    return small, 2


def fused(matmul: Job, depthwise: Job, window: Window, traits: Traits) -> Job | None:
    """Merge the two jobs, if the shader can run them. The first must be a plain product, or a stem."""
    choice, stem = matmul.kernel.choice, matmul.kernel.stem
    if not (choice and isinstance(choice.problem, MatMulProblem) and (choice.problem.allows_coopmat_regs or stem)):
        return None
    if stem and not same_shape(stem.output(matmul.inputs[0].shape[2:-1]), depthwise.inputs[0].shape[1:-1]):
        return None
    image, (pixels, weights), taps = depthwise.inputs[0], matmul.inputs, depthwise.inputs[1]
    (size_k, columns), size, stride = weights.shape[-2:], window.size[0], window.strides[0]
    is_square = (window.size, window.strides, window.dilations) == ((size, size), (stride, stride), (1, 1))
    if not (is_square and size in (3, 5) and stride <= 2 and size_k <= MAX_K and choice.problem.coopmat):
        return None
    if is_symbolic(columns) or columns != image.shape[-1] or columns % WIDEST_CHUNK:
        return None
    if image.storage.stored_dtype != FLOAT16 or not all(repeats_in_rows(view, columns) for view in matmul.operands):
        return None
    groups = hint(image.shape[0]) * ceil_div(columns, CHANNELS)
    if size_k > MAX_K // 2 and hint(image.shape[1]) <= 8 and groups > 2 * traits.compute_units:
        return None  # Each subgroup would load many weights for few pixels.
    kernel = ExpandDepthwise(window, image.shape[:-1], stem_window=stem)
    return replace(depthwise, kernel=kernel, inputs=(pixels, weights, taps)).after(matmul)


def summed_tiles(job: Job, images: int, channels: int, traits: Traits) -> int:
    """Return for how many tiles of each image a job could store sums, or 0. It must write the whole of its storage."""
    kernel, storage = job.kernel, job.output.storage
    if not isinstance(kernel, ExpandDepthwise) or kernel.sums_tiles or storage.dtype not in (FLOAT16, FLOAT32):
        return 0
    if not (always_equal(kernel.image[0], images) and always_equal(job.inputs[1].shape[-1], channels)):
        return 0
    tiles = math.prod(kernel.tiling(channels, traits)[2:])
    fits = 4 * upper_bound(storage.size + images * tiles * channels) <= min(traits.max_binding_bytes, 1 << 31)
    return tiles if fits and not is_symbolic(tiles) else 0


def with_tile_sums(job: Job, traits: Traits) -> tuple[Job, View]:
    """Let a job store those sums at the end of its output's storage, which grows. Return the job and that end."""
    assert isinstance(job.kernel, ExpandDepthwise)
    storage, channels = job.output.storage, job.inputs[1].shape[-1]
    floats = job.kernel.image[0] * math.prod(job.kernel.tiling(channels, traits)[2:]) * channels
    sums = View(storage, (floats * (4 // storage.stored_dtype.itemsize),), (1,), storage.size)
    storage.size += sums.size
    return replace(job, kernel=replace(job.kernel, sums_tiles=True), output=View.dense(storage, (storage.size,))), sums
