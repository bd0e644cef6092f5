// Constants and polynomials for common/rare_math.glsl in float32. The polynomials interpolate at Chebyshev nodes.

// The first part of LN2 has 16 bits, so that its product with any exponent is exact.
const real2 LN2 = real2(0.69314575, 1.4286068e-06);
const real2 PI = real2(3.1415927, -8.742278e-08);
const real2 TWO_THIRDS = real2(0.6666667, -1.9868216e-08);

// The bits of 1 / (2 pi), after two words of zeros.
const uint TURNS_PER_RADIAN[] = uint[](
    0x00000000u, 0x00000000u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u, 0x7d4d3770u, 0x36d8a566u, 0x4f10e410u,
    0x7f9458eau
);

// (exp(x) - 1 - x) / x^2 for |x| <= ln(2) / 2
real exp_tail(real x) {
    real p = 0.00019891017;
    p = ((p * x + 0.0013933674) * x + 0.0083333105) * x + 0.041666463;
    return (p * x + 0.16666667) * x + 0.5;
}

// (2 atanh(s) / s - 2 - 2 x / 3) / x^2 for x = s^2 <= 0.0295
real log_tail(real x) {
    real p = 0.23049964;
    return (p * x + 0.28562197) * x + 0.40000015;
}

// (sin(r) / r - 1) / x for x = r^2 <= (pi / 4)^2
real sine_tail(real x) {
    real p = 2.724985e-06;
    return ((p * x - 0.00019840086) * x + 0.008333332) * x - 0.16666667;
}

// (cos(r) - 1 + x / 2) / x^2 for the same x
real cosine_tail(real x) {
    real p = 2.454788e-05;
    return (p * x - 0.0013888302) * x + 0.041666664;
}

// (atan(t) / t - 1) / x for x = t^2 <= 1 / 4
real arctangent_tail(real x) {
    real p = 0.04225686;
    p = ((p * x - 0.08235506) * x + 0.110068806) * x - 0.142798;
    return (p * x + 0.19999875) * x - 0.33333334;
}
