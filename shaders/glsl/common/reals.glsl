// Defines the type `real`, so that a function can be written once: it is float64 with DOUBLES, and float32 otherwise.
// Tests for special values read the bits, since drivers may flush subnormals and assume that there is no NaN.

#ifdef DOUBLES
#define real double
#define real2 dvec2
const uint REAL = FLOAT64;
const int EXPONENT_SHIFT = 20, EXPONENT_BIAS = 1023, MANTISSA_BITS = 52;
// The word with the sign and the exponent is y.
#define WORDS(x) unpackDouble2x32(x)
#define FROM_WORDS(low, high) packDouble2x32(uvec2(low, high))
#define RATIO(a, b) ((a) / (b))
#else
#define real float
#define real2 vec2
const uint REAL = FLOAT32;
const int EXPONENT_SHIFT = 23, EXPONENT_BIAS = 127, MANTISSA_BITS = 23;
#define WORDS(x) uvec2(0, floatBitsToUint(x))
#define FROM_WORDS(low, high) uintBitsToFloat(high)
#define RATIO(a, b) quotient(a, b)
#endif

const uint SIGN_BIT = 0x80000000u, MIN_NORMAL = 1u << EXPONENT_SHIFT, INFINITE = SIGN_BIT - MIN_NORMAL;
#define REAL_INF FROM_WORDS(0, INFINITE)
#define REAL_NAN FROM_WORDS(0, INFINITE | MIN_NORMAL / 2)

// A key that classifies `x` by magnitude: 0 for zeros, INFINITE for infinities, and more than that for NaN.
// It is the high word without its sign, with the lowest bit set if the low word is not zero.
uint magnitude_key(real x) { return WORDS(x).y & ~SIGN_BIT | uint(WORDS(x).x != 0); }
bool has_minus(real x) { return WORDS(x).y >= SIGN_BIT; }
real with_sign(real x, real sign_source) {
    return FROM_WORDS(WORDS(x).x, WORDS(x).y & ~SIGN_BIT | WORDS(sign_source).y & SIGN_BIT);
}

// Replaces a subnormal by a tiny normal number of the same sign, which a driver cannot flush to zero.
// Use it only where the exact magnitude does not matter.
real without_subnormal(real x) {
    return FROM_WORDS(WORDS(x).x, WORDS(x).y | mix(0u, MIN_NORMAL, magnitude_key(x) - 1 < MIN_NORMAL - 1));
}

// Sign, floor, ceil and round.
real apply_rounding(uint op, real x) {
    real safe = without_subnormal(x), result = real(1);
    if (op == OP_FLOOR) result = floor(safe);
    if (op == OP_CEIL) result = ceil(safe);
#ifdef DOUBLES
    // Lavapipe's roundEven truncates a float64.
    precise real below = floor(abs(x)), excess = abs(x) - below;
    if (op == OP_ROUND) result = below + real(excess > 0.5 || excess == 0.5 && 2.0 * floor(0.5 * below) != below);
#else
    if (op == OP_ROUND) result = roundEven(x);
#endif
    uint key = magnitude_key(x);
    return key > INFINITE ? x : op == OP_SIGN && key == 0 ? real(0) : with_sign(result, x);
}

#ifdef DOUBLES
// Add, multiply, minimum or maximum.
double combine_doubles(uint op, double a, double b) {
    precise double result = op == OP_ADD ? a + b : a * b;
    if (op == OP_MINIMUM || op == OP_MAXIMUM) result = (op == OP_MINIMUM ? a < b : a > b) || isnan(a) ? a : b;
    return result;
}

// The float64 counterpart of apply_float. Exp, tanh, sigmoid and erf are in common/rare_math.glsl instead.
double apply_double(uint op, double a, double b) {
    precise double result;
    switch (op) {
    case OP_SUBTRACT: result = a + FROM_WORDS(WORDS(b).x, WORDS(b).y ^ OPAQUE_SIGN_BIT); break;
    case OP_DIVIDE: result = a / b; break;
    case OP_NEGATIVE: result = FROM_WORDS(WORDS(a).x, WORDS(a).y ^ OPAQUE_SIGN_BIT); break;
    case OP_ABSOLUTE: result = FROM_WORDS(WORDS(a).x, WORDS(a).y & ~SIGN_BIT); break;
    case OP_SQRT: result = sqrt(a); break;
    case OP_EQUAL: result = double(a == b); break;
    case OP_LESS: result = double(a < b); break;
    case OP_LESS_EQUAL: result = double(a <= b); break;
    default: result = combine_doubles(op, a, b);
    }
    return result;
}
#endif
