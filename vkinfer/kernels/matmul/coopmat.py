"""When matmuls and attentions run on cooperative matrices, and the constants that their shaders then need."""

from vkinfer.core.dtypes import FLOAT16, FLOAT32, DType
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.encoding import LARGE_INPUTS
from vkinfer.kernels.base.task import Target


def uses_coopmat(dtype: DType, target: Target) -> bool:
    """Tell whether matmuls of `dtype` run on cooperative matrices, whose operands are float16."""
    traits = target.traits
    # Converting float32 operands can overflow, and reporting that takes one more binding.
    can_report = traits.max_storage_buffers > LARGE_INPUTS + 1
    return traits.matrix_shape is not None and (dtype == FLOAT16 or (dtype == FLOAT32 and target.half and can_report))


def coopmat_constants(traits: Traits) -> dict[str, int]:
    """Return the specialisation constants for the device's cooperative matrix shape and its subgroup size."""
    assert traits.matrix_shape is not None
    assert traits.subgroup_size is not None
    return dict(
        zip(("COOPMAT_M", "COOPMAT_N", "COOPMAT_K"), traits.matrix_shape, strict=True), LANES=traits.subgroup_size
    )
