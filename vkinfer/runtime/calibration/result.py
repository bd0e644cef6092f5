"""What a calibration has found, and how that changes a device's traits."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from vkinfer.core.families import Family, Tiles
from vkinfer.core.traits import Traits

ShaderTile: TypeAlias = tuple[str, tuple[int, ...]]


class TileFactor(NamedTuple):
    """A tile's measured time, as a multiple of what its shader's cost terms give."""

    shader: str
    tile: tuple[int, ...]
    factor: float


class Timing(NamedTuple):
    """The time of one launch."""

    shader: str
    tile: tuple[int, ...]
    problem: str
    microseconds: float


@dataclass(frozen=True)
class Calibration:
    """`dataclasses.asdict` makes it plain data, and `from_data` reads that back."""

    launch_microseconds: float
    """What a launch after a barrier adds to a run."""
    gigabytes_per_second: float
    """The bytes that an elementwise kernel reads and writes."""
    gigaflops: Mapping[str, float]
    """The best matmul's rate with each kind of arithmetic."""
    compute_units: int
    """The workgroups of 256 threads that run in about the time of one."""
    slow_matrix_units: bool
    """Whether they are slower than plain arithmetic."""
    slow_float16: bool
    """Whether packed float16 arithmetic is slower than float32."""
    costs: Mapping[str, Mapping[str, float]]
    factors: tuple[TileFactor, ...]
    wrong: tuple[ShaderTile, ...]
    """The shaders and tiles that gave wrong results."""
    timings: tuple[Timing, ...]

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "Calibration":
        tables = {
            "factors": tuple(TileFactor(shader, tuple(tile), factor) for shader, tile, factor in data["factors"]),
            "wrong": tuple((shader, tuple(tile)) for shader, tile in data["wrong"]),
            "timings": tuple(Timing(shader, tuple(tile), *rest) for shader, tile, *rest in data["timings"]),
        }
        return cls(**{**data, **tables})

    def applied_to(self, traits: Traits) -> Traits:
        """Return the traits to compile with."""
        factors = {(shader, tile): factor for shader, tile, factor in self.factors}
        family = with_tiles(traits.family, factors, without=self.wrong)
        traits = replace(traits, family=replace(family, costs={**family.costs, **self.costs}, tile_factors=factors))
        if not traits.compute_units_reported:
            traits = replace(traits, compute_units=self.compute_units)
        # Planning can do without Winograd and fused attention, but each kind of arithmetic needs its matmul.
        broken = {shader for shader, _ in self.wrong} - self.costs.keys()
        if self.slow_float16 or "matmul_half" in broken:
            traits = replace(traits, packed_float16=False)
        return without_matrix_units(traits) if self.slow_matrix_units or "matmul_coopmat" in broken else traits


def without_matrix_units(traits: Traits) -> Traits:
    return replace(traits, matrix_shape=None, integer_matrix_shape=None, known_fragments=False, bfloat16_matrices=False)


def _place(shader: str) -> tuple[str, str]:
    """Return the table of a profile that lists a shader's tiles, and the key in it."""
    return ("matmul", shader) if shader.startswith("winograd") else shader.partition("_")[::2]


def tiles_of(family: Family, shader: str) -> Tiles:
    table, key = _place(shader)
    tiles: Tiles = getattr(getattr(family, table), key)
    return tiles


def with_tiles(family: Family, tiles: Collection[ShaderTile], without: Collection[ShaderTile] = ()) -> Family:
    """Add tiles to the lists of their shaders, and remove others. A family with fixed tiles keeps its lists."""
    for shader in () if family.cpu_code else {shader for shader, _ in (*tiles, *without)}:
        listed = dict.fromkeys([*tiles_of(family, shader), *(tile for owner, tile in tiles if owner == shader)])
        table, key = _place(shader)
        kept = tuple(tile for tile in listed if (shader, tile) not in without)
        changes: dict[str, Any] = {table: replace(getattr(family, table), **{key: kept})}
        family = replace(family, **changes)
    return family
