"""What the products share that read packed weights."""

import math

from vkinfer.core.graph import Value
from vkinfer.kernels.base.storage import View
from vkinfer.kernels.base.task import Builder
from vkinfer.ops.packed import PackedMatMul


def packed_operands(op: PackedMatMul, packed: Value, scales: Value, builder: Builder) -> list[View]:
    """Lay out the codes as [bytes, columns], and the scales. Both stay as the model has them."""
    codes = builder.aligned(builder.view(packed), math.gcd(op.block * op.bits // 8, 16))
    return [codes.transposed([1, 0]), builder.aligned(builder.dense(builder.view(scales)), scales.shape[-1])]


def code_constants(op: PackedMatMul, scales: View) -> dict[str, int]:
    """Return the constants of matmul/packed_weights.glsl."""
    return {"BITS": op.bits, "BLOCK": op.block if scales.shape[1] > 1 else 0, "ZEROS": scales.shape[2] == 2}


def may_narrow(packing: PackedMatMul | None) -> bool:
    """Scales of 8-bit codes are so much smaller than their weights that float16 would lose more of them."""
    return packing is None or packing.bits < 8


def product_name(kind: str, rows: int, columns: int, depth: int, packing: PackedMatMul | None) -> str:
    """Name a product for the profile."""
    return f"{kind} {rows}x{columns}x{depth}" + (f" {packing.bits}-bit" if packing else "")
