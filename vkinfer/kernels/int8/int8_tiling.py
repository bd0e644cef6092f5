"""Chooses the kernel and the tile sizes for a matmul or convolution of 8-bit quantised values."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from vkinfer.core.shapes import ceil_div, next_power_of_two
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.encoding import threads_for
from vkinfer.kernels.matmul.geometry import innermost_first
from vkinfer.ops.convolution import Window

CHUNK = 16
"""The quantised values in one 16-byte load."""
MAX_GEMV_ROWS = 4
"""A matmul of up to this many rows uses the GEMV kernel."""
_SUBGROUPS = 8
"""The subgroups in a workgroup that uses cooperative matrices."""
_RESULTS_PER_COMPUTE_UNIT = 8192
"""The results that keep one compute unit busy in a depthwise convolution."""


class Int8Costs(NamedTuple):
    """The coefficients of `_estimated_time`, in microseconds."""

    start: float
    step: float
    """The two above are the fixed times of a workgroup, and of one step along K."""
    load_a: float
    slow_load_a: float
    load_b: float
    multiply: float
    """The four above are for each chunk of K: of a row of A, of a column of B, and of a result without matrix units."""
    result: float


class Int8Problem(NamedTuple):
    """The sizes of one matmul. Symbolic sizes are given by their hints, but a packed B's K by its upper bound."""

    batches: int
    rows: int
    columns: int
    chunks: int
    """K, in chunks."""
    slow_loads: bool
    """Whether A holds floats, or must be loaded in pieces smaller than a chunk."""


def arithmetic_variant(traits: Traits) -> str:
    """Return the shader variant to use without cooperative matrices: integer dot products if the device has them."""
    return "dot" if traits.integer_dot and traits.subgroup_size else "plain"


