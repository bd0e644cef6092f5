// 64-bit integers as pairs of words, low word first. Signed ones are in two's complement.

uvec2 widen_signed(uint x) { return uvec2(x, uint(int(x) >> 31)); }
bool is_negative64(uvec2 a) { return int(a.y) < 0; }

uvec2 add64(uvec2 a, uvec2 b) {
    uint low = a.x + b.x;
    return uvec2(low, a.y + b.y + uint(low < a.x));
}

uvec2 subtract64(uvec2 a, uvec2 b) { return uvec2(a.x - b.x, a.y - b.y - uint(a.x < b.x)); }
uvec2 negate64(uvec2 a) { return subtract64(uvec2(0), a); }

uvec2 multiply64(uvec2 a, uvec2 b) {
    uint high, low;
    umulExtended(a.x, b.x, high, low);
    return uvec2(low, high + a.x * b.y + a.y * b.x);
}

bool less64(uvec2 a, uvec2 b, bool is_signed) {
    if (a.y == b.y) return a.x < b.x;
    return is_signed ? int(a.y) < int(b.y) : a.y < b.y;
}

// Both shifts fill with zeros, and take any count.
uvec2 shift_left64(uvec2 a, uint n) {
    if (n >= 32) return uvec2(0, n < 64 ? a.x << (n - 32) : 0);
    return uvec2(a.x << n, (a.y << n) | (a.x >> 1 >> (31 - n)));
}

uvec2 shift_right64(uvec2 a, uint n) {
    if (n >= 32) return uvec2(n < 64 ? a.y >> (n - 32) : 0, 0);
    return uvec2((a.x >> n) | (a.y << 1 << (31 - n)), a.y >> n);
}

// The unsigned quotient in xy and the remainder in zw. Both are zero if `b` is.
uvec4 divide64(uvec2 a, uvec2 b) {
    if (b == uvec2(0)) return uvec4(0);
    if ((a.y | b.y) == 0) return uvec4(a.x / b.x, 0, a.x % b.x, 0);
    uvec2 rest = uvec2(0);
    [[dont_unroll]] for (uint bit = 0; bit < 64; bit++) {
        bool carry = is_negative64(rest);
        rest = shift_left64(rest, 1) | uvec2(a.y >> 31, 0);
        a = shift_left64(a, 1);
        if (carry || !less64(rest, b, false)) {
            rest = subtract64(rest, b);
            a.x |= 1;
        }
    }
    return uvec4(a, rest);
}

float unsigned64_to_float(uvec2 a) {
    if (a.y == 0) return float(a.x);
    // Bits that are shifted out leave a trace in the last one, so that the conversion rounds only once.
    uint excess = findMSB(a.y) + 1;
    uint top = shift_right64(a, excess).x | uint(shift_left64(a, 64 - excess) != uvec2(0));
    return float(top) * uintBitsToFloat((127 + excess) << 23);
}

uvec2 float_to_unsigned64(float magnitude) {
    int exponent = int(floatBitsToUint(magnitude) >> 23) - 150;
    uvec2 mantissa = uvec2((floatBitsToUint(magnitude) & 0x7fffffu) | 0x800000u, 0);
    return exponent >= 0 ? shift_left64(mantissa, exponent) : shift_right64(mantissa, -exponent);
}
