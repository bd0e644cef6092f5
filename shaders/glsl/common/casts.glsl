// Casts between dtypes, on the wide values of common/wide.glsl. Floats truncate to integers, and integers wrap.

// Handles every pair of dtypes except two integer types. Returns an integer that the caller must still wrap into its
// dtype's range, or a float's bits as they are stored.
#ifdef ALL_CASTS
uvec2 convert_any(uint from, uint to, uvec2 value) {
    bool negative = is_signed(from) && is_negative64(value);
    Number number = is_integer(from) ? scaled_integer(negative, negate64_if(negative, value), 0)
                                     : unpack(format_of(is_single(from) ? FLOAT32 : from), value);
    if (to == BOOL) return wide_bool(number.nan || number.significand.y != 0);
    if (!is_integer(to)) return pack(format_of(to), number);
    return negate64_if(number.negative, shift_right64(number.significand, 63 - number.exponent));
}
#endif

// A shorter convert_any, for integers, float32, float16 and bfloat16 only. Integers pass through float32.
uvec2 convert_common(uint from, uint to, uvec2 value) {
    if (is_integer(to)) {
        uvec2 significand = uvec2(0, value.x << 8 | 0x80000000u);
        uvec2 magnitude = shift_right64(significand, 190 - (value.x >> 23 & 0xffu));
        return to == BOOL ? wide_bool(value.x << 1 != 0) : negate64_if(int(value.x) < 0, magnitude);
    }
    float x = uintBitsToFloat(value.x);
    if (is_integer(from)) x = float(int(value.x));
    if (from == UINT32 || from == INT64 || from == UINT64) {
        bool negative = from == INT64 && is_negative64(value);
        uvec2 magnitude = negate64_if(negative, value);
        // The lowest bit is set if any shifted-out bit was (a sticky bit), so that the conversion rounds only once.
        // The conversion is from a signed integer, because SwiftShader's unsigned conversion itself rounds twice.
        uint excess = findMSB(magnitude.y) + 1 + uint(magnitude.y != 0 || int(magnitude.x) < 0);
        uint top = shift_right64(magnitude, excess).x | uint(shift_left64(magnitude, 64 - excess) != uvec2(0));
        x = float(int(top)) * uintBitsToFloat((negative ? 0x80000000u : 0) | (127 + excess) << 23);
    }
    return uvec2(encode_float(to, x), 0);
}

uvec2 convert(uint from, uint to, uvec2 value) {
    if (is_integer(from) && is_integer(to)) return to == BOOL ? wide_bool(value != uvec2(0)) : value;
#ifdef ALL_CASTS
    return convert_any(from, to, value);
#else
    return convert_common(from, to, value);
#endif
}
