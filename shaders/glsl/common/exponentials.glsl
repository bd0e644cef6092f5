// Exponentials, logarithms, powers and hyperbolic functions of the type `real` (common/reals.glsl).
// The caller handles NaN operands, except for `power`.

// Above this magnitude, x + 1 rounds to x, and x * x + 1 to x * x.
const real HUGE = 1e18;

// Returns x * 2^n. It multiplies in two steps, so n may be twice as large as an exponent of `real`.
real scale(real x, int n) {
    int first = n >> 1;
    precise real result = x * FROM_WORDS(0, uint(first + EXPONENT_BIAS) << EXPONENT_SHIFT)
                            * FROM_WORDS(0, uint(n - first + EXPONENT_BIAS) << EXPONENT_SHIFT);
    return result;
}

// Returns m, for which exp(x) = (1 + m.x + m.y) * 2^n.
real2 reduced_exponential(real2 x, out int n) {
    const real LIMIT = EXPONENT_BIAS;  // past overflow and underflow, but within the range that `scale` accepts
    if (abs(x.x) > LIMIT) x = real2(clamp(x.x, -LIMIT, LIMIT), 0);
    precise real steps = floor(x.x * 1.44269504 + 0.5), high = x.x - steps * LN2.x, low = x.y - steps * LN2.y;
    n = int(steps);
    real2 r = two_sum(high, low);
    return real2(r.x, r.y + r.x * (r.y + r.x * exp_tail(r.x)));
}

real one_plus(real2 m) {
    precise real sum = 1.0 + m.x, result = sum + ((1.0 - sum) + m.x + m.y);
    return result;
}

// Exp, expm1, sinh and cosh. With DOUBLES also tanh, sigmoid and erf.
real apply_exponential(uint op, real x) {
    real a = abs(x), exponent = op == OP_EXP || op == OP_EXPM1 ? x : a;
#ifdef DOUBLES
    if (op == OP_TANH) exponent = 2.0 * min(a, 30.0);
    if (op == OP_SIGMOID) exponent = -a;
    if (op == OP_ERF) exponent = -a * a;
#endif
    int n;
    real2 m = reduced_exponential(real2(exponent, 0), n);
    // Sinh and cosh compute exp(x) / 2 directly, which is still finite just after exp(x) has overflowed.
    real whole = scale(one_plus(m), op == OP_SINH || op == OP_COSH ? n - 1 : n);
    real power = FROM_WORDS(0, uint(clamp(n, -60, 60) + EXPONENT_BIAS) << EXPONENT_SHIFT);
    precise real less_one = abs(n) > 60 ? whole - 1.0 : (power - 1.0) + m.x * power + m.y * power;
    precise real result = op == OP_EXPM1 ? less_one : whole;
    if (op == OP_SINH || op == OP_COSH) {
        real part = op == OP_SINH ? RATIO(less_one, less_one + 1.0) : 0.25 / whole;
        if (a < 20.0) result = op == OP_SINH ? 0.5 * (less_one + part) : whole + part;
    }
#ifdef DOUBLES
    if (op == OP_TANH) result = a > 20.0 ? 1.0 : less_one / (less_one + 2.0);
    if (op == OP_SIGMOID) result = (x < 0.0 ? whole : 1.0) / (1.0 + whole);
    if (op == OP_ERF && a < 1.0) result = a * (1.0 + erf_near(a * a));
    if (op == OP_ERF && a >= 1.0) result = 1.0 - whole * erf_far(2.0 / (min(a, 6.0) + 2.0) - 0.5);
#endif
    return op == OP_SINH || op == OP_TANH || op == OP_ERF ? with_sign(result, x) : result;
}

// Returns f, for which |x| = (1 + f) * 2^n and 1 + f is within a factor of sqrt(2) from one.
real reduced_argument(real x, out int n) {
    uvec2 words = WORDS(x) & uvec2(~0u, ~SIGN_BIT);
    n = 0;
    if (words.y < MIN_NORMAL) {
        real whole = REAL == FLOAT64 ? real(words.y) * 4294967296.0 + real(words.x) : real(words.y);
        words = WORDS(whole);
        n = 1 - EXPONENT_BIAS - MANTISSA_BITS;
    }
    const uint ROOT_OF_HALF = uint(EXPONENT_BIAS - 1) << EXPONENT_SHIFT | 0x3504f3u >> (23 - EXPONENT_SHIFT);
    int steps = int(words.y - ROOT_OF_HALF) >> EXPONENT_SHIFT;
    n += steps;
    precise real f = FROM_WORDS(words.x, words.y - (uint(steps) << EXPONENT_SHIFT)) - 1.0;
    return f;
}

