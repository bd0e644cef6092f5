"""The launches that a calibration times: each tile of each tiled shader, on problems of growing size."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from vkinfer import ops
from vkinfer.compiler import Plan, compile_graph
from vkinfer.core.dtypes import FLOAT16, FLOAT32, DType
from vkinfer.core.families import UNKNOWN, load_family
from vkinfer.core.graph import Value, placeholder
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.costs import Workload, tiled_costs
from vkinfer.kernels.base.task import Target
from vkinfer.kernels.matmul.direct import DirectTiling
from vkinfer.kernels.search_space import options
from vkinfer.runtime.calibration.result import tiles_of, with_tiles, without_matrix_units

# Each list starts with a problem that no GPU takes long over, and whose result is checked. Short and long reductions
# alternate, so that the fit can tell a workgroup's fixed costs from those of its iterations. A list's problems should
# share their pipelines, so they agree in the weights' layout, and mostly in whether tiles divide them.
MATMULS = (
    *((32, 384, 512), (197, 384, 128), (128, 768, 1024), (3136, 256, 128)),
    *((512, 1536, 512), (25088, 256, 128), (1536, 2304, 1024), (4096, 3072, 1024)),
)
"""M, N and K."""
SHORT_MATMULS = ((48, 128, 96), (784, 128, 96), (3136, 256, 96), (25088, 128, 96), (50176, 256, 96))
"""The same for `matmul_stream`, which cannot run a long K."""
CONVOLUTIONS = ((7, 64, 128), (14, 128, 128), (14, 256, 256), (56, 64, 128), (64, 128, 256), (128, 128, 256))
"""The image's side, its channels, and the filters of 3 x 3."""
ATTENTIONS = ((2, 64, 192), (12, 128, 192), (4, 256, 960), (48, 197, 192), (12, 1024, 960), (48, 1024, 960))
"""Heads, queries and keys."""
_HEAD_DIM = 64
_CONVOLUTION_TILES = 2
"""A matmul shader needs only this many tiles to show what a window costs it."""
_ONLY_CONVOLUTIONS = ("matmul_direct", "matmul_direct_bf16x6", "winograd", "winograd_half")
_GROUP_COUNTS = (1, 2, 3, *(count << doublings for doublings in range(7) for count in (4, 5, 6, 7)))

PLAIN_FLOAT32, PLAIN_FLOAT16, MATRIX_UNITS = "float32", "float16", "matrix units"


class Problem(NamedTuple):
    name: str
    root: Value
    flops: int


@dataclass(frozen=True, eq=False)
class Probe:
    """A plan of one launch."""

    problem: Problem
    plan: Plan
    workload: Workload


class Ladder(NamedTuple):
    """The probes of one pipeline, smallest first."""

    kind: str
    arithmetic: str
    probes: Sequence[Probe]


def widened(traits: Traits) -> Traits:
    """Give an unknown GPU the large tiles to try as well. A known family has left those out for a reason."""
    if traits.family.name != UNKNOWN:
        return traits
    tiles = [(shader, tile) for shader in tiled_costs(traits) for tile in tiles_of(load_family("hopper"), shader)]
    return replace(traits, family=with_tiles(traits.family, tiles))


def ladders(traits: Traits) -> list[Ladder]:
    """List the ladders of every tile that fits the device."""
    targets = {PLAIN_FLOAT32: Target(traits), PLAIN_FLOAT16: Target(without_matrix_units(traits), half=True)}
    if traits.matrix_shape:
        targets[MATRIX_UNITS] = Target(traits, half=True)
    found = []
    for arithmetic, target in targets.items():
        dtype = FLOAT16 if target.half else FLOAT32
        if arithmetic == PLAIN_FLOAT16 and not traits.packed_float16:
            continue  # It has float32's kernels.
        for kind, sizes, build in _KINDS:
            problems = [build(dtype, *size, seeded=size == sizes[0]) for size in sizes]
            only = "matmul_stream" if sizes is SHORT_MATMULS else None
            found += [Ladder(kind, arithmetic, probes) for probes in _by_tile(problems, target, only)]
    return found


