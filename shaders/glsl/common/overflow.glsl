// Tells the host that a float32 value does not fit the float16 that stands for it. The record lies in host memory, and
// a good run never touches it. runtime/errors/overflow.py reads it.
//
// Only some launches have a record, so it is the optional buffer: gpu/shaders/specialise.py moves it to OPTIONAL_BINDING.

layout(constant_id = 111) const uint OPTIONAL_BINDING = 0;
layout(binding = 31) restrict writeonly buffer Overflows { uint overflowed[2]; };

// Whether finite values stay finite, so that later kernels can find overflows of their own in the same run.
// That takes a few percent of a kernel's time, so it is set only in a model that has overflowed before.
layout(constant_id = 112) const bool SATURATES = false;

const uint IN_STORE = 0, IN_LOAD = 1;

// Orders finite floats by magnitude. The sum wraps round for infinities and NaN, which are no overflow and rank lowest.
#define MAGNITUDE_RANK(x) (floatBitsToUint(x) * 2 + 0x01000000u)

uvec2 highest_ranks = uvec2(0);

// Notes `count` values that are about to become float16, and returns what to convert.
vec4 watch_range(vec4 x, uint count, uint site) {
    uvec4 ranks = mix(uvec4(0), MAGNITUDE_RANK(x), lessThan(uvec4(0, 1, 2, 3), uvec4(count)));
    highest_ranks[site] = max(max(highest_ranks[site], max(ranks.x, ranks.y)), max(ranks.z, ranks.w));
    return SATURATES ? mix(x, clamp(x, -LARGEST_HALF, LARGEST_HALF), lessThan(abs(x), vec4(INF))) : x;
}

// A branch at each store costs a GPU 3%. So the kernel's `main` is wrapped, and each invocation reports as it ends.
void kernel();

void main() {
    kernel();
    if (OPTIONAL_BINDING == 0) return;
    if (highest_ranks[IN_STORE] > MAGNITUDE_RANK(LARGEST_HALF)) overflowed[IN_STORE] = 1;
    if (highest_ranks[IN_LOAD] > MAGNITUDE_RANK(LARGEST_HALF)) overflowed[IN_LOAD] = 1;
}

#define main kernel
