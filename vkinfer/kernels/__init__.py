"""From a primitive, its shapes and the device's limits to a shader, its constants and a grid. All pure functions."""

from vkinfer.kernels import (
    attention,
    blend,
    conv,
    elementwise,
    invert,
    matmul,
    random_bits,
    reduce,
    rows,
    scan,
    sort,
    suppress,
    take,
    views,
    window,
)

# Importing a family registers its planners.
__all__ = [
    "attention",
    "blend",
    "conv",
    "elementwise",
    "invert",
    "matmul",
    "random_bits",
    "reduce",
    "rows",
    "scan",
    "sort",
    "suppress",
    "take",
    "views",
    "window",
]