def group_counts(ladder: Ladder, traits: Traits) -> list[Probe]:
    """Return matmuls for the pipeline of a float32 ladder, with ever more workgroups that each have the same work."""
    choice = ladder.probes[0].plan.launches[0].cost.choice
    assert choice is not None
    m, n = ladder.probes[0].workload.tile[:2]
    probes = []
    for count in _GROUP_COUNTS:
        across = math.gcd(count, 16)
        probes += _probe(_matmul(FLOAT32, m * count // across, n * across, 512), Target(traits), choice.option)
    return probes


def elementwise(elements: int, traits: Traits) -> Plan:
    return compile_graph([ops.relu(placeholder(FLOAT32, (elements,)))], Target(traits))


def _by_tile(problems: Sequence[Problem], target: Target, only: str | None) -> Iterator[list[Probe]]:
    for option in _options(problems[-1], target, only):
        probes = [probe for problem in problems for probe in _probe(problem, target, option)]
        if probes and probes[0].problem is problems[0]:
            first = probes[0].plan.launches[0]
            yield [probe for probe in probes if probe.plan.launches[0].constants == first.constants]


def _options(problem: Problem, target: Target, only: str | None) -> list[Any]:
    """List a problem's tilings that have no splits, or those of `only` one shader.

    It has none if it needs more than one kind of kernel.
    """
    choices = {launch.cost.choice for launch in compile_graph([problem.root], target).launches}
    choice = choices.pop()
    if choices or choice is None:
        return []
    if target.traits.family.cpu_code:
        return [] if only else [choice.option]
    fitting: Sequence[Any] = options(choice.problem, target.traits)
    by_shader: dict[str, list[Any]] = {}
    for option in fitting:
        if option.splits == 1:
            by_shader.setdefault(option.workload(choice.problem, target.traits).shader, []).append(option)
    if only:
        return by_shader.get(only, [])
    has_window = getattr(choice.problem, "implicit_gemm", False)
    return [
        option
        for shader, listed in by_shader.items()
        for option in (listed[:_CONVOLUTION_TILES] if has_window and shader not in _ONLY_CONVOLUTIONS else listed)
    ]


class _Always(NamedTuple):
    """`TunedConfigs` that give every problem the same option."""

    option: Any

    def get(self, problem: object, /) -> Any:
        return self.option


def _probe(problem: Problem, target: Target, option: Any) -> list[Probe]:
    """Return the probe in a list, which is empty if the problem takes several launches or does not suit the option."""
    plan = compile_graph([problem.root], replace(target, tuned=_Always(option)))
    choice = plan.launches[0].cost.choice
    if len(plan.launches) != 1 or choice is None:
        return []
    if isinstance(option, DirectTiling) and option not in options(choice.problem, target.traits):
        return []
    return [Probe(problem, plan, option.workload(choice.problem, target.traits))]


def _weights(dtype: DType, *shape: int, seeded: bool) -> Value:
    """Only the weights of a problem that is checked are ever read."""
    contents = np.random.default_rng(0).uniform(-1, 1, shape).astype(dtype) if seeded else np.zeros(shape, dtype)
    return ops.constant(contents)


def _matmul(dtype: DType, rows: int, columns: int, size_k: int, *, seeded: bool = False) -> Problem:
    weights = functools.partial(_weights, dtype, seeded=seeded)
    root = ops.matmul(placeholder(dtype, (rows, size_k)), weights(size_k, columns)) + weights(columns)
    return Problem(f"matmul {rows}x{columns}x{size_k}", root, 2 * rows * columns * size_k)


def _convolution(dtype: DType, side: int, channels: int, filters: int, *, seeded: bool) -> Problem:
    weights = functools.partial(_weights, dtype, seeded=seeded)
    image = ops.move_axis(placeholder(dtype, (1, side, side, channels)), -1, 1)
    result = ops.conv(image, weights(filters, channels, 3, 3), ops.Window((3, 3), (1, 1), (1, 1), (1, 1), (1, 1)))
    root = ops.move_axis(result, 1, -1) + weights(filters)
    return Problem(f"conv {side}x{side}x{channels} to {filters}", root, 18 * side * side * channels * filters)


def _attention(dtype: DType, heads: int, queries: int, keys: int, *, seeded: bool) -> Problem:
    root = ops.attend(*(placeholder(dtype, (1, heads, tokens, _HEAD_DIM)) for tokens in (queries, keys, keys)))
    return Problem(f"attention {heads}x{queries}x{keys}", root, 4 * heads * queries * keys * _HEAD_DIM)


_KINDS: Sequence[tuple[str, Sequence[tuple[int, int, int]], Callable[..., Problem]]] = (
    ("matmul", MATMULS, _matmul),
    ("short matmul", SHORT_MATMULS, _matmul),
    ("conv", CONVOLUTIONS, _convolution),
    ("attention", ATTENTIONS, _attention),
)
