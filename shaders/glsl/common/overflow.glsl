// Tells the host that a float32 value does not fit the float16 that stands for it. The record lies in host memory, and
// a good run never touches it. runtime/overflow.py reads it.
//
// Only some launches have a record, so it is the optional buffer: gpu/specialise.py moves it to OPTIONAL_BINDING.

layout(constant_id = 111) const uint OPTIONAL_BINDING = 0;
layout(binding = 31) restrict writeonly buffer Overflows { uint overflowed[2]; };

const uint IN_STORE = 0, IN_LOAD = 1;

// Limits `count` values to the range of float16, and reports any finite one that was outside it. Leaving no infinity
// lets later kernels find their own overflows in the same run.
vec4 saturate(vec4 x, uint count, uint site) {
    [[dont_flatten]] if (any(greaterThan(abs(x), vec4(LARGEST_HALF)))) {
        vec4 limited = mix(x, clamp(x, -LARGEST_HALF, LARGEST_HALF), lessThan(abs(x), vec4(INF)));
        bvec4 lost = mix(bvec4(false), lessThan(abs(limited), abs(x)), lessThan(uvec4(0, 1, 2, 3), uvec4(count)));
        if (OPTIONAL_BINDING != 0) {
            if (any(lost)) overflowed[site] = 1;
        }
        x = limited;
    }
    return x;
}
