"""Writes the table of operators from the registry: `python -m vkinfer.onnx.coverage > docs/operators.md`."""

import inspect
from collections.abc import Iterator

from onnx import defs

from vkinfer.core.shapes import MAX_ELEMENTS
from vkinfer.onnx.interpreting.functions import standard_function
from vkinfer.onnx.ir import limits, registry

_INTRODUCTION = f"""\
# Operators

vkinfer runs opsets 1 to {limits.NEWEST_OPSET}, and the experimental operators that ONNX dropped in opset 10.
`vkinfer check model.onnx` says whether one model runs, and which of its nodes the host takes care of.

This page is written by `python -m vkinfer.onnx.coverage > docs/operators.md`.

| Runs | Meaning |
|---|---|
| device | Its tensor maths runs on the device. On shapes and constants alone, it is worked out while a plan is built. |
| host | It handles strings, image files, sequences or control flow. Subgraphs run on the device. |
| function | It is expanded into other operators by the function body that the onnx package defines. |
| no | A model that uses it is refused when it is loaded. |

The host reads the contents of the inputs in the last column, because they decide a shape or the flow of control.
Constants cost nothing there. A model's input there gets a plan for each of its values, and a computed tensor is read
back from the device on every run.

## Limits

| What | Limit |
|---|---|
| Elements in a tensor | {MAX_ELEMENTS:,} |
| Rank | {limits.MAX_AXES} |
| Nodes, with every function call expanded | {limits.MAX_NODES:,} |
| Levels of subgraphs and function calls | {limits.MAX_NESTING} |
| Iterations of one Loop, Scan, recurrent layer or LinearAttention, which are unrolled | {limits.MAX_ITERATIONS:,} |
| Iterations of loops that stand inside each other, in all | {limits.MAX_NESTED_ITERATIONS:,} |
| Parts that SplitToSequence makes | {limits.MAX_ITERATIONS:,} |

The limit on elements also holds for an operator's intermediate results, such as the windows of a pool. Past a limit,
a run raises `UnsupportedError` before it allocates. A Loop that decides its own end is refused on reaching one.

Complex numbers, maps and sequences of sequences are not supported.

## Integers

Operators on integers give the exact result if their dtype holds it, and need no float64. A result with a fraction is
truncated toward zero. These cases have rules of their own:

| Case | Result |
|---|---|
| A sum, product or whole power that does not fit | It wraps. |
| ReduceL2 or Resize that does not fit | It saturates. |
| Cubic or antialiased Resize | It is rounded to nearest. |
| Resize and GridSample between unequal neighbours | The weights have the precision of float32. |
| Pow with a fractional exponent | It is rounded to 53 bits, as in float64, and then truncated. |

## Infinity and NaN

In Resize, GridSample, RoiAlign and DeformConv, a pixel whose interpolation weight is zero does not count, so its
infinity or NaN does not reach the result. onnxruntime gives NaN at some of those places. A maximum or minimum over
elements that include NaN is NaN, in pools and reductions alike.

## Products of 8-bit codes

These multiply int8 or uint8 codes on integer matrix units or dot products, where the device has them. Weights keep one
byte an element, with a scale and a zero point for the tensor or for each column. Sums are exact in int32.

| Form | Operators |
|---|---|
| Dynamic | MatMulInteger, ConvInteger, DynamicQuantizeMatMul, MatMulIntegerToFloat, QAttention |
| QOperator | QLinearMatMul, QLinearConv, QGemm |
| QDQ | MatMul, Gemm or Conv whose two operands both come from DequantizeLinear, the first with one scale |

Gather from such a DequantizeLinear reads the codes too. MatMulInteger with a zero point for each row runs as a slower
int32 product, and DynamicQuantizeLSTM expands its weights to floats. QuantizeLinear gives NaN the lowest 8-bit code.

A float that differs from onnxruntime's in its last bit can round to another code, and later layers magnify that. So
compare whole models by their distance from the float model.

## Weights that stay quantised

These keep their codes in device memory, and dequantise them in registers. Activations stay floats, whatever
`accuracy_level` allows. Other forms of these operators run too, on weights that are expanded to floats at load.

| Form | Stays packed with |
|---|---|
| MatMulNBits | 2, 4 or 8 bits, with or without zero points, in blocks of a multiple of 8 (of 16, for 2 bits) |
| DequantizeLinear into MatMul or Gemm | 4 or 8 bits, scaled per tensor, per column, or in such blocks of the depth |
| GatherBlockQuantized | Any table, but int4 takes a byte an element if the last axis is odd or is gathered |
"""


def render() -> str:
    """Return the page."""
    operators = {*registry.table(), *((schema.domain, schema.name) for schema in defs.get_all_schemas())}
    lines = [_INTRODUCTION.rstrip()]
    for domain in sorted({domain for domain, _ in operators}):
        lines += [
            "",
            f"## {domain or 'ai.onnx'}",
            "",
            "| Operator | Runs | Inputs that the host reads |",
            "|---|---|---|",
        ]
        lines += [_row(domain, name) for owner, name in sorted(operators) if owner == domain]
    return "\n".join(lines) + "\n"


def _row(domain: str, name: str) -> str:
    versions = registry.table().get((domain, name))
    if not versions:
        return f"| {name} | {'function' if standard_function(domain, name, limits.NEWEST_OPSET) else 'no'} | |"
    newest = versions[-1]
    read = " ".join(f"`{formal}`" for formal in _host_inputs(domain, name, newest.inputs))
    return f"| {name} | {'host' if newest.host else 'device'} | {read}{' ' if read else ''}|"


def _host_inputs(domain: str, name: str, parameters: tuple[inspect.Parameter, ...]) -> Iterator[str]:
    formals = [formal.name for formal in defs.get_schema(name, domain).inputs] if defs.has(name, domain) else []
    for position, parameter in enumerate(parameters):
        if registry.is_host(parameter):
            yield formals[position] if position < len(formals) else parameter.name


if __name__ == "__main__":
    print(render(), end="")
