// Arithmetic for the wide kernels, which are those that handle every dtype. They hold any element as a wide value,
// which is a uvec2:
//
//   integers and booleans           sign- or zero-extended to 64 bits
//   float32, float16 and bfloat16   float32 bits in x; y keeps a loaded half's own bits, so that moves change no NaN
//   float64 and one-byte floats     their bits
//
// The dtype is a specialisation constant, so drivers drop the code for other dtypes. Some drivers inline all of it
// first, which is slow, so the large parts are compiled only in variants that define a macro: ALL_CASTS,
// RARE_FUNCTIONS, and DOUBLES for float64 arithmetic, which needs the shaderFloat64 feature.
// vkinfer/kernels/base/wide.py chooses the variant. One-byte floats are only moved and cast.

#include "common/float_math.glsl"
#include "common/integers.glsl"
#include "common/reals.glsl"
#if defined(ALL_CASTS) || defined(RARE_FUNCTIONS)
#include "common/formats.glsl"
#endif
#ifdef RARE_FUNCTIONS
#include "common/rare_math.glsl"
#endif

bool is_single(uint dtype) { return dtype <= BFLOAT16; }
bool is_half(uint dtype) { return dtype == FLOAT16 || dtype == BFLOAT16; }

uvec2 wide_float(float x) { return uvec2(floatBitsToUint(x), 0); }
uvec2 wide_bool(bool x) { return uvec2(x, 0); }

// Converts an element's stored bits to a wide value. For integers this also wraps a result into the dtype's range.
uvec2 decode(uint dtype, uvec2 bits) {
    if (is_integer(dtype)) bits = wrap(dtype, bits);
    if (is_half(dtype)) bits = uvec2(floatBitsToUint(decode_float(dtype, bits.x)), bits.x);
    return bits;
}

// Converts a wide value to an element's stored bits.
uvec2 encode(uint dtype, uvec2 value) {
    if (is_half(dtype)) value.x = value.y != 0 ? value.y : encode_float(dtype, uintBitsToFloat(value.x));
    if (dtype >= UINT4 && dtype <= INT2) value.x &= dtype >= UINT2 ? 3u : 15u;
    return dtype_bytes(dtype) == 8 ? value : uvec2(value.x & ~0u >> (32 - 8 * dtype_bytes(dtype)), 0);
}

#define LOAD(slot, at) decode(view_dtype(VIEW##slot), bits##slot(at))

uvec2 encode_output(uvec2 value) {
    if (view_is_narrowed(OUTPUT_VIEW)) {
        value = wide_float(track_overflow(vec4(uintBitsToFloat(value.x)), 1, IN_STORE).x);
    }
    return encode(view_dtype(OUTPUT_VIEW), value);
}

// Stores the output view's element number `index`.
void store_wide(uint index, uvec2 value) {
    store_bits(address(OUTPUT_VIEW, index), encode_output(value));
}

real to_real(uint dtype, uvec2 value) {
    return dtype == FLOAT64 ? FROM_WORDS(value.x, value.y) : real(uintBitsToFloat(value.x));
}

uvec2 from_real(uint dtype, real x) { return dtype == FLOAT64 ? WORDS(x) : wide_float(float(x)); }

bool is_predicate(uint op) { return op >= OP_EQUAL && op <= OP_LESS_EQUAL || op == OP_ISNAN || op == OP_ISINF; }

// Applies an elementwise function to one or two floats of type `dtype`, where `apply_float` does not have it.
uvec2 apply_floating(uint op, uint dtype, uvec2 a, uvec2 b) {
    real x = to_real(dtype, a), y = to_real(dtype, b), result = x;
    uint key = magnitude_key(x);
    if (op == OP_ISNAN || op == OP_ISINF) result = real(op == OP_ISNAN ? key > INFINITE : key == INFINITE);
    else if (op >= OP_SIGN && op <= OP_ROUND) result = apply_rounding(op, x);
#ifdef RARE_FUNCTIONS
    else if (op >= OP_POWER || dtype == FLOAT64 && op >= OP_EXP && op <= OP_ERF) result = apply_rare(op, x, y);
#endif
#ifdef DOUBLES
    else if (dtype == FLOAT64) result = apply_double(op, x, y);
#endif
    return is_predicate(op) ? wide_bool(result != 0.0) : from_real(dtype, result);
}

// Applies add, multiply, minimum or maximum. This gives a driver less to compile than the general functions do.
uvec2 combine_wide(uint op, uint dtype, uvec2 a, uvec2 b) {
#ifdef DOUBLES
    return WORDS(combine_doubles(op, packDouble2x32(a), packDouble2x32(b)));
#else
    if (is_single(dtype)) return wide_float(combine(op, vec4(uintBitsToFloat(a.x)), vec4(uintBitsToFloat(b.x))).x);
    if (op == OP_MINIMUM || op == OP_MAXIMUM) return less64(a, b, is_signed(dtype)) == (op == OP_MINIMUM) ? a : b;
    return wrap(dtype, op == OP_ADD ? add64(a, b) : multiply64(a, b));
#endif
}
