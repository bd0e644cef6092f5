// Software floating point: unpacks and packs floats of any format with integer arithmetic alone. A conversion made
// this way rounds once, keeps subnormals where a device would flush them, and needs no device feature.
// Results agree with ml_dtypes bit for bit.

// The value is significand * 2^(exponent - 63). The significand's top bit is set unless the value is zero.
struct Number { bool negative, nan; int exponent; uvec2 significand; };
const int INFINITE_EXPONENT = 4096;

// How a format encodes infinity and NaN.
const int WITH_INFINITY = 0;  // as in IEEE 754
const int LAST_IS_NAN = 1;    // no infinity; the largest magnitude is NaN
const int NO_MINUS_ZERO = 2;  // no infinity; the bits of minus zero are NaN
const int ALL_FINITE = 3;

struct Format { int exponent_bits, mantissa_bits, bias, kind; };

Format format_of(uint dtype) {
    Format format = Format(8, 23, 127, WITH_INFINITY);
    switch (dtype) {
    case FLOAT16: format = Format(5, 10, 15, WITH_INFINITY); break;
    case BFLOAT16: format = Format(8, 7, 127, WITH_INFINITY); break;
    case FLOAT64: format = Format(11, 52, 1023, WITH_INFINITY); break;
    case FLOAT8_E4M3FN: format = Format(4, 3, 7, LAST_IS_NAN); break;
    case FLOAT8_E4M3FNUZ: format = Format(4, 3, 8, NO_MINUS_ZERO); break;
    case FLOAT8_E5M2: format = Format(5, 2, 15, WITH_INFINITY); break;
    case FLOAT8_E5M2FNUZ: format = Format(5, 2, 16, NO_MINUS_ZERO); break;
    case FLOAT8_E8M0FNU: format = Format(8, 0, 127, LAST_IS_NAN); break;
    case FLOAT6_E2M3FN: format = Format(2, 3, 1, ALL_FINITE); break;
    case FLOAT6_E3M2FN: format = Format(3, 2, 3, ALL_FINITE); break;
    case FLOAT4_E2M1FN: format = Format(2, 1, 1, ALL_FINITE); break;
    }
    return format;
}

// The number `whole` * 2^`scale`.
Number scaled_integer(bool negative, uvec2 whole, int scale) {
    int top = whole.y != 0 ? findMSB(whole.y) + 32 : findMSB(whole.x);
    return Number(negative, false, top < 0 ? -INFINITE_EXPONENT : top + scale, shift_left64(whole, 63 - top));
}

Number unpack(Format format, uvec2 bits) {
    // The sign and the exponent lie in one word. A format without a mantissa has no sign, zero or subnormals.
    bool two_words = format.mantissa_bits > 32, only_powers = format.mantissa_bits == 0;
    uint top = two_words ? bits.y : bits.x, unit = 1u << format.mantissa_bits % 32;
    uint sign = unit << format.exponent_bits, magnitude = top & (sign - 1), field = magnitude / unit;
    uvec2 whole = uvec2(magnitude % unit, 0);
    bool no_fraction = whole.x == 0 && (!two_words || bits.x == 0), normal = field > 0 || only_powers;
    if (normal) whole.x |= unit;
    if (two_words) whole = uvec2(bits.x, whole.x);
    int scale = (normal ? int(field) : 1) - format.bias - format.mantissa_bits;
    Number number = scaled_integer((top & sign) != 0, whole, scale);
    if (format.kind == WITH_INFINITY && magnitude >= sign - unit) {
        number.exponent = INFINITE_EXPONENT;
        number.nan = !no_fraction;
    }
    if (format.kind == LAST_IS_NAN) number.nan = magnitude == sign - 1;
    if (format.kind == NO_MINUS_ZERO) number.nan = top == sign;
    return number;
}

// Rounds to nearest even. A value that is too large becomes infinity. In a format without infinity it becomes NaN,
// and in a format without either it becomes the largest value.
uvec2 pack(Format format, Number number) {
    bool two_words = format.mantissa_bits > 32;
    uint unit = 1u << format.mantissa_bits % 32, sign = unit << format.exponent_bits;
    int field = min(number.exponent + format.bias, 1 << format.exponent_bits);
    uint dropped = 63 - format.mantissa_bits + max(1 - field, 0);
    uvec2 kept = shift_right64(number.significand, dropped), rest = shift_left64(number.significand, 64 - dropped);
    bool up = is_negative64(rest) && (rest.x | rest.y << 1 | kept.x & 1u) != 0;
    kept = add64(kept, uvec2(up, 0));
    // The significand's leading bit adds the last one to the exponent field.
    uint top = (two_words ? kept.y : kept.x) + max(field - 1, 0) * unit;
    uint limit = format.kind == WITH_INFINITY ? sign - unit : format.kind == NO_MINUS_ZERO ? sign : sign - 1;
    if (top >= limit || number.nan) {
        top = format.kind == WITH_INFINITY && number.nan ? limit + unit / 2 : limit;
        kept.x = 0;
    }
    if (number.negative && (format.kind != NO_MINUS_ZERO || top != 0)) top |= sign;
    if (format.kind == ALL_FINITE && number.nan) top = number.negative ? 0 : sign;
    if (format.mantissa_bits == 0) {
        bool invalid = number.negative || number.nan || number.significand.y == 0;
        top = invalid ? limit : clamp(field + int(number.significand.y >> 30 & 1u), 0, int(limit));
    }
    return two_words ? uvec2(kept.x, top) : uvec2(top, 0);
}
