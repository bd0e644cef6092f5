// 64-bit integers as pairs of words, low word first. Signed ones are in two's complement.

uvec2 widen_signed(uint x) { return uvec2(x, uint(int(x) >> 31)); }
bool is_negative64(uvec2 a) { return int(a.y) < 0; }

uvec2 add64(uvec2 a, uvec2 b) {
    uint low = a.x + b.x;
    return uvec2(low, a.y + b.y + uint(low < a.x));
}

uvec2 subtract64(uvec2 a, uvec2 b) { return uvec2(a.x - b.x, a.y - b.y - uint(a.x < b.x)); }
uvec2 negate64_if(bool negate, uvec2 a) { return mix(a, uvec2(-a.x, -a.y - uint(a.x != 0)), bvec2(negate)); }

uvec2 multiply64(uvec2 a, uvec2 b) {
    uint high, low;
    umulExtended(a.x, b.x, high, low);
    return uvec2(low, high + a.x * b.y + a.y * b.x);
}

bool less64(uvec2 a, uvec2 b, bool is_signed) {
    return mix(mix(a.y < b.y, int(a.y) < int(b.y), is_signed), a.x < b.x, a.y == b.y);
}

// Both shifts fill with zeros, and take any count.
uvec2 shift_left64(uvec2 a, uint n) {
    uvec2 moved = a << (n & 31u) | uvec2(0, a.x >> 1 >> (~n & 31u));
    return mix(mix(moved, uvec2(0, moved.x), bvec2(n >= 32)), uvec2(0), bvec2(n >= 64));
}

uvec2 shift_right64(uvec2 a, uint n) {
    uvec2 moved = a >> (n & 31u) | uvec2(a.y << 1 << (~n & 31u), 0);
    return mix(mix(moved, uvec2(moved.y, 0), bvec2(n >= 32)), uvec2(0), bvec2(n >= 64));
}

// One step of long division: shifts `bit` into the remainder `rest`, and subtracts `divisor` if it fits.
bool divide_step(inout uvec2 rest, uint bit, uvec2 divisor) {
    bool carry = is_negative64(rest);
    rest = rest << 1 | uvec2(bit, rest.x >> 31);
    bool fits = !less64(rest, divisor, false) || carry;
    if (fits) rest = subtract64(rest, divisor);
    return fits;
}

// The unsigned quotient in xy and the remainder in zw.
uvec4 divide64(uvec2 a, uvec2 b) {
    uvec2 rest = uvec2(0);
    [[dont_unroll]] for (uint bit = 0; bit < 64; bit++) {
        a = a << 1 | uvec2(divide_step(rest, a.y >> 31, b), a.x >> 31);
    }
    return uvec4(a, rest);
}
