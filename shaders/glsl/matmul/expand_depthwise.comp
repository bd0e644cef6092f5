#version 450
// A 1 x 1 convolution, its activation, and the depthwise convolution after it, as in an inverted residual block. The
// expanded image between them, which is the block's largest tensor, never leaves shared memory.
//
// Layout: the pixels [batch * height * width, K] (slot 0), the weights [K, columns] (slot 1) as register_operands.glsl
// needs them, and the taps [WINDOW * WINDOW, columns] (slot 2) -> [batch, output height, output width, columns]. The
// activation is the prologue, whose operands must be the same for all pixels. `columns` is a multiple of eight.
// With SUMS_TILES, the result is followed by each tile's sums [batch, tiles, columns], which are always float32.
// If SPATIAL is 2, the first convolution is a network's stem instead: it has a window, over an input of few channels.
//
// Work: a workgroup computes 32 channels of SIDE x SIDE outputs. Its subgroups first expand the patch of pixels that
// those read, 16 at a time. Then each thread computes four channels of a strip of STRIP outputs, one below the other.

#include "common/prelude.glsl"

layout(constant_id = 1) const uint SIDE = 8;
layout(constant_id = 2) const uint STRIP = 2;
layout(constant_id = 3) const uint WINDOW = 3;
layout(constant_id = 4) const uint STRIDE = 1;
layout(constant_id = 5) const uint K_STEPS = 1;
layout(constant_id = 6) const bool SUMS_TILES = false;
layout(constant_id = 7) const uint SPATIAL = 0;

layout(binding = 0) uniform Params {
    uvec4 sets, tiles_x, tiles_y;  // divisors
    uvec4 image, margins;          // the image's width and height, and the padding before them
    uint groups, output_width, output_height, columns, size_k, a_row_pitch, b_column_pitch, results, a_k_pitch;
    uvec4 channels, window_widths, window_heights, space, pitches, strides, dilations, pads;  // see windows.glsl
    COMMON_PARAMS;
};

#define CHUNK 8
#define OWN_INPUTS 3
#include "common/buffers.glsl"
#include "common/epilogue.glsl"
#include "common/prologue.glsl"
#include "common/chunks.glsl"
#include "matmul/register_operands.glsl"
#include "matmul/windows.glsl"

const uint PATCH = (SIDE - 1) * STRIDE + WINDOW, PIXELS = PATCH * PATCH, STRIP_LINES = (STRIP - 1) * STRIDE + WINDOW;
// The last strips may overhang the tile. They read lines that are never written, and their results are dropped.
const uint LINES = ((SIDE + STRIP - 1) / STRIP - 1) * STRIP * STRIDE + STRIP_LINES;
const uint PIXEL_PITCH = STRIDE == 1 ? 8 : 12;  // in quads; neighbouring strips then read different banks

shared uvec2 expanded[LINES * PATCH * PIXEL_PITCH];
shared vec4 taps[WINDOW * WINDOW * 8], subgroup_sums[SUMS_TILES ? THREADS / 4 : 1];

uint batch, first_channel, line_starts[2];
uvec2 corner;
uvec3 line_corners[2];
bool inside[2];
vec4 sums[STRIP];

void load_step(uint step) {
    [[unroll]] for (uint line = 0; line < 2; line++) {
        uvec4 chunk = uvec4(0);
        if (SPATIAL != 0)
            chunk = gather_chunk(line_starts[line], line_corners[line], own_k(step), size_k, step + 1 < K_STEPS);
        else if (all(bvec2(has_k(step), inside[line])))
            chunk = READ_ALIGNED_CHUNK(0, line_starts[line] + step * 4);
        a_words[2 * step + line] = chunk;
    }
}

void expand_patch() {
    uint own_channel = min(first_channel + LANE_PART * 8, columns - 8);
    EpilogueOperands operands[2] = {fetch_prologue_operands(own_channel), fetch_prologue_operands(own_channel + 4)};
    [[dont_unroll]] for (uint first = gl_SubgroupID * 16; first < PIXELS; first += THREADS / 2) {
        [[unroll]] for (uint line = 0; line < 2; line++) {
            uint pixel = first + line * 8 + LANE_LINE;
            uvec2 place = corner * STRIDE + uvec2(pixel % PATCH, pixel / PATCH) - margins.xy;  // negatives wrap
            inside[line] = all(bvec3(lessThan(place, image.xy), pixel < PIXELS));
            uint row = (batch * image.y + place.y) * image.x + place.x;
            line_corners[line] = uvec3(place * strides.xy - pads.xy, 0);
            line_starts[line] = SPATIAL != 0 ? address(VIEW0, 0) + batch * pitches.w + offset_of(line_corners[line])
                : (address(VIEW0, 0) + row * a_row_pitch) / CHUNK + LANE_PART;
        }
        REPEAT_UP_TO_8(K_STEPS, load_step)
        multiply();
        [[unroll]] for (uint i = 0; i < 4; i++) {
            uint pixel = first + i / 2 * 8 + LANE_LINE;
            vec4 values = run_prologue(LINE_OF(products[i % 2], i / 2), operands[i % 2]);
            uvec2 halves = pack_halves(track_overflow(mix(vec4(0), values, bvec4(inside[i / 2])), 4, IN_STORE));
            if (PIXELS % 16 == 0 || pixel < PIXELS) expanded[pixel * PIXEL_PITCH + LANE_PART * 2 + i % 2] = halves;
        }
    }
}

