// Tells the host when a float32 value overflows as it is converted to float16. The overflow record lies in host
// memory, and a run without overflows never accesses it. vkinfer/runtime/errors/overflow.py reads it.
//
// Only some launches have a record. It is declared at binding 31, and vkinfer/gpu/shaders/specialise.py renumbers it
// to OPTIONAL_BINDING, which is zero in a launch that has none.

layout(constant_id = 111) const uint OPTIONAL_BINDING = 0;
layout(binding = 31) restrict writeonly buffer Overflows { uint overflowed[2]; };

// Whether overflowing values are clamped to the largest float16, so that later kernels can still detect their own
// overflows in the same run. Clamping takes a few percent of a kernel's time, so it is on only for a model that has
// overflowed before.
layout(constant_id = 112) const bool SATURATES = false;

// Where a conversion happened: in storing a result, or in loading an operand of a cooperative matrix.
const uint IN_STORE = 0, IN_LOAD = 1;

// A key that orders finite floats by magnitude. Infinities and NaN do not count as overflows: for them the addition
// wraps round, which gives them the lowest keys.
#define OVERFLOW_KEY(x) (floatBitsToUint(x) * 2 + 0x01000000u)

uvec2 largest_keys = uvec2(0);

// Tracks the largest of `count` values that are about to become float16, and returns the values to convert.
vec4 track_overflow(vec4 x, uint count, uint site) {
    uvec4 keys = mix(uvec4(0), OVERFLOW_KEY(x), lessThan(uvec4(0, 1, 2, 3), uvec4(count)));
    largest_keys[site] = max(max(largest_keys[site], max(keys.x, keys.y)), max(keys.z, keys.w));
    return SATURATES ? mix(x, clamp(x, -LARGEST_HALF, LARGEST_HALF), lessThan(abs(x), vec4(INF))) : x;
}

// A branch at each store would cost a GPU 3%. Instead the macro below renames the kernel's `main` to `kernel`, and
// the real `main` reports once for each invocation, after the kernel has returned.
void kernel();

void main() {
    kernel();
    if (OPTIONAL_BINDING == 0) return;
    if (largest_keys[IN_STORE] > OVERFLOW_KEY(LARGEST_HALF)) overflowed[IN_STORE] = 1;
    if (largest_keys[IN_LOAD] > OVERFLOW_KEY(LARGEST_HALF)) overflowed[IN_LOAD] = 1;
}

#define main kernel
