// The less common functions, which only the wide kernels (common/wide.glsl) have. Vulkan allows its built-in versions
// large errors, leaves their special values undefined and has none for float64. So these use only arithmetic and
// square roots. They are accurate to a few units in the last place, and give C's results for zeros, infinities and
// operands outside the domain.

#ifdef DOUBLES
#include "common/polynomials64.glsl"
#else
#include "common/polynomials32.glsl"
#endif
#include "common/double_word.glsl"
#include "common/exponentials.glsl"
#include "common/trigonometry.glsl"

// Computes fmod, which is exact, or remainder, by long division of the significands.
real apply_remainder(uint op, real a, real b) {
    const Format FORMAT = Format(31 - EXPONENT_SHIFT, MANTISSA_BITS, EXPONENT_BIAS, WITH_INFINITY);
    Number dividend = unpack(FORMAT, REAL == FLOAT64 ? WORDS(a) : WORDS(a).yx);
    Number divisor = unpack(FORMAT, REAL == FLOAT64 ? WORDS(b) : WORDS(b).yx);
    bool invalid = dividend.exponent == INFINITE_EXPONENT || divisor.nan || divisor.significand.y == 0;
    real result = a;
    if (!invalid && dividend.exponent >= divisor.exponent) {
        uvec2 rest = shift_right64(dividend.significand, 1);
        for (int i = divisor.exponent; i <= dividend.exponent; i++) divide_step(rest, 0, divisor.significand);
        uvec2 bits = pack(FORMAT, scaled_integer(dividend.negative, rest, divisor.exponent - 63));
        result = FROM_WORDS(bits.x, REAL == FLOAT64 ? bits.y : bits.x);
    }
    if (op == OP_REMAINDER && dividend.negative != divisor.negative) {
        result = magnitude_key(result) == 0 ? with_sign(result, b) : result + b;
    }
    return invalid ? REAL_NAN : result;
}

real apply_rare(uint op, real a, real b) {
    if (op == OP_POWER) return power(a, b);
    if (op == OP_FMOD || op == OP_REMAINDER) return apply_remainder(op, a, b);
    real result;
    if (op >= OP_SIN && op <= OP_TAN) result = apply_circular(op, a);
    else if (op >= OP_ASIN && op <= OP_ATAN) result = apply_inverse_circular(op, a);
    else if (op == OP_LOG || op == OP_LOG1P || op >= OP_ASINH) result = apply_logarithm(op, a);
    else result = apply_exponential(op, a);
    // Most of these functions are the identity near zero, where they must keep signs and subnormals.
    bool through_zero = op != OP_EXP && op != OP_SIGMOID && op != OP_ERF && op != OP_LOG && op != OP_COS
                     && op != OP_ACOS && op != OP_COSH && op != OP_ACOSH;
    uint key = magnitude_key(a);
    return key > INFINITE || through_zero && key < uint(EXPONENT_BIAS - 60) << EXPONENT_SHIFT ? a : result;
}
