// The float32 functions that epilogues and reductions use. Where drivers disagree about a built-in function, or
// Vulkan allows it a large error, it is written out here.

#ifndef FLOAT_MATH_GLSL
#define FLOAT_MATH_GLSL

#include "common/opcodes.glsl"

// Vulkan lets `fma` round twice, and AMD's GPUs before RDNA 2 do. The device layer then sets this.
layout(constant_id = 114) const bool UNFUSED_FMA = false;

// Returns a - q * b with one rounding, where q is close to a / b. Without a fused multiply-add, the factors are split
// into halves, whose products are exact. It returns zero if those could underflow.
float split_residue(float a, float q, float b) {
    vec2 high = uintBitsToFloat(floatBitsToUint(vec2(q, b)) & 0xfffff000u);
    precise vec2 low = vec2(q, b) - high;
    precise float residue = a - high.x * high.y - high.x * low.y - low.x * high.y - low.x * low.y;
    return min(abs(a), min(abs(q), abs(b))) < 1e-23 ? 0.0 : residue;
}
#define RESIDUE(a, q, b) (UNFUSED_FMA ? split_residue(a, q, b) : fma(-q, b, a))

// Divides, with one Newton step. GPUs multiply by an approximate reciprocal, so that 6 / 3 can fall short of 2.
// Software drivers divide exactly.
float quotient(float a, float b) {
    if (SOFTWARE) return a / b;
    // The reciprocal of a divisor past 2^126 is subnormal, and a GPU takes it for zero.
    float scale = abs(b) > uintBitsToFloat(0x7e800000u) ? 0.25 : 1.0;
    a *= scale;
    b *= scale;
    float rough = a / b;
    float start = clamp(rough, -LARGEST_FLOAT, LARGEST_FLOAT);  // the error alone may have made `rough` overflow
    precise float residue = RESIDUE(a, start, b);
    precise float refined = fma(residue, 1.0 / b, start);
    return abs(refined) < INF && residue != 0.0 ? refined : rough;
}

// Both return NaN if either operand is NaN. The built-in min and max are undefined in that case. `b` is usually
// the same for all elements, as in a ReLU, so testing it for NaN costs nothing.
float min_with_nan(float a, float b) { return a >= b || isnan(b) ? b : a; }
float max_with_nan(float a, float b) { return a <= b || isnan(b) ? b : a; }

// SwiftShader's exp turns NaN into a number. `?:` would make a branch, and that driver's time and memory to compile
// a series of them grow exponentially.
float exponential(float x) { return mix(exp(x), x, isnan(x)); }
float logistic(float x) { return 1.0 / (1.0 + exponential(-x)); }

// The polynomials here are minimax fits with errors near 1e-7.
float hyperbolic_tangent(float x) {
    float square = x * x;
    float near = x * (1.0 + square * (-0.333319027 + square * (0.132780432 - square * 0.04781286)));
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

// Erf with an error below 1e-4, for results that are stored as float16.
float fast_error_function(float x) {
    float square = min(x * x, 16.0);
    return 1.0 - 2.0 / (1.0 + exp2(x * (3.2556429 + square * (0.29889537 - square * 0.0045517972))));
}

// Adding this to a float below 2^22 rounds it to an integer, which is left in the low bits of the sum.
// GPUs run a float-to-integer conversion far more slowly.
const float ROUNDING_BIAS = 12582912.0;

// Returns `x / scale` more cheaply than `quotient`. It is accurate up to 4096, which is ample for 8-bit quantisation.
float divide_by_scale(float x, float scale) {
    if (SOFTWARE) return x / scale;
    precise float reciprocal = 1.0 / scale, rough = clamp(x * reciprocal, -4096.0, 4096.0);
    precise float refined = fma(RESIDUE(x, rough, scale), reciprocal, rough);
    return refined;
}

// OP_QUANTIZE returns the int8 quantised value of `x`. OP_SNAP quantises and then dequantises (fake quantisation).
// There is no branch here, because SwiftShader takes minutes to compile a long sequence of branches.
float quantize_float(uint op, float x, float scale, float zero) {
    float steps = divide_by_scale(x, scale), lowest = -128.0 - zero;
    precise float rounded = mix(lowest, min(steps, 127.0 - zero), steps > lowest) + ROUNDING_BIAS;
    // SwiftShader cancels `+ ROUNDING_BIAS - ROUNDING_BIAS` in spite of `precise`.
    precise float quantized = rounded - (ROUNDING_BIAS - zero), snapped = (quantized - zero) * scale;
    return op == OP_SNAP ? snapped : quantized;
}

// Drivers simplify as if no value could be infinite, NaN or rounded. Mesa folds x - x, (a + b) - b and sqrt(x) *
// sqrt(x). NVIDIA's folds x / x, and turns a comparison and a selection into a minimum. Bits that come from the
// parameters hide an operand from them.
#define OPAQUE_ZERO table[view_start(OUTPUT_VIEW)].y
#define OPAQUE_SIGN_BIT (0x80000000u + OPAQUE_ZERO)

float opaque(float x) { return uintBitsToFloat(floatBitsToUint(x) ^ OPAQUE_ZERO); }
float negated(float x) { return uintBitsToFloat(floatBitsToUint(x) ^ OPAQUE_SIGN_BIT); }

// Applies one elementwise function. Booleans are 0.0 and 1.0 here.
float apply_float(uint op, float a, float b, float c) {
    switch (op) {
    case OP_ADD: return a + b;
    case OP_SUBTRACT: return a + negated(b);
    case OP_MULTIPLY: case OP_AND: return a * b;
    case OP_DIVIDE: return quotient(a, opaque(b));
    case OP_MINIMUM: return min_with_nan(a, b);
    case OP_MAXIMUM: case OP_OR: return max_with_nan(a, b);
    case OP_NEGATIVE: return negated(a);
    case OP_ABSOLUTE: return abs(a);
    case OP_SQRT: return opaque(sqrt(a));
    case OP_EXP: return exponential(a);
    case OP_TANH: return hyperbolic_tangent(a);
    case OP_SIGMOID: return logistic(a);
    case OP_ERF: return error_function(a);
    case OP_EQUAL: return float(a == b);
    case OP_LESS: return float(a < b);
    case OP_LESS_EQUAL: return float(a <= b);
    case OP_WHERE: return a != 0.0 ? b : opaque(c);
    case OP_NOT: return 1.0 - a;
    default: return a;
    }
}

// Applies a reduction's function: add, multiply, minimum or maximum.
vec4 combine(uint op, vec4 a, vec4 b) {
    if (op == OP_ADD) return a + b;
    if (op == OP_MULTIPLY) return a * b;
    return mix(mix(b, a, op == OP_MINIMUM ? lessThan(a, b) : greaterThan(a, b)), a, isnan(a));
}

// Returns the identity element of a reduction's function.
vec4 identity_element(uint op) {
    return vec4(op == OP_ADD ? 0.0 : op == OP_MULTIPLY ? 1.0 : op == OP_MINIMUM ? INF : -INF);
}

// Keeps the first `count` components of `values`, and takes the others from `filler`.
vec4 keep_lanes(vec4 values, uint count, vec4 filler) {
    return mix(filler, values, lessThan(uvec4(0, 1, 2, 3), uvec4(count)));
}

#endif
