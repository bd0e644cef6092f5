"""What a kernel may assume of a device."""

from dataclasses import dataclass, field, fields
from typing import Any

from vkinfer.core.families import UNKNOWN, Family, load_family

ALIGNMENT = 256
"""The largest offset alignment that Vulkan lets a device ask for."""


@dataclass(frozen=True)
class Traits:
    """Limits and enabled features. The defaults are the least that Vulkan guarantees."""

    name: str = "minimal device"
    software: bool = False
    """Whether the driver runs on the CPU. Kernels go by `family`, and not by this."""
    compute_units: int = 16
    """Streaming multiprocessors or their equivalent: read from a vendor extension if there is one, else estimated."""
    max_shared_bytes: int = 16384
    max_invocations: int = 128
    max_workgroup_size: tuple[int, int, int] = (128, 128, 64)
    max_groups: tuple[int, int, int] = (65535, 65535, 65535)
    max_storage_buffers: int = 4
    max_binding_bytes: int = 1 << 27
    offset_alignment: int = ALIGNMENT
    subgroup_size: int | None = None
    """Set only if compute shaders can shuffle within subgroups that are full and of exactly this size."""
    matrix_shape: tuple[int, int, int] | None = None
    """M, N and K of a subgroup-scope cooperative matrix multiplication with float16 operands and float32 sums."""
    known_fragments: bool = False
    """Whether the elements of those matrices map to lanes as shaders/glsl/common/fragment_layout.glsl assumes.
    Vulkan does not report the mapping, so it is probed when the device is opened."""
    float64: bool = False
    integer_dot: bool = False
    """Whether shaders can take the dot product of two words that each pack four bytes."""
    integer_matrix_shape: tuple[int, int, int] | None = None
    """As `matrix_shape`, for int8 operands and int32 sums."""
    packed_float16: bool = False
    """Whether shaders can compute in float16, which most GPUs do on two numbers at once."""
    family: Family = field(default_factory=lambda: load_family(UNKNOWN))
    """The tiles, budgets, cost terms and known faults of this kind of GPU. A calibration may replace it."""
    compute_units_reported: bool = False
    """Whether `compute_units` comes from the driver."""
    bfloat16_matrices: bool = False
    """Whether cooperative matrices of `matrix_shape` also take bfloat16 operands."""

    def describe(self) -> dict[str, Any]:
        """Return the fields as plain data, with the family's name and faults in place of its tables."""
        values = {item.name: getattr(self, item.name) for item in fields(self)}
        return values | {"family": self.family.name, "faults": self.family.faults}

    @property
    def max_threads(self) -> int:
        """The most invocations in a one-dimensional workgroup, which is the only kind that the kernels use."""
        return min(self.max_invocations, self.max_workgroup_size[0])
