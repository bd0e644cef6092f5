// The rows of a matmul's left operand A (slot 0). If SPATIAL is not zero, a row is the window of one output pixel of a
// convolution, and K runs over the window's taps with the channels innermost.
//
// The including shader has SPATIAL, and these parameters: `a_k_pitch`, the divisors `channels`, `window_widths` and
// `window_heights`, and `space`, `pitches` and `dilations`, which each list the width, the height and the depth.

// A vectorised operand is addressed in chunks, so that a load in the main loop costs little more than one addition.
#define A_VECTORIZED (view_mode(VIEW0) == CONTIGUOUS)

uint offset_of(uvec3 at) {
    return at.x * pitches.x + at.y * pitches.y + (SPATIAL == 3 ? at.z * pitches.z : 0);
}

// Returns the offset of element `k` from the start of a row of A. Sets `tap` to its coordinates within the window.
uint a_offset(uint k, out uvec3 tap) {
    tap = uvec3(0);
    if (SPATIAL == 0) return k * a_k_pitch;
    uint channel = divide(k, channels);
    tap.x = divide(k, window_widths);
    tap.y = SPATIAL == 3 ? divide(k, window_heights) : k;
    tap.z = SPATIAL == 3 ? k : 0;
    tap *= dilations.xyz;
    return offset_of(tap) + channel * (A_VECTORIZED ? 1 : a_k_pitch);
}

bool in_space(uvec3 pixel) {
    bvec3 inside = lessThan(pixel, space.xyz);
    return all(bvec3(inside.xy, SPATIAL == 2 || inside.z));
}

// Loads a chunk of a row one element at a time, from `k` on. `corner` is the window's first tap. Padding is zero, and
// so are the elements from `end` on, unless the caller says that the chunk is `whole`.
uvec4 gather_chunk(uint start, uvec3 corner, uint k, uint end, bool whole) {
    float chunk[CHUNK];
    [[unroll]] for (uint e = 0; e < CHUNK; e++) {
        uvec3 tap;
        uint offset = a_offset(k + e, tap);
        bool inside = all(bvec2(whole || k + e < end, SPATIAL == 0 || in_space(corner + tap)));
        float value = element0(inside ? start + offset : 0);
        chunk[e] = inside ? value : 0.0;
    }
    return pack_chunk(VIEW0, chunk);
}
