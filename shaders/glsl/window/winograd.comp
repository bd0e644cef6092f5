#version 450
// The two transforms of Winograd's F(2x2, 3x3), on floats with whole quads of channels. One invocation takes four
// channels of one tile. A tile is 4 x 4 pixels of the input, which give 2 x 2 of the output.
//
// Forward: [batch, height, width, channels] to [16, tiles, channels].
// BACK:    [16, tiles, channels] to [batch, height, width, channels], through the epilogue.

#include "common/prelude.glsl"

layout(constant_id = 1) const bool BACK = false;

layout(binding = 0) uniform Params {
    uvec4 quads, tiles_across, tiles_down;  // divisors
    uvec4 space, pitches, pads;             // of the image, as width and height; pitches.w is that of a batch
    uint total;
    TABLE;
};

#define OWN_INPUTS 1
#include "common/buffers.glsl"
#include "common/epilogue.glsl"

vec4 d[16];

// Both transforms work along the rows of the tile, and then along its columns.
#define SPREAD(a, b, c, e) { \
        vec4 first = d[a] - d[c], second = d[b] + d[c], third = d[c] - d[b]; \
        d[e] = d[b] - d[e]; d[a] = first; d[b] = second; d[c] = third; \
    }
#define GATHER(a, b, c, e) { d[a] += d[b] + d[c]; d[b] -= d[c] + d[e]; }

void forward(uint thread, uint image, uvec2 corner, uint channel) {
    uint base = address(VIEW0, 0) + image * pitches.w + channel, loaded = 0;
    uvec4 words[16];
    [[unroll]] for (uint i = 0; i < 16; i++) {
        uvec2 at = corner - pads.xy + uvec2(i % 4, i / 4);  // wraps below zero, so one comparison finds both margins
        words[i] = uvec4(0);
        if (all(lessThan(at, space.xy))) words[i] = quad_words0(base + at.x * pitches.x + at.y * pitches.y);
        loaded |= words[i].x;
    }
    if (never(loaded)) return;
    [[unroll]] for (uint i = 0; i < 16; i++) d[i] = decode_quad(DTYPE0, words[i]);
    SPREAD(0, 1, 2, 3) SPREAD(4, 5, 6, 7) SPREAD(8, 9, 10, 11) SPREAD(12, 13, 14, 15)
    SPREAD(0, 4, 8, 12) SPREAD(1, 5, 9, 13) SPREAD(2, 6, 10, 14) SPREAD(3, 7, 11, 15)
    [[unroll]] for (uint i = 0; i < 16; i++) store_floats((i * total + thread) * 4, 4, d[i]);
}

void back(uint thread, uint image, uvec2 corner, uint channel) {
    uint loaded = 0;
    [[unroll]] for (uint i = 0; i < 16; i++) {
        d[i] = quad0(address(VIEW0, 0) + (i * total + thread) * 4);
        loaded |= floatBitsToUint(d[i].x);
    }
    if (never(loaded)) return;
    GATHER(0, 1, 2, 3) GATHER(4, 5, 6, 7) GATHER(8, 9, 10, 11) GATHER(12, 13, 14, 15)
    GATHER(0, 4, 8, 12) GATHER(1, 5, 9, 13)
    [[dont_unroll]] for (uint i = 0; i < 4; i++) {
        uvec2 at = corner + uvec2(i % 2, i / 2);
        if (any(greaterThanEqual(at, space.xy))) continue;
        uint index = ((image * space.y + at.y) * space.x + at.x) * quads.x * 4 + channel;
        finish(index, 4, i == 0 ? d[0] : i == 1 ? d[1] : i == 2 ? d[4] : d[5], fetch_operands(index, 4));
    }
}

void main() {
    uint thread = group_index() * THREADS + THREAD, image = thread;
    if (thread >= total) return;
    uint channel = divide(image, quads) * 4;
    uvec2 corner;
    corner.x = divide(image, tiles_across) * 2;
    corner.y = divide(image, tiles_down) * 2;
    if (BACK) back(thread, image, corner, channel);
    else forward(thread, image, corner, channel);
}
