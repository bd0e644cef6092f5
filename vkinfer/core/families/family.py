"""The contents of a family's profile. Each class is one table of its file, and `hopper.toml` explains the keys."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

FAULTS = {
    "short_loops": "An invocation silently leaves its loops after 65,535 iterations in all.",
    "slow_matrix_units": "Cooperative matrices are emulated, or are otherwise slower than plain arithmetic.",
    "matrix_units_crash": "The driver crashes as it compiles a shader with cooperative matrices.",
    "full_subgroups_crash": "The driver crashes if a pipeline asks for full subgroups.",
    "slow_float16": "Arithmetic in float16 is no faster than in float32.",
}
"""The faults that a profile may name. They are those that no quick check can find, or that would crash it."""

Sizes: TypeAlias = tuple[int, ...]
Tiles: TypeAlias = tuple[Sizes, ...]


@dataclass(frozen=True)
class Registers:
    per_unit: int
    per_thread: int


@dataclass(frozen=True)
class MatMulTiles:
    fma: Tiles
    coopmat: Tiles
    coopmat_regs: Tiles
    stream: Tiles
    direct: Tiles
    bf16x6: Tiles
    direct_bf16x6: Tiles
    f16x3: Tiles
    half: Tiles
    winograd: Tiles
    winograd_half: Tiles
    fixed_fma: Sizes
    fixed_coopmat: Sizes


@dataclass(frozen=True)
class GemvLimits:
    threads: Sizes
    max_registers: int
    max_unrolled: int
    fixed: Sizes


@dataclass(frozen=True)
class AttentionTiles:
    fma: Tiles
    coopmat: Tiles
    coopmat_regs: Tiles
    bf16x6: Tiles
    wide_heads: Tiles
    wide_heads_bf16x6: Tiles
    half: Tiles
    fixed_fma: Sizes
    fixed_coopmat: Sizes
    max_registers: int
    decode_threads: int
    busy_decode_threads: int
    decode_key_quads: int


@dataclass(frozen=True)
class Int8Tiles:
    tiles: Tiles
    fixed: Sizes
    threads: int
    least_rows: int
    matrix_units: bool
    max_loads: int
    max_slow_loads: int
    min_max_threads: int


@dataclass(frozen=True)
class RecurrentLimits:
    tiles: Tiles
    lean_code: bool
    working_registers: int
    max_held_registers: int
    cache_bytes: int
    teams_split_units: bool


@dataclass(frozen=True)
class SmallKernels:
    max_strip: int
    sort_threads: int
    least_expert_team: int
    tree_groups_per_unit: int


@dataclass(frozen=True)
class Family:
    """The tiles, budgets, cost terms and driver faults of GPUs that share an architecture."""

    name: str
    subgroup_sizes: Sizes
    """In order of preference."""
    cpu_code: bool
    """Whether shaders take the forms that suit a compiler for CPUs."""
    lean_code: bool
    measured: bool
    float64_slowdown: int
    registers: Registers
    matmul: MatMulTiles
    gemv: GemvLimits
    attention: AttentionTiles
    int8: Int8Tiles
    recurrent: RecurrentLimits
    small_kernels: SmallKernels
    costs: Mapping[str, Mapping[str, float]]
    """The terms of each cost model."""
    tile_factors: Mapping[tuple[str, Sizes], float] = field(default_factory=dict)
    """For a shader and a tile, its measured time over its estimated time. A calibration sets them."""
    faults: tuple[str, ...] = ()
    """The keys of `FAULTS` that hold for the driver at hand."""

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"Family({self.name!r}, faults={self.faults})"

    def subgroup_size(self, smallest: int, largest: int) -> int:
        """Return the size to ask of a device that offers the powers of two in this range."""
        nearest = min(max(self.subgroup_sizes[0], smallest), largest)
        return next((size for size in self.subgroup_sizes if smallest <= size <= largest), nearest)
