// Constants and polynomials for common/rare_math.glsl in float64. The polynomials interpolate at Chebyshev nodes.

// The first part of LN2 has 40 bits, so that its product with any exponent is exact.
const real2 LN2 = real2(0.6931471805592082LF, 7.371002565167799e-13LF);
const real2 PI = real2(3.141592653589793LF, 1.2246467991473532e-16LF);
const real2 TWO_THIRDS = real2(0.6666666666666666LF, 3.700743415417188e-17LF);

// The bits of 1 / (2 pi), after two words of zeros.
const uint TURNS_PER_RADIAN[] = uint[](
    0x00000000u, 0x00000000u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u, 0x7d4d3770u, 0x36d8a566u, 0x4f10e410u,
    0x7f9458eau, 0xf7aef158u, 0x6dc91b8eu, 0x909374b8u, 0x01924bbau, 0x82746487u, 0x3f877ac7u, 0x2c4a69cfu,
    0xba208d7du, 0x4baed121u, 0x3a671c09u, 0xad17df90u, 0x4e64758eu, 0x60d4ce7du, 0x272117e2u, 0xef7e4a0eu,
    0xc7fe25ffu, 0xf7816603u, 0xfbcbc462u, 0xd6829b47u, 0xdb4d9fb3u, 0xc9f2c26du, 0xd3d18fd9u, 0xa797fa8bu,
    0x5d49eeb1u, 0xfaf97c5eu, 0xcf41ce7du, 0xe294a4bau, 0x9afed7ecu, 0x47e35742u, 0x1580cc11u, 0xbf1edaeau
);

// (exp(x) - 1 - x) / x^2 for |x| <= ln(2) / 2
real exp_tail(real x) {
    real p = 2.0914707069612355e-09LF;
    p = ((p * x + 2.510524515390137e-08LF) * x + 2.7557273594799413e-07LF) * x + 2.755725533255441e-06LF;
    p = ((p * x + 2.480158732558584e-05LF) * x + 0.00019841269874873975LF) * x + 0.0013888888888883737LF;
    p = ((p * x + 0.00833333333332612LF) * x + 0.04166666666666667LF) * x + 0.1666666666666667LF;
    return p * x + 0.5LF;
}

// (2 atanh(s) / s - 2 - 2 x / 3) / x^2 for x = s^2 <= 0.0295
real log_tail(real x) {
    real p = 0.11725771221811145LF;
    p = ((p * x + 0.11705988156500907LF) * x + 0.13334813971292003LF) * x + 0.15384594791762352LF;
    p = ((p * x + 0.1818181833699257LF) * x + 0.2222222222164882LF) * x + 0.2857142857142938LF;
    return p * x + 0.4LF;
}

// (sin(r) / r - 1) / x for x = r^2 <= (pi / 4)^2
real sine_tail(real x) {
    real p = -7.586682497157786e-13LF;
    p = ((p * x + 1.6058531370931902e-10LF) * x - 2.505210623088241e-08LF) * x + 2.755731921933466e-06LF;
    return ((p * x - 0.0001984126984126506LF) * x + 0.008333333333333331LF) * x - 0.16666666666666666LF;
}

// (cos(r) - 1 + x / 2) / x^2 for the same x
real cosine_tail(real x) {
    real p = -1.1382611119025631e-11LF;
    p = ((p * x + 2.087614597263508e-09LF) * x - 2.755731727031051e-07LF) * x + 2.480158729876295e-05LF;
    return (p * x - 0.0013888888888887395LF) * x + 0.041666666666666664LF;
}

// (atan(t) / t - 1) / x for x = t^2 <= 1 / 4
real arctangent_tail(real x) {
    real p = -0.009215792047089858LF;
    p = ((p * x + 0.025006503566489507LF) * x - 0.03806653672057366LF) * x + 0.04628024868570153LF;
    p = ((p * x - 0.05240099507994713LF) * x + 0.05879578429582425LF) * x - 0.06666435677235948LF;
    p = ((p * x + 0.07692294712540285LF) * x - 0.09090908620322523LF) * x + 0.11111111100917376LF;
    return ((p * x - 0.14285714285599188LF) * x + 0.19999999999999488LF) * x - 0.3333333333333333LF;
}

// erf(t) / t - 1 for x = t^2 <= 1
real erf_near(real x) {
    real p = 5.957176147748911e-11LF;
    p = ((p * x - 1.1372848856791674e-09LF) * x + 1.4659775274047436e-08LF) * x - 1.6350312701054695e-07LF;
    p = ((p * x + 1.6461000484121368e-06LF) * x - 1.4925595266831182e-05LF) * x + 0.0001205533111164271LF;
    p = ((p * x - 0.000854832698083379LF) * x + 0.0052239776248180145LF) * x - 0.026866170645076792LF;
    return ((p * x + 0.11283791670954879LF) * x - 0.3761263890318375LF) * x + 0.1283791670955126LF;
}

// erfc(t) exp(t^2) for x = 2 / (t + 2) - 1 / 2 and 1 <= t <= 6
real erf_far(real x) {
    real p = 0.007301134995856921LF;
    p = ((p * x + 0.0679330149706709LF) * x - 0.015232429157821659LF) * x - 0.05802532482710367LF;
    p = ((p * x + 0.05660821057927752LF) * x + 0.028221801222838593LF) * x - 0.0892747635571545LF;
    p = ((p * x + 0.01114947932113378LF) * x + 0.12569307026868115LF) * x - 0.05421715986825813LF;
    p = ((p * x - 0.2239187756544184LF) * x + 0.059726278426503174LF) * x + 0.6318286481257015LF;
    return ((p * x + 0.9666327769699505LF) * x + 0.854371694827917LF) * x + 0.2553956763105057LF;
}
