"""The pattern rewrites and partition rules that the compiler applies.

The registry lies below the compiler, so that one kernel module can hold a fused primitive's planner, the rewrite that
introduces the primitive, and the rule that partitions it. Every module in `vkinfer.kernels` and in
`vkinfer.compiler.rewrites` is imported automatically, so a decorator is all that it takes to register one.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias, TypeVar

from vkinfer.core.elementwise import FUNCTIONS, MOVES, Map
from vkinfer.core.graph import Value
from vkinfer.core.primitive import Primitive
from vkinfer.kernels.base.partitioning import Partition
from vkinfer.kernels.base.task import Target

PatternRoot: TypeAlias = type[Primitive] | str
"""The last operation of a pattern: a primitive's exact class or, for `Map`, the name of the elementwise function."""

PatternRewrite: TypeAlias = Callable[[Value, Target], Value | None]
"""Returns a replacement with the same dtype and shape as the value, or None if the pattern does not match."""

PartitionRule: TypeAlias = Callable[[Any, Value], Iterator[Partition]]
"""Takes a primitive and its value, and yields the ways to compute that value in parts, cheapest first."""


class RegisteredRewrite(NamedTuple):
    """A pattern rewrite, with what decides its turn among those of the same root."""

    priority: int
    name: str
    rewrite: PatternRewrite


PATTERN_REWRITES: dict[PatternRoot, tuple[RegisteredRewrite, ...]] = {}
"""The rewrites of each root, in the order in which they are tried."""

PARTITION_RULES: dict[type[Primitive], PartitionRule] = {}

_Rewrite = TypeVar("_Rewrite", bound=PatternRewrite)
_Rule = TypeVar("_Rule", bound=PartitionRule)


def pattern_rewrite(*roots: PatternRoot, priority: int = 0) -> Callable[[_Rewrite], _Rewrite]:
    """Register a rewrite for the values that one of `roots` computes.

    When fusion is on, the compiler visits each non-constant value once, operands first, so a rewrite sees operands
    that have already been rewritten. The first rewrite that returns a value wins, and that value is not matched again
    as a root. Rewrites that share a root are tried by descending `priority`, and then in the alphabetical order of
    their module and function names. The order of imports has no effect.
    """
    for root in roots:
        if root is Map or (isinstance(root, str) and root not in FUNCTIONS and root not in MOVES):
            raise ValueError(f'an elementwise root must be the name of a function, such as "multiply", not {root!r}')

    def register(rewrite: _Rewrite) -> _Rewrite:
        added = RegisteredRewrite(priority, f"{rewrite.__module__}.{rewrite.__qualname__}", rewrite)
        for root in roots:
            entries = (*PATTERN_REWRITES.get(root, ()), added)
            PATTERN_REWRITES[root] = tuple(sorted(entries, key=lambda entry: (-entry.priority, entry.name)))
        return rewrite

    return register


def apply_pattern_rewrites(value: Value, target: Target) -> Value | None:
    """Return the result of the first registered rewrite that matches `value`, or None if none does."""
    op = value.op
    assert op is not None
    for entry in PATTERN_REWRITES.get(op.function if isinstance(op, Map) else type(op), ()):
        replacement = entry.rewrite(value, target)
        if replacement is not None:
            assert replacement.dtype == value.dtype, f"{entry.name} turned {value} into {replacement}"
            return replacement
    return None


def partition_rule(*primitives: type[Primitive]) -> Callable[[_Rule], _Rule]:
    """Register the rule that lists the partitions of `primitives`, which are matched by their exact class.

    The compiler uses the rule when a kernel's tensors are too large for one buffer binding. Without a rule, such
    tensors raise `UnsupportedError`.
    """

    def register(rule: _Rule) -> _Rule:
        PARTITION_RULES.update(dict.fromkeys(primitives, rule))
        return rule

    return register
