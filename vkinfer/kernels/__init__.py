"""From a primitive, its shapes and the device's limits to a shader, its constants and a grid. All pure functions."""

from vkinfer.kernels import (
    attention,
    blend,
    conv,
    decode,
    elementwise,
    invert,
    locate,
    matmul,
    random_bits,
    reduce,
    rows,
    scan,
    settle,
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
    "decode",
    "elementwise",
    "invert",
    "locate",
    "matmul",
    "random_bits",
    "reduce",
    "rows",
    "scan",
    "settle",
    "sort",
    "suppress",
    "take",
    "views",
    "window",
]
