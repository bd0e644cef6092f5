#version 450
// Pooling and, if WEIGHTED, depthwise convolution: reduces each window of each channel by OP.
//
// Slot 0 is the input [batch, depth, height, width, channels], and slot 1 the weights [taps, channels rounded up to
// four]. The vectors in the parameters hold width, height and depth, in that order.
//
// One invocation computes four channels of STRIP outputs that are adjacent along the width, so that it loads the pixels
// that their windows share only once. If that leaves most of the device idle, a team of TEAM invocations
// shares the lines of each window, so that their loads overlap.

#include "common/prelude.glsl"

layout(constant_id = 1) const uint OP = 0;
layout(constant_id = 2) const bool WEIGHTED = false;
layout(constant_id = 3) const uint STRIP = 1;
layout(constant_id = 4) const uint WIDTH = 1;  // of the window
layout(constant_id = 5) const uint HEIGHT = 1;
layout(constant_id = 6) const uint DEPTH = 1;
layout(constant_id = 7) const uint STRIDE = 1;  // along the width; it matters only within a strip
layout(constant_id = 8) const bool THREE_D = false;  // there are three spatial axes
layout(constant_id = 9) const bool SKIPS_PADDING = false;  // taps in the padding are left out, not read as zero
layout(constant_id = 10) const uint TEAM = 1;  // above one only if STRIP is one

layout(binding = 0) uniform Params {
    uvec4 quads, strips, heights, depths;  // divisors of the output
    uvec4 space, pitches;                  // of the input; pitches.w is that of a batch
    uvec4 strides, dilations, pads;
    uint total, channels, channel_pitch, column_step, output_width;
    COMMON_PARAMS;
};

#define OWN_INPUTS (WEIGHTED ? 2 : 1)
#include "common/buffers.glsl"
#include "common/epilogue.glsl"
#define CHUNK 4
#include "common/chunks.glsl"
#include "common/team.glsl"

const uint COLUMNS = (STRIP - 1) * STRIDE + WIDTH;

const uint LINES = DEPTH * HEIGHT;
#define VECTORIZED (view_mode(VIEW0) == CONTIGUOUS)

uint count;
vec4 sums[STRIP];

// Loads four channels. `at` counts quads if VECTORIZED, and otherwise elements. The values stay encoded, so that all
// loads can be issued before any is waited for.
uvec4 load_pixel(uint at) {
    if (VECTORIZED) return READ_ALIGNED_CHUNK(0, at);
    float values[4];
    [[unroll]] for (uint lane = 0; lane < 4; lane++) values[lane] = element0(at + min(lane, count - 1) * channel_pitch);
    return pack_chunk(VIEW0, values);
}

// Accumulates one row of the window, which starts at index `at` of the input and at index `weight` of the weights.
void add_line(uint at, uint first_x, bool inside, uint weight) {
    uvec4 pixels[COLUMNS];
    uvec4 weights[WIDTH];
    uint loaded = 0;
    uint minus_infinity = view_dtype(VIEW0) == FLOAT16 ? 0xfc00fc00u : view_dtype(VIEW0) == BFLOAT16 ? 0xff80ff80u
        : 0xff800000u;
    [[unroll]] for (uint column = 0; column < COLUMNS; column++) {
        pixels[column] = uvec4(OP == OP_ADD ? 0 : VECTORIZED ? minus_infinity : 0xff800000u);
        bool within = first_x + column * dilations.x < space.x;
        if (all(bvec2(inside, within))) pixels[column] = load_pixel(at + column * column_step);
        loaded |= pixels[column].x;
    }
    if (WEIGHTED) {
        [[unroll]] for (uint x = 0; x < WIDTH; x++) {
            weights[x] = READ_ALIGNED_CHUNK(1, weight + x * quads.x);
            loaded |= weights[x].x;
        }
    }
    if (LINES > 3 && always_false(loaded)) return;
    [[unroll]] for (uint p = 0; p < STRIP; p++) {
        [[unroll]] for (uint x = 0; x < WIDTH; x++) {
            vec4 value = chunk_values(VIEW0, pixels[p * STRIDE + x]);
            if (SKIPS_PADDING && !(inside && first_x + (p * STRIDE + x) * dilations.x < space.x)) continue;
            sums[p] = WEIGHTED ? sums[p] + value * chunk_values(VIEW1, weights[x]) : combine(OP, sums[p], value);
        }
    }
}

void main() {
    const uint TEAMS = THREADS / TEAM;
    uint rest = group_index() * TEAMS + THREAD % TEAMS, member = TEAM > 1 ? THREAD / TEAMS : 0;
    bool exists = rest < total;
    if (TEAM == 1 && !exists) return;
    rest = min(rest, total - 1);
    uint quad = divide(rest, quads), channel = quad * 4;
    count = min(channels - channel, 4);
    uvec3 position;
    position.x = divide(rest, strips) * STRIP;
    uint index = (rest * output_width + position.x) * channels + channel;
    position.y = divide(rest, heights);
    position.z = THREE_D ? divide(rest, depths) : 0;
    uvec3 corner = position * strides.xyz - pads.xyz;  // negatives wrap, so one unsigned comparison checks both edges
    uint base = address(VIEW0, 0) + rest * pitches.w + channel * channel_pitch + corner.x * pitches.x;

    EpilogueOperands operands = fetch_operands(index, count);
    [[unroll]] for (uint p = 0; p < STRIP; p++) sums[p] = identity_element(OP);
#define ADD_LINE { \
        uvec2 at = corner.yz + uvec2(line % HEIGHT, line / HEIGHT) * dilations.yz; \
        uint start = base + at.x * pitches.y + (THREE_D ? at.y * pitches.z : 0); \
        bool inside = at.x < space.y && (!THREE_D || at.y < space.z); \
        add_line(VECTORIZED ? uint(int(start) >> 2) : start, corner.x, inside, line * WIDTH * quads.x + quad); \
    }
    if (LINES <= 3) {
        [[unroll]] for (uint line = 0; line < LINES; line++) ADD_LINE
    } else {
        [[dont_unroll]] for (uint line = member; line < LINES; line += TEAM) ADD_LINE
    }
    if (TEAM > 1) {
        sums[0] = team_reduce(OP, sums[0], TEAM, TEAMS);
        if (member != 0 || !exists) return;
    }

    // Each pass finishes sums[0] and shifts the rest down, so that the code holds one copy of the epilogue.
    for (uint x = position.x;;) {
        store_with_epilogue(index, count, sums[0], operands);
        if (++x == position.x + STRIP || x == output_width) return;
        [[unroll]] for (uint p = 1; p < STRIP; p++) sums[p - 1] = sums[p];
        index += channels;
        operands = fetch_operands(index, count);
    }
}

/* variants
[window]
axes.size = { small = { INPUTS = 3, STEPS = 4 }, large = { INPUTS = 7, STEPS = 16 } }
*/
