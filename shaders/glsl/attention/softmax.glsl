// The steps of a running softmax that every attention kernel takes.

layout(constant_id = 8) const bool GUARDED = false;  // weights that are NaN count as zero

// What scores are measured from. While a row has met only -inf, that must not be its maximum.
vec4 origin(vec4 maximum) { return mix(maximum, vec4(0), equal(maximum, vec4(-INF))); }
float origin(float maximum) { return maximum == -INF ? 0.0 : maximum; }

// No weight is above one, so an infinite total is a driver's exp(NaN).
bool spoilt(float total) { return isnan(total) || isinf(total); }

// Zero times x, which compilers would take to be zero even for an infinity or a NaN.
vec4 times_zero(vec4 x) { return mix(vec4(0), vec4(NAN), equal(floatBitsToUint(x) & 0x7f800000u, uvec4(0x7f800000u))); }

// If GUARDED and the total is spoilt, `sum` must be the one with weights of zero.
vec4 weighted_mean(vec4 sum, float total) {
    if (GUARDED && (total == 0.0 || spoilt(total))) return sum;
    return sum / total;
}
