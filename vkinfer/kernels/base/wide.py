"""Chooses the variants of the wide shaders, which take every dtype. shaders/glsl/common/wide.glsl describes them."""

from vkinfer.core import dtypes
from vkinfer.core.elementwise import MOVES, TRANSCENDENTAL
from vkinfer.core.errors import UnsupportedError
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.task import ElementwiseOp, Job

WIDE_SHADERS = frozenset({"map_wide", "matmul_wide", "reduce_wide", "scan"})
"""The shaders that compute in any dtype. Their last axis of variants tells whether they have float64."""

_TUNED_FUNCTIONS = frozenset({"exp", "tanh", "sigmoid", "erf"})
_LONG_FUNCTIONS = TRANSCENDENTAL | {"power", "fmod", "remainder"}


def precision_variant(job: Job, traits: Traits) -> str:
    """Name the variant that a job needs. Moving and casting float64 take only integer instructions."""
    computed = {view.storage.dtype for view in job.inputs}
    computed |= {step.dtype for step in _steps(job) if step.function not in MOVES}
    if dtypes.FLOAT64 not in computed:
        return "single"
    if not traits.float64:
        raise UnsupportedError(
            f"float64 arithmetic needs the shaderFloat64 feature, which {traits.name} lacks; "
            "convert the model to float32 or choose another device"
        )
    return "double"


def program_variant(job: Job) -> str:
    """Name the smallest variant of the wide elementwise shader that can run a job's steps."""
    steps = [step for step in _steps(job) if step.function != "copy"]
    library = "rare" if any(map(_is_rare, steps)) else "casts" if any(map(_is_rare_cast, steps)) else "common"
    return f"{library}.{'one' if len(steps) <= 1 else 'four'}"


def _steps(job: Job) -> list[ElementwiseOp]:
    return [task.work for task in job.steps if isinstance(task.work, ElementwiseOp)]


def _is_rare(step: ElementwiseOp) -> bool:
    if step.function in _TUNED_FUNCTIONS:
        return step.dtype == dtypes.FLOAT64
    return step.function in _LONG_FUNCTIONS and dtypes.is_float(step.dtype)


def _is_rare_cast(step: ElementwiseOp) -> bool:
    if step.function != "cast":
        return False
    # By way of float32, a large integer would be rounded twice.
    if step.result == dtypes.BFLOAT16 and dtypes.is_integer(step.dtype) and step.dtype.itemsize >= 4:
        return True
    return any(dtypes.is_float(dtype) and dtype not in dtypes.SINGLE_OR_LESS for dtype in (step.dtype, step.result))
