"""How the work of a product of 8-bit codes is shared out."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from vkinfer.core.shapes import ceil_div, next_power_of_two
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.encoding import threads_for
from vkinfer.kernels.matmul.window import innermost_first
from vkinfer.ops.convolution import Window

CHUNK = 16
"""Codes in one load."""
TILES = ((128, 32), (32, 128), (64, 64), (32, 64), (64, 32), (32, 32), (16, 64), (16, 32), (16, 16))
FEW_ROWS = 4
_SUBGROUPS = 8
_RESULTS_PER_UNIT = 8192
_MAX_LOADS, _MAX_SLOW_LOADS = 6, 2
"""Chunks that a thread has in flight, and how many of them may be floats or be gathered in pieces."""


class Int8Problem(NamedTuple):
    """Of one product. A size that varies is given by its hint."""

    batches: int
    rows: int
    columns: int
    chunks: int
    slow_loads: bool


def arithmetic(traits: Traits) -> str:
    """Name the variant of a shader that multiplies without matrix units."""
    return "dot" if traits.integer_dot and traits.subgroup_size else "plain"


@dataclass(frozen=True)
class Tiles:
    """The constants of int8/tiled.comp. `unit` is what one worker multiplies at once."""

    variant: str
    threads: int
    m: int
    n: int
    chunks: int
    teams: tuple[int, int, int]
    unit: tuple[int, int, int]

    @property
    def shader(self) -> str:
        return f"int8_tiled.{self.variant}"

    @property
    def constants(self) -> dict[str, int]:
        names = ("TILE_M", "TILE_N", "TILE_CHUNKS", "TEAMS_M", "TEAMS_N", "TEAMS_K", "UNIT_M", "UNIT_N", "UNIT_K")
        return dict(zip(names, (self.m, self.n, self.chunks, *self.teams, *self.unit), strict=True))

    @property
    def shared_bytes(self) -> int:
        operands = (self.m + self.n) * (self.chunks * (2 if self.unit[2] < CHUNK else 1) + 1)
        return 16 * max(operands, self.teams[2] * self.m * (self.n // 4 + 1)) + 8 * self.threads + 4 * (self.m + self.n)


@dataclass(frozen=True)
class Lines:
    """The constants of int8/lines.comp, which makes `m` rows at a time."""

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
class Pixels:
    """The constants of int8/depthwise.comp, in which a thread makes `m` pixels."""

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


def pixels_of(window: Window, results: int, traits: Traits) -> Pixels:
    """Give a thread several pixels if their windows overlap, and the device still has threads enough."""
    overlap = window.dilations[-1] == 1 and window.strides[-1] < window.size[-1] and math.prod(window.size) <= 25
    spare = results // (traits.compute_units * _RESULTS_PER_UNIT) if overlap and not traits.software else 0
    pixels = 4 if spare >= 2 and window.strides[-1] == 1 else 2 if spare else 1
    return Pixels(arithmetic(traits), threads_for(traits, 128), pixels, window)


def tiles_of(m: int, n: int, sizes: Int8Problem, traits: Traits) -> Tiles | None:
    """Return the deepest tiles of m x n that suit the product, if any fit the device."""
    lanes, unit = traits.subgroup_size or 1, traits.integer_matrix_shape
    # A software driver emulates matrix units more slowly than it runs dot products.
    if unit and traits.integer_dot and not traits.software and threads_for(traits, 1024) >= _SUBGROUPS * lanes:
        variant, workers, threads, least = "units", _SUBGROUPS, _SUBGROUPS * lanes, unit
    else:
        threads = workers = threads_for(traits, 64 if traits.software else 256)
        variant, unit, least = arithmetic(traits), (1, 4, CHUNK), (4, 4, CHUNK)
    if m < least[0] or n < least[1] or max(m, n) > threads or m * n > 64 * threads:
        return None
    down = across = 1
    while down * across < workers and (m // down > least[0] or n // across > least[1]):
        if m // down // least[0] > n // across // least[1]:
            down *= 2
        else:
            across *= 2
    deep = workers // (down * across)
    fewest = ceil_div(deep * unit[2], CHUNK)
    chunks = min(max(next_power_of_two(sizes.chunks), fewest), 32)
    while chunks >= fewest:
        tiles = Tiles(variant, threads, m, n, chunks, (down, across, deep), unit)
        light = (m + n) * chunks <= _MAX_LOADS * threads and m * chunks * sizes.slow_loads <= _MAX_SLOW_LOADS * threads
        if (light or chunks == fewest) and tiles.shared_bytes <= traits.max_shared_bytes:
            return tiles
        chunks //= 2
    return None


def lines_of(sizes: Int8Problem, traits: Traits) -> Lines | None:
    """Return the streaming kernel's constants, if its rows fit shared memory."""
    threads = threads_for(traits, 64 if traits.software else 256)
    filling = traits.compute_units * 1024 // (sizes.batches * ceil_div(sizes.columns, 4))
    team = max(min(next_power_of_two(max(filling, 8)), next_power_of_two(sizes.chunks), 64), FEW_ROWS)
    rows = 1 if sizes.rows == 1 else FEW_ROWS
    lines = Lines(arithmetic(traits), threads, rows, team, next_power_of_two(sizes.chunks))
    return lines if lines.shared_bytes <= traits.max_shared_bytes else None


def choose(sizes: Int8Problem, traits: Traits, *, packed: bool) -> Tiles | Lines:
    """Stream packed weights past few rows, and else take the tiles that should be done soonest."""
    if packed and sizes.rows <= FEW_ROWS and (lines := lines_of(sizes, traits)):
        return lines
    # A software driver gains little from larger tiles, and takes seconds to compile them.
    if traits.software and (plain := tiles_of(32, 32, sizes._replace(chunks=2), traits)):
        return plain
    fitting = [tiles for m, n in TILES if (tiles := tiles_of(m, n, sizes, traits))]
    return min(fitting, key=lambda tiles: _time(tiles, sizes, traits))


def _time(tiles: Tiles, sizes: Int8Problem, traits: Traits) -> float:
    """Estimate the microseconds of the busiest compute unit, beyond a launch's own. The terms were fitted on Hopper."""
    groups = sizes.batches * ceil_div(sizes.rows, tiles.m) * ceil_div(sizes.columns, tiles.n)
    steps, each = ceil_div(sizes.chunks, tiles.chunks), ceil_div(groups, traits.compute_units)
    loads = tiles.m * (2.55e-3 if sizes.slow_loads else 4.5e-4) + tiles.n * 3.9e-4
    products = 0 if tiles.variant == "units" else tiles.m * tiles.n * 4e-5
    return 0.15 * steps + each * (0.1 + (loads + products) * tiles.chunks * steps + tiles.m * tiles.n * 3e-4)
