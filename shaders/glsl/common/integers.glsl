// Arithmetic on integers and booleans of every width. In registers they are sign- or zero-extended to 64 bits.

#include "common/int64.glsl"

bool is_integer(uint dtype) { return dtype >= BOOL && dtype <= INT2; }
bool is_signed(uint dtype) { return dtype >= INT8 && dtype <= INT2 && dtype % 2 == 0; }
int integer_width(uint dtype) { return dtype >= UINT2 ? 2 : dtype >= UINT4 ? 4 : 8 << (max(dtype, UINT8) - UINT8) / 2; }

// Wraps a value into the dtype's range. Applied to an element's stored bits, this extends them to 64 bits.
uvec2 wrap(uint dtype, uvec2 bits) {
    int spare = max(32 - integer_width(dtype), 0);
    uint top = bits.x << spare;
    uvec2 narrow = is_signed(dtype) ? widen_signed(uint(int(top) >> spare)) : uvec2(top >> spare, 0);
    return dtype == BOOL ? uvec2(bits.x != 0, 0) : integer_width(dtype) == 64 ? bits : narrow;
}

// Division by zero gives zero, as in NumPy.
uvec2 integer_division(uint op, uint dtype, uvec2 a, uvec2 b) {
    bool signed_type = is_signed(dtype);
    bool a_negative = signed_type && is_negative64(a), b_negative = signed_type && is_negative64(b);
    uvec2 dividend = negate64_if(a_negative, a), divisor = negate64_if(b_negative, b);
    uvec4 parts = uvec4(dividend.x / max(divisor.x, 1), 0, dividend.x % max(divisor.x, 1), 0);
    if (integer_width(dtype) == 64 && (dividend.y | divisor.y) != 0) parts = divide64(dividend, divisor);
    if (b == uvec2(0)) parts = uvec4(0);
    uvec2 result = negate64_if(a_negative != (op == OP_DIVIDE && b_negative), op == OP_DIVIDE ? parts.xy : parts.zw);
    return op == OP_REMAINDER && a_negative != b_negative && result != uvec2(0) ? add64(result, b) : result;
}

uvec2 integer_power(bool signed_type, uvec2 base, uvec2 exponent) {
    uvec2 result = uvec2(1, 0);
    if (signed_type && is_negative64(exponent)) {
        result.x = uint(base == uvec2(1, 0) || base == uvec2(~0u));
        exponent &= uvec2(1, 0);
    }
    for (; exponent != uvec2(0); exponent = uvec2(exponent.x >> 1 | exponent.y << 31, exponent.y >> 1)) {
        if ((exponent.x & 1u) != 0) result = multiply64(result, base);
        base = multiply64(base, base);
    }
    return result;
}

// Applies one elementwise function. The caller must wrap the result into the dtype's range.
uvec2 apply_integer(uint op, uint dtype, uvec2 a, uvec2 b) {
    bool signed_type = is_signed(dtype);
    bool negative = signed_type && is_negative64(a);
    bool less = integer_width(dtype) == 64 ? less64(a, b, signed_type) : signed_type ? int(a.x) < int(b.x) : a.x < b.x;
    uint shift = b.y != 0 ? 64 : b.x;
    uvec2 fill = uvec2(negative ? ~0u : 0), result = a;
    switch (op) {
    case OP_ADD: result = add64(a, b); break;
    case OP_SUBTRACT: result = subtract64(a, b); break;
    case OP_MULTIPLY: result = multiply64(a, b); break;
    case OP_DIVIDE: case OP_REMAINDER: case OP_FMOD: result = integer_division(op, dtype, a, b); break;
    case OP_POWER: result = integer_power(signed_type, a, b); break;
    case OP_MINIMUM: case OP_MAXIMUM: result = less == (op == OP_MINIMUM) ? a : b; break;
    case OP_NEGATIVE: case OP_ABSOLUTE: result = negate64_if(op == OP_NEGATIVE || negative, a); break;
    case OP_SIGN: result = fill | uvec2(a != uvec2(0), 0); break;
    case OP_EQUAL: result = uvec2(a == b, 0); break;
    case OP_LESS: result = uvec2(less, 0); break;
    case OP_LESS_EQUAL: result = uvec2(less || a == b, 0); break;
    case OP_ISNAN: case OP_ISINF: result = uvec2(0); break;
    case OP_AND: result = a & b; break;
    case OP_OR: result = a | b; break;
    case OP_XOR: result = a ^ b; break;
    case OP_NOT: result = dtype == BOOL ? uvec2(a.x == 0, 0) : ~a; break;
    case OP_SHIFT_LEFT: result = shift_left64(a, shift); break;
    case OP_SHIFT_RIGHT: result = fill ^ shift_right64(fill ^ a, shift); break;
    }
    return result;
}