// Log, log1p, asinh, acosh and atanh.
real apply_logarithm(uint op, real x) {
    bool odd = op == OP_ASINH || op == OP_ATANH, doubled = (op == OP_ASINH || op == OP_ACOSH) && abs(x) > HUGE;
    precise real a = odd ? abs(x) : x, excess = a;  // the argument of the logarithm, minus one (except for OP_LOG)
    if (op == OP_ASINH && !doubled) excess = a + a * a / (1.0 + sqrt(1.0 + a * a));
    if (op == OP_ACOSH && !doubled) excess = (a - 1.0) + sqrt((a - 1.0) * (a + 1.0));
    if (op == OP_ATANH) excess = 2.0 * RATIO(a, 1.0 - a);
    real2 u = op == OP_LOG || excess > HUGE ? real2(excess, 0) : two_sum(1.0, excess);

    // log(1 + f) = 2 atanh(s), arranged so that the error of the division is scaled down by f.
    int n;
    precise real f = reduced_argument(u.x, n), s = f / (2.0 + f), z = s * s, steps = real(n + int(doubled));
    precise real lost = u.y == 0.0 ? 0.0 : u.y / u.x;
    precise real small = steps * LN2.y + lost - s * (f - z * (TWO_THIRDS.x + z * log_tail(z)));
    precise real result = (steps * LN2.x + (f + small)) * (op == OP_ATANH ? 0.5 : 1.0);

    uint key = magnitude_key(u.x);
    if (key >= INFINITE || op == OP_ATANH && a == 1.0) result = REAL_INF;
    if (key == 0) result = -REAL_INF;
    bool outside = op == OP_LOG ? has_minus(x) && key > 0 : op == OP_LOG1P ? x < -1.0
                 : op == OP_ACOSH ? x < 1.0 : op == OP_ATANH && a > 1.0;
    return outside ? REAL_NAN : odd ? with_sign(result, x) : result;
}

// Returns log |x| in double-word precision, because `power` multiplies its error by up to the largest exponent.
real2 double_word_logarithm(real x) {
    int n;
    real f = reduced_argument(x, n);
    real2 divisor = two_sum(2.0, f), s = real2(f / divisor.x, 0), back = double_word_product(s, divisor);
    precise real residue = (f - back.x) - back.y;
    s.y = residue / divisor.x;
    real2 z = double_word_product(s, s);
    real2 series = double_word_product(z, two_sum(TWO_THIRDS.x, TWO_THIRDS.y + (z.x + z.y) * log_tail(z.x)));
    real2 fraction = double_word_product(s, two_sum(2.0, series.x) + real2(0, series.y));
    real2 sum = two_sum(real(n) * LN2.x, fraction.x);
    return two_sum(sum.x, sum.y + fraction.y + real(n) * LN2.y);
}

// Follows C's pow, including for NaN. The error before the last rounding is far below half a unit in the last place,
// so a result that the type can represent is exact.
real power(real a, real b) {
    uint a_key = magnitude_key(a), b_key = magnitude_key(b);
    real exponent = clamp(without_subnormal(b), -100.0 * HUGE, 100.0 * HUGE);
    int n;
    real fraction = one_plus(reduced_exponential(double_word_product(double_word_logarithm(a), real2(exponent, 0)), n));
    real result = scale(fraction, n);
    bool extreme = a_key == 0 || a_key == INFINITE, negative = has_minus(a);
    if (extreme) result = (a_key == 0) == (exponent < 0.0) ? REAL_INF : 0.0;
    bool whole = floor(exponent) == exponent;
    if (whole && 2.0 * floor(0.5 * exponent) != exponent) result = with_sign(result, a);
    if (negative && !whole && !extreme || max(a_key, b_key) > INFINITE) result = REAL_NAN;
    return b_key == 0 || WORDS(a) == WORDS(real(1)) ? 1.0 : result;
}
