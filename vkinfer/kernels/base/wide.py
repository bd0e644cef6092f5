"""Chooses among the variants of the wide shaders, which handle every dtype. common/wide.glsl describes the variants."""

from vkinfer.core import dtypes
from vkinfer.core.elementwise import MOVES, TRANSCENDENTAL
from vkinfer.core.errors import UnsupportedError
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.task import ElementwiseOp, Job

WIDE_SHADERS = frozenset({"map_wide", "matmul_wide", "reduce_wide", "scan"})
"""The shaders that compute in any dtype. The last part of a variant's name says whether it has float64 arithmetic."""

_COMMON_FUNCTIONS = frozenset({"exp", "tanh", "sigmoid", "erf"})
"""Every variant has these in float32. Only their float64 versions need the `rare` variant."""
_RARE_FUNCTIONS = TRANSCENDENTAL | {"power", "fmod", "remainder"}


def precision_variant(job: Job, traits: Traits) -> str:
    """Return "double" if a job computes in float64, and else "single". Moves and casts need no float64 support."""
    computed = {view.storage.dtype for view in job.inputs}
    computed |= {op.dtype for op in _ops(job) if op.function not in MOVES}
    if dtypes.FLOAT64 not in computed:
        return "single"
    if not traits.float64:
        raise UnsupportedError(
            f"float64 arithmetic needs the shaderFloat64 feature, which {traits.name} lacks; "
            "convert the model to float32 or choose another device"
        )
    return "double"


def library_variant(job: Job) -> str:
    """Return the smallest set of map/wide.comp's functions that has all of a job's elementwise ops."""
    steps = _ops(job)
    return "rare" if any(map(_is_rare, steps)) else "casts" if any(map(_is_rare_cast, steps)) else "common"


def _ops(job: Job) -> list[ElementwiseOp]:
    return [task.work for task in job.steps if isinstance(task.work, ElementwiseOp)]


def _is_rare(op: ElementwiseOp) -> bool:
    if op.function in _COMMON_FUNCTIONS:
        return op.dtype == dtypes.FLOAT64
    return op.function in _RARE_FUNCTIONS and dtypes.is_float(op.dtype)


def _is_rare_cast(op: ElementwiseOp) -> bool:
    if op.function != "cast":
        return False
    # The common cast goes through float32, which would round a large integer twice.
    if op.result == dtypes.BFLOAT16 and dtypes.is_integer(op.dtype) and op.dtype.itemsize >= 4:
        return True
    return any(dtypes.is_float(dtype) and dtype not in dtypes.SINGLE_OR_LESS for dtype in (op.dtype, op.result))
