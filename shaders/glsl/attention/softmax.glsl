// The steps of a running softmax that every attention kernel takes.

layout(constant_id = 8) const bool GUARDED = false;  // a query whose weights are NaN gets zeros

// What scores are measured from. While a row has met only -inf, that must not be its maximum.
vec4 origin(vec4 maximum) { return mix(maximum, vec4(0), equal(maximum, vec4(-INF))); }
float origin(float maximum) { return maximum == -INF ? 0.0 : maximum; }

vec4 weighted_mean(vec4 sum, float total) {
    // No weight is above one, so an infinite total is a driver's exp(NaN).
    if (GUARDED && (total == 0.0 || isnan(total) || isinf(total))) return vec4(0);
    return sum / total;
}
