// The trigonometric functions of `real` (common/reals.glsl), and their inverses. The caller handles NaN operands.

// How many words of 1 / (2 pi) range reduction needs. They cover the significand, the bits that cancel when a number
// is as close as possible to a multiple of pi / 2, and a full-precision result after those.
const int WINDOW = REAL == FLOAT64 ? 6 : 3;

// Subtracts the nearest multiple of pi / 2 from a finite `a` above pi / 4, by Payne-Hanek range reduction. The
// significand is multiplied, as an integer, by only those bits of 1 / (2 pi) that affect the fraction of a turn.
real2 reduced_angle(real a, out uint quadrant) {
    uvec2 significand = uvec2(WORDS(a).x, WORDS(a).y % MIN_NORMAL | MIN_NORMAL);
    uint start = (WORDS(a).y >> EXPONENT_SHIFT) + 64 - EXPONENT_BIAS - MANTISSA_BITS;
    uint turn[WINDOW];  // most significant first
    uvec2 carry = uvec2(0);
    [[unroll]] for (int i = WINDOW - 1; i >= 0; i--) {
        uint at = start / 32 + i;
        uint word = TURNS_PER_RADIAN[at] << start % 32 | TURNS_PER_RADIAN[at + 1] >> 1 >> (31 - start % 32);
        uvec2 low, high = uvec2(0);
        umulExtended(word, REAL == FLOAT64 ? significand.x : significand.y, low.y, low.x);
        if (REAL == FLOAT64) umulExtended(word, significand.y, high.y, high.x);
        low = add64(low, uvec2(carry.x, 0));
        turn[i] = low.x;
        carry = add64(add64(high, uvec2(carry.y, 0)), uvec2(low.y, 0));
    }
    quadrant = (turn[0] + (1u << 29)) >> 30;
    turn[0] -= quadrant << 30;
    uint flip = uint(int(turn[0]) >> 31);

    // Four pieces, each of which `real` holds exactly, add up to the magnitude in half turns.
    const int PIECE = REAL == FLOAT64 ? 32 : 16;
    real2 sum = real2(0);
    [[unroll]] for (int i = 0; i < 4; i++) {
        uint piece = (turn[i * PIECE / 32] ^ flip) << i * PIECE % 32 >> (32 - PIECE);
        real weight = FROM_WORDS(0, uint(EXPONENT_BIAS + 1 - (i + 1) * PIECE) << EXPONENT_SHIFT);
        sum = two_sum(sum.x, real(piece) * weight) + real2(0, sum.y);
    }
    return double_word_product(sum, flip == 0 ? PI : -PI);
}

// Sin, cos and tan.
real apply_circular(uint op, real x) {
    bool finite = magnitude_key(x) < INFINITE;
    uint quadrant = 0;
    real2 r = real2(abs(x), 0);
    if (finite && r.x > 0.785) r = reduced_angle(r.x, quadrant);
    precise real z = r.x * r.x;
    precise real sine = r.x + (r.y * (1.0 - 0.5 * z) + r.x * z * sine_tail(z));
    precise real cosine = 1.0 - (0.5 * z + (r.x * r.y - z * z * cosine_tail(z)));
    if (op == OP_COS) quadrant++;
    bool swapped = quadrant % 2 == 1;
    real result = swapped ? cosine : sine;
    if (op == OP_TAN) result = RATIO(result, swapped ? sine : cosine);
    bool negate = (op == OP_TAN ? swapped : (quadrant & 2u) != 0) != (op != OP_COS && x < 0.0);
    return finite ? (negate ? -result : result) : REAL_NAN;
}

// Asin, acos and atan, each as the angle of a point in the first quadrant.
real apply_inverse_circular(uint op, real x) {
    precise real a = min(abs(x), HUGE), other = op == OP_ATAN ? 1.0 : sqrt(max((1.0 - a) * (1.0 + a), 0.0));
    real low = min(a, other), high = max(a, other);
    bool diagonal = 2.0 * low > high;
    precise real t = RATIO(diagonal ? low - high : low, diagonal ? low + high : high);
    // The angle is eighths * pi / 4 + rest.
    precise real eighths = real(diagonal), rest = t + t * (t * t) * arctangent_tail(t * t);
    if ((a > other) != (op == OP_ACOS)) {
        eighths = 2.0 - eighths;
        rest = -rest;
    }
    if (op == OP_ACOS && x < 0.0) {
        eighths = 4.0 - eighths;
        rest = -rest;
    }
    precise real angle = eighths * (0.25 * PI.x) + (rest + eighths * (0.25 * PI.y));
    return op != OP_ATAN && a > 1.0 ? REAL_NAN : op == OP_ACOS ? angle : with_sign(angle, x);
}
