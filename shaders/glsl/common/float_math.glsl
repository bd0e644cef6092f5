// The common float32 functions, written out where drivers disagree or Vulkan allows a large error.

#ifndef FLOAT_MATH_GLSL
#define FLOAT_MATH_GLSL

#include "common/opcodes.glsl"

// GPUs multiply by a reciprocal, so that 6 / 3 can fall short of 2. Software drivers divide exactly.
float quotient(float a, float b) {
    float rough = a / b;
    if (SOFTWARE) return rough;
    float start = clamp(rough, -LARGEST_FLOAT, LARGEST_FLOAT);  // it may have overflowed by its own error
    precise float residue = fma(-start, b, a);
    precise float refined = fma(residue, 1.0 / b, start);
    return abs(refined) < INF && residue != 0.0 ? refined : rough;
}

// Both return NaN if either operand is NaN, which min and max leave open.
float lesser(float a, float b) { return a < b || isnan(a) ? a : b; }
float greater(float a, float b) { return a > b || isnan(a) ? a : b; }

// SwiftShader's exp turns NaN into a number.
float exponential(float x) { return isnan(x) ? x : exp(x); }
float logistic(float x) { return 1.0 / (1.0 + exponential(-x)); }

// The polynomials here are minimax fits with errors near 1e-7.
float hyperbolic_tangent(float x) {
    float square = x * x;
    float near = x + x * square * (-0.333319027 + square * (0.132780432 - square * 0.04781286));
    float far = 1.0 - 2.0 / (exp(2.0 * min(abs(x), 20.0)) + 1.0);
    return abs(x) >= 0.4 ? (x < 0.0 ? -far : far) : near;
}

float error_function(float x) {
    float square = x * x;
    float near = x * (1.12837902 + square * (-0.376107774 + square * (0.112460904 - square * 0.0244016006)));
    float t = min(abs(x), 4.0);
    float tail = -0.152514915 + t * (0.0334014345 + t * (-0.00474936807 + t * 0.000321740421));
    float far = 1.0 - exp2(5.00750871e-05 + t * (-1.62838171 + t * (-0.916543926 + t * tail)));
    return abs(x) >= 0.5 ? (x < 0.0 ? -far : far) : near;
}

// Within 1e-4.
float rough_error_function(float x) {
    float square = min(x * x, 16.0);
    return 1.0 - 2.0 / (1.0 + exp2(x * (3.2556429 + square * (0.29889537 - square * 0.0045517972))));
}

// Adding this to a float below 2^22 rounds it, and leaves the integer in the low bits. GPUs convert far more slowly.
const float ROUNDER = 12582912.0;

// `x / scale`, where that is within some thousands, for less than `quotient` costs.
float steps_in(float x, float scale) {
    if (SOFTWARE) return x / scale;
    precise float reciprocal = 1.0 / scale, rough = clamp(x * reciprocal, -4096.0, 4096.0);
    precise float refined = fma(fma(-rough, scale, x), reciprocal, rough);
    return refined;
}

// Gives the int8 code of `x`, or with OP_SNAP the number for which that code stands.
// It has no branch, since SwiftShader takes minutes to compile a long row of those.
float quantized(uint op, float x, float scale, float zero) {
    float steps = steps_in(x, scale), lowest = -128.0 - zero;
    precise float rounded = mix(lowest, min(steps, 127.0 - zero), steps > lowest) + ROUNDER;
    // SwiftShader cancels `+ ROUNDER - ROUNDER` in spite of `precise`.
    precise float code = rounded - (ROUNDER - zero), snapped = (code - zero) * scale;
    return op == OP_SNAP ? snapped : code;
}

// Booleans are 0.0 and 1.0 here.
// Mesa simplifies x - x, (a + b) - b and sqrt(x) * sqrt(x) as if no value could be infinite, NaN or rounded. It cannot
// see through these bits, because they come from the parameters.
#define OPAQUE_ZERO table[view_start(OUTPUT_VIEW)].y
#define OPAQUE_SIGN_BIT (0x80000000u + OPAQUE_ZERO)

float negated(float x) { return uintBitsToFloat(floatBitsToUint(x) ^ OPAQUE_SIGN_BIT); }

float apply_float(uint op, float a, float b, float c) {
    switch (op) {
    case OP_ADD: return a + b;
    case OP_SUBTRACT: return a + negated(b);
    case OP_MULTIPLY: case OP_AND: return a * b;
    case OP_DIVIDE: return quotient(a, b);
    case OP_MINIMUM: return lesser(a, b);
    case OP_MAXIMUM: case OP_OR: return greater(a, b);
    case OP_NEGATIVE: return negated(a);
    case OP_ABSOLUTE: return abs(a);
    case OP_SQRT: return uintBitsToFloat(floatBitsToUint(sqrt(a)) ^ OPAQUE_ZERO);
    case OP_EXP: return exponential(a);
    case OP_TANH: return hyperbolic_tangent(a);
    case OP_SIGMOID: return logistic(a);
    case OP_ERF: return error_function(a);
    case OP_EQUAL: return float(a == b);
    case OP_LESS: return float(a < b);
    case OP_LESS_EQUAL: return float(a <= b);
    case OP_WHERE: return a != 0.0 ? b : c;
    case OP_NOT: return 1.0 - a;
    default: return a;
    }
}

// The functions that reductions take, and the value that each of them ignores.
vec4 combine(uint op, vec4 a, vec4 b) {
    if (op == OP_ADD) return a + b;
    if (op == OP_MULTIPLY) return a * b;
    return mix(mix(b, a, op == OP_MINIMUM ? lessThan(a, b) : greaterThan(a, b)), a, isnan(a));
}

vec4 neutral(uint op) {
    return vec4(op == OP_ADD ? 0.0 : op == OP_MULTIPLY ? 1.0 : op == OP_MINIMUM ? INF : -INF);
}

// Replaces the lanes from `count` on.
vec4 keep_lanes(vec4 values, uint count, vec4 filler) {
    return mix(filler, values, lessThan(uvec4(0, 1, 2, 3), uvec4(count)));
}

#endif
