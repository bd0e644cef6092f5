// Double-word arithmetic: a real2 holds a number of twice the precision of `real`, as the sum x + y of a rounded value
// and its error. Nothing here relies on a fused multiply-add. `precise` stops compilers from simplifying the error
// terms to zero.

real2 two_sum(real a, real b) {
    precise real sum = a + b, part = sum - a, error = (a - (sum - part)) + (b - part);
    return real2(sum, error);
}

// Keeps the upper half of the significand, so that products of halves are exact.
#ifdef DOUBLES
#define UPPER_HALF(a) FROM_WORDS(WORDS(a).x & 0xf8000000u, WORDS(a).y)
#else
#define UPPER_HALF(a) FROM_WORDS(0, WORDS(a).y & 0xfffff000u)
#endif

real2 double_word_product(real2 a, real2 b) {
    precise real a_high = UPPER_HALF(a.x), a_low = a.x - a_high, b_high = UPPER_HALF(b.x), b_low = b.x - b_high;
    precise real product = a.x * b.x;
    precise real error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low;
    return real2(product, error + (a.x * b.y + a.y * b.x));
}