// Adds the products with one column of the window.
void add_column(uint at, uint tap) {
    vec4 weights[WINDOW];
    [[unroll]] for (uint y = 0; y < WINDOW; y++) weights[y] = taps[tap + y * WINDOW * 8];
    [[unroll]] for (uint line = 0; line < STRIP_LINES; line++) {
        uvec2 halves = expanded[at + line * PATCH * PIXEL_PITCH];
        vec4 pixel = vec4(unpackFloat2x16(halves.x), unpackFloat2x16(halves.y));
        [[unroll]] for (uint p = 0; p < STRIP; p++) {
            if (line - p * STRIDE < WINDOW) sums[p] += pixel * weights[(line - p * STRIDE) % WINDOW];
        }
    }
}

// Computes and stores this thread's outputs, and returns their sum.
vec4 compute_strip(uvec2 place, uint channel, EpilogueOperands of_channels) {
    [[unroll]] for (uint p = 0; p < STRIP; p++) sums[p] = vec4(0);
    uint quad = THREAD % 8, start = (place.y * PATCH + place.x) * STRIDE * PIXEL_PITCH + quad;
    [[dont_unroll]] for (uint x = 0; x < WINDOW; x++) add_column(start + x * PIXEL_PITCH, x * 8 + quad);

    uvec2 pixel = corner + place;
    uint index = ((batch * output_height + pixel.y) * output_width + pixel.x) * columns + channel;
    uint count = min(output_height - pixel.y, SIDE - place.y);
    vec4 total = vec4(0);
#define FINISH(p) if (p < count) { \
        vec4 result = run_epilogue(sums[p % STRIP], fetch_row_operands(index, 4, of_channels)); \
        store_floats(index, 4, result); \
        total += OUTPUT_DTYPE == FLOAT16 ? decode_quad(FLOAT16, uvec4(pack_halves(result), 0, 0)) : result; \
    } \
    index += output_width * columns
    REPEAT_UP_TO_8(STRIP, FINISH)
    return total;
}

void store_tile_sums(vec4 total, bool has_channels) {
    total += subgroupShuffleXor(total, 8);
    total += subgroupShuffleXor(total, 16);
    if (gl_SubgroupInvocationID < 8) subgroup_sums[gl_SubgroupID * 8 + gl_SubgroupInvocationID] = total;
    barrier();
    if (THREAD >= 8 || !has_channels) return;
    [[unroll]] for (uint other = 1; other < THREADS / 32; other++) total += subgroup_sums[other * 8 + THREAD];
    uint start = address(OUTPUT_VIEW, results) * OUTPUT_BYTES / 16, tile = group_index() / sets.x;
    output_quads[start + (tile * columns + first_channel) / 4 + THREAD] = floatBitsToUint(total);
}

void main() {
    batch = group_index();
    if (batch >= groups) return;
    first_channel = divide(batch, sets) * 32;
    corner.x = divide(batch, tiles_x) * SIDE;
    corner.y = divide(batch, tiles_y) * SIDE;
    uint quad = THREAD % 8, channel = min(first_channel + quad * 4, columns - 4);
    load_weights(address(VIEW1, 0), first_channel);
    vec4 own_taps = quad2(address(VIEW2, 0) + min(THREAD / 8, WINDOW * WINDOW - 1) * columns + channel);
    EpilogueOperands of_channels = fetch_column_operands(channel, 4);
    expand_patch();
    if (THREAD < WINDOW * WINDOW * 8) taps[THREAD] = own_taps;
    barrier();

    uvec2 place = uvec2(THREAD / 8 % SIDE, THREAD / 8 / SIDE * STRIP), pixel = corner + place;
    bool has_channels = first_channel + quad * 4 < columns;
    vec4 total = vec4(0);
    if (has_channels && pixel.x < output_width && pixel.y < output_height)
        total = compute_strip(place, channel, of_channels);
    if (SUMS_TILES) store_tile_sums(total, has_channels);
}

/* variants
[expand_depthwise]
defines = { COOPMAT = 1, INPUTS = 7, STEPS = 16 }
*/