@dataclass(frozen=True)
class Int8Tiling:
    """The configuration of int8/tiled.comp, for tiles of `m` x `n` that advance along K by `chunks` chunks."""

    variant: str
    threads: int
    m: int
    n: int
    chunks: int
    teams: tuple[int, int, int]
    """The number of workers along M, N and K."""
    worker_shape: tuple[int, int, int]
    """The M, N and K that one worker multiplies in one operation."""

    @property
    def shader(self) -> str:
        return f"int8_tiled.{self.variant}"

    @property
    def constants(self) -> dict[str, int]:
        names = (
            "TILE_M",
            "TILE_N",
            "TILE_CHUNKS",
            "TEAMS_M",
            "TEAMS_N",
            "TEAMS_K",
            "COOPMAT_M",
            "COOPMAT_N",
            "COOPMAT_K",
        )
        return dict(zip(names, (self.m, self.n, self.chunks, *self.teams, *self.worker_shape), strict=True))

    @property
    def shared_bytes(self) -> int:
        operands = (self.m + self.n) * (self.chunks * (2 if self.worker_shape[2] < CHUNK else 1) + 1)
        return 16 * max(operands, self.teams[2] * self.m * (self.n // 4 + 1)) + 8 * self.threads + 4 * (self.m + self.n)


@dataclass(frozen=True)
class Int8GemvConfig:
    """The configuration of int8/gemv.comp, in which a workgroup computes `m` rows of `n` columns."""

    variant: str
    threads: int
    m: int
    team: int
    max_chunks: int

    @property
    def n(self) -> int:
        return self.threads // self.team * 4

    @property
    def shader(self) -> str:
        return f"int8_lines.{self.variant}"

    @property
    def constants(self) -> dict[str, int]:
        return {"ROWS": self.m, "TEAM": self.team, "MAX_CHUNKS": self.max_chunks}

    @property
    def shared_bytes(self) -> int:
        partials = self.threads // self.team * (self.team + 1)
        return 16 * self.m * (self.max_chunks + partials) + 8 * self.threads + 4 * self.m * self.team


@dataclass(frozen=True)
class Int8DepthwiseConfig:
    """The configuration of int8/depthwise.comp, in which a thread computes `m` pixels."""

    variant: str
    threads: int
    m: int
    window: Window

    @property
    def shader(self) -> str:
        return f"int8_depthwise.{self.variant}"

    @property
    def constants(self) -> dict[str, int]:
        width, height, depth = innermost_first(self.window.size, 1)
        along = {"STRIDE": self.window.strides[-1], "SPACING": self.window.dilations[-1]}
        return {"PIXELS": self.m, "WIDTH": width, "HEIGHT": height, "LINES": height * depth, **along}


def depthwise_config(window: Window, results: int, traits: Traits) -> Int8DepthwiseConfig:
    """Give a thread several pixels if their windows overlap, and enough threads remain to fill the device."""
    overlap = window.dilations[-1] == 1 and window.strides[-1] < window.size[-1] and math.prod(window.size) <= 25
    spare = results // (traits.compute_units * _RESULTS_PER_COMPUTE_UNIT) if overlap else 0
    pixels = 4 if spare >= 2 and window.strides[-1] == 1 else 2 if spare else 1
    pixels = min(pixels, traits.family.small_kernels.max_strip)
    return Int8DepthwiseConfig(arithmetic_variant(traits), threads_for(traits, 128), pixels, window)


def tiling_for(m: int, n: int, problem: Int8Problem, traits: Traits) -> Int8Tiling | None:
    """Return the tiling of m x n with the longest step along K that suits the problem, or None if none fits."""
    lanes, worker_shape = traits.subgroup_size or 1, traits.integer_matrix_shape
    profile = traits.family.int8
    if worker_shape and traits.integer_dot and profile.matrix_units and threads_for(traits, 1024) >= _SUBGROUPS * lanes:
        variant, workers, threads, smallest = "units", _SUBGROUPS, _SUBGROUPS * lanes, worker_shape
    else:
        threads = workers = threads_for(traits, profile.threads)
        variant, worker_shape, smallest = arithmetic_variant(traits), (1, 4, CHUNK), (profile.least_rows, 4, CHUNK)
    if m < smallest[0] or n < smallest[1] or max(m, n) > threads or m * n > 64 * threads:
        return None
    down = across = 1
    while down * across < workers and (m // down > smallest[0] or n // across > smallest[1]):
        if m // down // smallest[0] > n // across // smallest[1]:
            down *= 2
        else:
            across *= 2
    k_teams = workers // (down * across)
    fewest = ceil_div(k_teams * worker_shape[2], CHUNK)
    chunks = min(max(next_power_of_two(problem.chunks), fewest), 32)
    while chunks >= fewest:
        tiles = Int8Tiling(variant, threads, m, n, chunks, (down, across, k_teams), worker_shape)
        slow_loads = m * chunks * problem.slow_loads
        light = (m + n) * chunks <= profile.max_loads * threads and slow_loads <= profile.max_slow_loads * threads
        if (light or chunks == fewest) and tiles.shared_bytes <= traits.max_shared_bytes:
            return tiles
        chunks //= 2
    return None


def gemv_config(problem: Int8Problem, traits: Traits) -> Int8GemvConfig | None:
    """Return the GEMV kernel's configuration, or None if its rows of A do not fit in shared memory."""
    threads = threads_for(traits, traits.family.int8.threads)
    filling = traits.compute_units * 1024 // (problem.batches * ceil_div(problem.columns, 4))
    team = max(min(next_power_of_two(max(filling, 8)), next_power_of_two(problem.chunks), 64), MAX_GEMV_ROWS)
    rows = 1 if problem.rows == 1 else MAX_GEMV_ROWS
    gemv = Int8GemvConfig(arithmetic_variant(traits), threads, rows, team, next_power_of_two(problem.chunks))
    return gemv if gemv.shared_bytes <= traits.max_shared_bytes else None


def choose_config(problem: Int8Problem, traits: Traits, *, packed: bool) -> Int8Tiling | Int8GemvConfig:
    """Choose the GEMV kernel for few rows and packed weights, and otherwise the tiling estimated to be fastest."""
    if packed and problem.rows <= MAX_GEMV_ROWS and (gemv := gemv_config(problem, traits)):
        return gemv
    if traits.family.int8.fixed:
        m, n, chunks = traits.family.int8.fixed
        if fixed := tiling_for(m, n, problem._replace(chunks=chunks), traits):
            return fixed
    # If no tile fits, do without cooperative matrices, and then with fewer threads, whose sums take less shared memory.
    plain = replace(traits, integer_matrix_shape=None)
    choices = (
        [tiles for m, n in traits.family.int8.tiles if (tiles := tiling_for(m, n, problem, modest))]
        for modest in (traits, plain, replace(plain, max_invocations=Traits.max_invocations))
    )
    return min(next(filter(None, choices)), key=lambda tiles: _estimated_time(tiles, problem, traits))


def _estimated_time(tiles: Int8Tiling, problem: Int8Problem, traits: Traits) -> float:
    """Estimate the busiest compute unit's microseconds, without launch overhead."""
    costs = Int8Costs(**traits.family.costs["int8"])
    groups = problem.batches * ceil_div(problem.rows, tiles.m) * ceil_div(problem.columns, tiles.n)
    steps, each = ceil_div(problem.chunks, tiles.chunks), ceil_div(groups, traits.compute_units)
    loads = tiles.m * (costs.slow_load_a if problem.slow_loads else costs.load_a) + tiles.n * costs.load_b
    multiplies = 0 if tiles.variant == "units" else tiles.m * tiles.n * costs.multiply
    group = costs.start + (loads + multiplies) * tiles.chunks * steps + tiles.m * tiles.n * costs.result
    return costs.step * steps + each * group
