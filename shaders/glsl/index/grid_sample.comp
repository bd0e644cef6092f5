#version 450
// Samples images bilinearly at the points of a grid. A pixel outside the image, or of weight zero, is left out.
//
// Layout: pixels [images, height, width, channels] (slot 0) and a grid [images, points, 2] of x and y from -1 to 1
//         (slot 1) -> [images, points, channels].
// Work: one invocation for each quad of the result.

#include "common/prelude.glsl"

layout(constant_id = 1) const bool WHOLE_QUADS = false;  // `channels` is a multiple of four: a quad shares its point
layout(constant_id = 2) const bool ALIGN_CORNERS = false;  // -1 and 1 are the outer pixels' centres, not their edges
layout(constant_id = 3) const bool BORDER = false;  // a point outside the image moves to its border

layout(binding = 0) uniform Params { uvec4 channels, points; uint height, width, total; COMMON_PARAMS; };

#define OWN_INPUTS 2
#include "common/buffers.glsl"
#include "common/epilogue.glsl"

// Finds the two pixels around the grid's element number `at`, and returns their weights, which are zero if left out.
vec2 taps(uint at, uint size, out uvec2 pixels) {
    float last = float(size - 1);
    precise float unit = element1(address(VIEW1, at)) + 1.0;
    precise float coordinate = ALIGN_CORNERS ? unit * (last * 0.5) : (unit * float(size) - 1.0) * 0.5;
    float margin = BORDER ? 0.0 : 1.0;
    coordinate = isnan(coordinate) ? -1.0 : clamp(coordinate, -margin, last + margin);
    float base = floor(coordinate), fraction = coordinate - base;
    uvec2 around = uvec2(int(base) + ivec2(0, 1));
    pixels = min(around, size - 1);
    return mix(vec2(0), vec2(1.0 - fraction, fraction), equal(pixels, around));
}

// Computes the result's element number `index`, or with WHOLE_QUADS the four elements from there on.
vec4 blend(uint index) {
    uint channel = divide(index, channels);
    uvec2 xs, ys;
    vec2 x_weights = taps(2 * index, width, xs), y_weights = taps(2 * index + 1, height, ys);
    divide(index, points);
    vec4 result = vec4(0);
    [[unroll]] for (uint tap = 0; tap < 4; tap++) {
        uint source = ((index * height + ys[tap / 2]) * width + xs[tap % 2]) * channels.x + channel;
        vec4 values = WHOLE_QUADS ? fetch0(source, 4) : vec4(element0(address(VIEW0, source)));
        float weight = y_weights[tap / 2] * x_weights[tap % 2];
        result += weight > 0.0 ? values * weight : vec4(0);
    }
    return result;
}

void main() {
    uint index = (group_index() * THREADS + THREAD) * 4;
    if (index >= total) return;
    uint count = min(total - index, 4);
    vec4 values;
    if (WHOLE_QUADS) {
        values = blend(index);
    } else {
        [[unroll]] for (uint lane = 0; lane < 4; lane++) values[lane] = blend(index + min(lane, count - 1)).x;
    }
    store_with_epilogue(index, count, values, fetch_operands(index, count));
}

/* variants
[grid_sample]
axes.size = { small = { INPUTS = 3, STEPS = 4 }, large = { INPUTS = 7, STEPS = 16 } }
*/
