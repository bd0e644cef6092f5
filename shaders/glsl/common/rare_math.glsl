// The float32 functions that only the wide kernels have.

float logarithm(float x) {
    return x > 0.0 ? (x < INF ? log(x) : x) : (x == 0.0 ? -INF : NAN);
}

float power(float a, float b) {
    if (b == 0.0 || a == 1.0) return 1.0;
    bool whole = b == floor(b);
    if (a < 0.0 && !whole) return NAN;
    float magnitude = abs(a) == 1.0 ? 1.0 : exp(b * logarithm(abs(a)));
    return a < 0.0 && fract(b * 0.5) == 0.5 ? -magnitude : magnitude;
}

float truncated_remainder(float a, float b) {
    return isinf(b) && !isinf(a) ? a : a - b * trunc(quotient(a, b));
}

float apply_rare(uint op, float a, float b, float c) {
    switch (op) {
    case OP_POWER: return power(a, b);
    case OP_FMOD: return truncated_remainder(a, b);
    case OP_REMAINDER: {
        float rest = truncated_remainder(a, b);
        return rest != 0.0 && (rest < 0.0) != (b < 0.0) ? rest + b : rest;
    }
    case OP_SIGN: return isnan(a) ? a : sign(a);
    case OP_FLOOR: return floor(a);
    case OP_CEIL: return ceil(a);
    case OP_ROUND: return roundEven(a);
    case OP_LOG: return logarithm(a);
    case OP_LOG1P: return abs(a) < 0.01 ? a * (1.0 + a * (a / 3.0 - 0.5)) : logarithm(1.0 + a);
    case OP_EXPM1: return abs(a) < 0.01 ? a * (1.0 + a * (a / 6.0 + 0.5)) : exp(a) - 1.0;
    case OP_SIN: return sin(a);
    case OP_COS: return cos(a);
    case OP_TAN: return tan(a);
    case OP_ASIN: return asin(a);
    case OP_ACOS: return acos(a);
    case OP_ATAN: return atan(a);
    case OP_SINH: return sinh(a);
    case OP_COSH: return cosh(a);
    case OP_ASINH: return asinh(a);
    case OP_ACOSH: return acosh(a);
    case OP_ATANH: return atanh(a);
    case OP_ISNAN: return float(isnan(a));
    case OP_ISINF: return float(isinf(a));
    default: return apply_float(op, a, b, c);
    }
}
