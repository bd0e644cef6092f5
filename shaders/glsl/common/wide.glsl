// Arithmetic on every dtype. A wide value is a uvec2: integers and booleans are extended to 64 bits by their
// sign, and floats up to float32 are float32 bits in x. The dtype is a constant, so drivers drop what is unused.

#include "common/float_math.glsl"
#include "common/rare_math.glsl"
#include "common/int64.glsl"

bool is_float(uint dtype) { return dtype <= FLOAT64; }
bool is_signed(uint dtype) { return dtype == INT8 || dtype == INT16 || dtype == INT32 || dtype == INT64; }

uvec2 wide_float(float x) { return uvec2(floatBitsToUint(x), 0); }
uvec2 wide_bool(bool x) { return uvec2(x, 0); }

// From an element's bits as they are stored. For integers this also wraps a result into the dtype's range.
uvec2 decode(uint dtype, uvec2 bits) {
    int width = int(dtype_bytes(dtype)) * 8;
    if (width == 64) return bits;
    if (is_float(dtype)) return wide_float(decode_float(dtype, bits.x));
    if (dtype == BOOL) return wide_bool(bits.x != 0);
    if (is_signed(dtype)) return widen_signed(width == 32 ? bits.x : uint(bitfieldExtract(int(bits.x), 0, width)));
    return uvec2(width == 32 ? bits.x : bitfieldExtract(bits.x, 0, width), 0);
}

uvec2 encode(uint dtype, uvec2 value) {
    return dtype < FLOAT64 ? uvec2(encode_float(dtype, uintBitsToFloat(value.x)), 0) : value;
}

#define LOAD(slot, at) decode(view_dtype(VIEW##slot), bits##slot(at))

uvec2 encode_output(uvec2 value) {
    if (view_saturates(OUTPUT_VIEW)) value = wide_float(saturate(vec4(uintBitsToFloat(value.x))).x);
    return encode(view_dtype(OUTPUT_VIEW), value);
}

// Stores the output view's element number `index`.
void store_wide(uint index, uvec2 value) {
    store_bits(address(OUTPUT_VIEW, index), encode_output(value));
}

uvec2 convert(uint from, uint to, uvec2 value) {
    float x = uintBitsToFloat(value.x);
    if (to == BOOL) return wide_bool(is_float(from) ? (value.x << 1) != 0 : value != uvec2(0));
    if (is_float(from) && !is_float(to)) {
        uvec2 magnitude = float_to_unsigned64(abs(x));
        value = x < 0.0 ? negate64(magnitude) : magnitude;
    } else if (!is_float(from) && is_float(to)) {
        bool negative = is_signed(from) && is_negative64(value);
        float magnitude = unsigned64_to_float(negative ? negate64(value) : value);
        value = wide_float(negative ? -magnitude : magnitude);
    }
    return decode(to, encode(to, value));
}

uvec2 integer_division(uint op, bool signed_type, uvec2 a, uvec2 b) {
    bool a_negative = signed_type && is_negative64(a), b_negative = signed_type && is_negative64(b);
    uvec4 parts = divide64(a_negative ? negate64(a) : a, b_negative ? negate64(b) : b);
    if (op == OP_DIVIDE) return a_negative != b_negative ? negate64(parts.xy) : parts.xy;
    uvec2 rest = a_negative ? negate64(parts.zw) : parts.zw;
    return op == OP_REMAINDER && a_negative != b_negative && rest != uvec2(0) ? add64(rest, b) : rest;
}

uvec2 integer_power(bool signed_type, uvec2 base, uvec2 exponent) {
    if (signed_type && is_negative64(exponent)) {
        if (base != uvec2(1, 0) && base != uvec2(~0u)) return uvec2(0);
        exponent &= uvec2(1, 0);
    }
    uvec2 result = uvec2(1, 0);
    for (; exponent != uvec2(0); exponent = shift_right64(exponent, 1)) {
        if ((exponent.x & 1u) != 0) result = multiply64(result, base);
        base = multiply64(base, base);
    }
    return result;
}

uvec2 apply_integer(uint op, uint dtype, uvec2 a, uvec2 b) {
    bool signed_type = is_signed(dtype);
    bool negative = signed_type && is_negative64(a);
    uint shift = b.y != 0 ? 64 : b.x;
    switch (op) {
    case OP_ADD: return add64(a, b);
    case OP_SUBTRACT: return subtract64(a, b);
    case OP_MULTIPLY: return multiply64(a, b);
    case OP_DIVIDE: case OP_REMAINDER: case OP_FMOD: return integer_division(op, signed_type, a, b);
    case OP_POWER: return integer_power(signed_type, a, b);
    case OP_MINIMUM: return less64(a, b, signed_type) ? a : b;
    case OP_MAXIMUM: return less64(a, b, signed_type) ? b : a;
    case OP_NEGATIVE: return negate64(a);
    case OP_ABSOLUTE: return negative ? negate64(a) : a;
    case OP_SIGN: return negative ? uvec2(~0u) : wide_bool(a != uvec2(0));
    case OP_EQUAL: return wide_bool(a == b);
    case OP_LESS: return wide_bool(less64(a, b, signed_type));
    case OP_LESS_EQUAL: return wide_bool(!less64(b, a, signed_type));
    case OP_ISNAN: case OP_ISINF: return uvec2(0);
    case OP_AND: return a & b;
    case OP_OR: return a | b;
    case OP_XOR: return a ^ b;
    case OP_NOT: return dtype == BOOL ? wide_bool(a.x == 0) : ~a;
    case OP_SHIFT_LEFT: return shift_left64(a, shift);
    case OP_SHIFT_RIGHT: return negative ? ~shift_right64(~a, shift) : shift_right64(a, shift);
    default: return a;
    }
}

bool is_predicate(uint op) {
    return op == OP_EQUAL || op == OP_LESS || op == OP_LESS_EQUAL || op == OP_ISNAN || op == OP_ISINF;
}

// Any function of one or two operands of type `dtype`.
uvec2 apply_wide(uint op, uint dtype, uvec2 a, uvec2 b) {
    if (!is_float(dtype)) {
        uvec2 result = apply_integer(op, dtype, a, b);
        return is_predicate(op) ? result : decode(dtype, result);
    }
    float result = apply_rare(op, uintBitsToFloat(a.x), uintBitsToFloat(b.x), 0.0);
    return is_predicate(op) ? wide_bool(result != 0.0) : wide_float(result);
}

// Add, multiply, minimum or maximum alone: less for a driver to compile than apply_wide.
uvec2 combine_wide(uint op, uint dtype, uvec2 a, uvec2 b) {
    if (is_float(dtype)) return wide_float(combine(op, vec4(uintBitsToFloat(a.x)), vec4(uintBitsToFloat(b.x))).x);
    if (op == OP_ADD) return decode(dtype, add64(a, b));
    if (op == OP_MULTIPLY) return decode(dtype, multiply64(a, b));
    return less64(a, b, is_signed(dtype)) == (op == OP_MINIMUM) ? a : b;
}
