#version 450
// Pooling and depthwise convolution of [batch, depth, height, width, channels] (slot 0), with weights
// [taps, channels] (slot 1) if WEIGHTED. One invocation makes four channels of STRIP neighbours along the width,
// so that it loads the pixels they share once. Vectors hold width, height and depth, in that order.

#include "common/prelude.glsl"

layout(constant_id = 1) const uint OP = 0;
layout(constant_id = 2) const bool WEIGHTED = false;
layout(constant_id = 3) const uint STRIP = 1;
layout(constant_id = 4) const uint WIDTH = 1;  // of the window
layout(constant_id = 5) const uint HEIGHT = 1;
layout(constant_id = 6) const uint DEPTH = 1;
layout(constant_id = 7) const uint STRIDE = 1;  // along the width; it matters only within a strip

layout(binding = 0) uniform Params {
    uvec4 quads, strips, heights, depths;  // divisors of the output
    uvec4 space, pitches;                  // of the input; pitches.w is that of a batch
    uvec4 strides, dilations, pads;
    uint total, channels, channel_pitch, output_width;
    TABLE;
};

#define OWN_INPUTS (WEIGHTED ? 2 : 1)
#include "common/buffers.glsl"
#include "common/epilogue.glsl"

const uint COLUMNS = (STRIP - 1) * STRIDE + WIDTH;

vec4 pixel(uint at, uint count) {
    if (view_mode(VIEW0) == CONTIGUOUS) return quad0(at);
    vec4 values;
    [[unroll]] for (uint lane = 0; lane < 4; lane++) values[lane] = element0(at + min(lane, count - 1) * channel_pitch);
    return values;
}

void main() {
    uint rest = group_index() * THREADS + THREAD;
    if (rest >= total) return;
    uint channel = divide(rest, quads) * 4, count = min(channels - channel, 4);
    uvec3 place;
    place.x = divide(rest, strips) * STRIP;
    uint first_index = (rest * output_width + place.x) * channels + channel;
    place.y = divide(rest, heights);
    place.z = divide(rest, depths);
    uint base = address(VIEW0, 0) + rest * pitches.w + channel * channel_pitch;
    uvec3 corner = place * strides.xyz - pads.xyz;  // wraps below zero, so one comparison finds both margins

    vec4 sums[STRIP];
    Operands operands = fetch_operands(first_index, count);
    [[unroll]] for (uint p = 0; p < STRIP; p++) sums[p] = neutral(OP);
    [[unroll]] for (uint line = 0; line < DEPTH * HEIGHT; line++) {
        vec4 weights[WIDTH];
        if (WEIGHTED) {
            [[unroll]] for (uint x = 0; x < WIDTH; x++) weights[x] = fetch1((line * WIDTH + x) * channels + channel, count);
        }
        [[unroll]] for (uint column = 0; column < COLUMNS; column++) {
            uvec3 at = corner + uvec3(column, line % HEIGHT, line / HEIGHT) * dilations.xyz;
            bool inside = all(lessThan(at, space.xyz));
            // A load that no branch guards can overlap the others.
            vec4 value = pixel(base + (inside ? at.x * pitches.x + at.y * pitches.y + at.z * pitches.z : 0), count);
            value = inside ? value : neutral(OP);
            [[unroll]] for (uint p = 0; p < STRIP; p++) {
                uint x = column - p * STRIDE;
                if (x < WIDTH) sums[p] = WEIGHTED ? sums[p] + value * weights[min(x, WIDTH - 1)] : combine(OP, sums[p], value);
            }
        }
    }
    [[unroll]] for (uint p = 0; p < STRIP; p++) {
        if (p > 0 && place.x + p >= output_width) break;
        if (p > 0) operands = fetch_operands(first_index + p * channels, count);
        finish(first_index + p * channels, count, sums[p], operands);
    }
}
