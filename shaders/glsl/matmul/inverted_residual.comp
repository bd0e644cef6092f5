#version 450
// A whole inverted residual block: a 1 x 1 convolution, a 3 x 3 depthwise one, and another of 1 x 1. Each tile loads
// all the weights and expands its own border, so it is for images on which a launch takes longer than the work.
//
// Layout: as in expand_depthwise.comp, and in slot 3 the projection's weights [columns, filters], K-major with whole
// chunks -> [batch, output height, output width, filters]. The prologue's first FIRST_STEPS steps are the expansion's
// activation, and the others the depthwise convolution's. With RESIDUAL, the epilogue also reads the block's input.
//
// Work: a workgroup computes 4 x 4 outputs. Each subgroup takes 32 of the expanded channels through all three
// convolutions. The subgroups' sums are then added in shared memory, 32 filters in each of ROUNDS. With a TEAM of
// two, a pair of subgroups shares those channels and divides the pixels.

#include "common/prelude.glsl"

layout(constant_id = 1) const uint STRIDE = 1;
layout(constant_id = 2) const uint K_STEPS = 1;
layout(constant_id = 3) const uint ROUNDS = 1;
layout(constant_id = 4) const uint FIRST_STEPS = 0;
layout(constant_id = 5) const bool RESIDUAL = false;
layout(constant_id = 6) const uint TEAM = 1;

layout(binding = 0) uniform Params {
    uvec4 tiles_x, tiles_y;  // divisors
    uvec4 image, margins;    // the image's width and height, and the padding before them
    uint groups, output_width, output_height, columns, filters, size_k, a_row_pitch, b_column_pitch, filter_pitch;
    COMMON_PARAMS;
};

#define CHUNK 8
#define OWN_INPUTS 4
#define SECOND_RESULT RESIDUAL
#include "common/buffers.glsl"
#include "common/epilogue.glsl"
#include "common/prologue.glsl"
#include "common/chunks.glsl"
#include "matmul/register_operands.glsl"

const uint SIDE = 4, WINDOW = 3, PATCH = (SIDE - 1) * STRIDE + WINDOW, PIXELS = PATCH * PATCH;
const uint PIXEL_CHUNKS = 4 * K_STEPS, LOADS = (PIXELS * PIXEL_CHUNKS + THREADS - 1) / THREADS;
const uint SETS = THREADS / 32 / TEAM, ROUND_QUADS = SIDE * SIDE * 8, SHARE = (ROUND_QUADS + THREADS - 1) / THREADS;

shared uvec4 pixels[PIXELS * PIXEL_CHUNKS];
shared uvec4 expanded[SETS * PIXELS * 4];  // each subgroup's channels of the patch, and later its sums

#define OWN_SET (gl_SubgroupID / TEAM)
#define MEMBER (gl_SubgroupID % TEAM)

uint batch, own_channel;
uvec2 corner;
uvec4 taps[WINDOW * WINDOW], projection[ROUNDS * 4];

// Negative coordinates wrap.
uvec2 place_of(uint pixel) { return corner * STRIDE + uvec2(pixel % PATCH, pixel / PATCH) - margins.xy; }
bool is_inside(uint pixel) { return all(bvec3(lessThan(place_of(pixel), image.xy), pixel < PIXELS)); }

uvec4 load_pixel_chunk(uint number) {
    uint pixel = number / PIXEL_CHUNKS, k = number % PIXEL_CHUNKS * CHUNK;
    uint row = (batch * image.y + place_of(pixel).y) * image.x + place_of(pixel).x;
    uvec4 chunk = uvec4(0);
    if (all(bvec2(is_inside(pixel), k < size_k)))
        chunk = READ_ALIGNED_CHUNK(0, (address(VIEW0, 0) + row * a_row_pitch + k) / CHUNK);
    return chunk;
}

// Channels past the end get weights of zero in the projection, and filters past the end read the last one.
void load_later_weights(bool has_channels) {
    [[unroll]] for (uint tap = 0; tap < WINDOW * WINDOW; tap++)
        taps[tap] = quads2[(address(VIEW2, 0) + tap * columns + own_channel) / CHUNK];
    [[unroll]] for (uint i = 0; i < ROUNDS * 4; i++) {
        uint own_filter = min(i / 4 * 32 + permuted_column(i % 4), filters - 1);
        uvec4 chunk = uvec4(0);
        if (has_channels) chunk = quads3[(address(VIEW3, 0) + own_filter * filter_pitch + own_channel) / CHUNK];
        projection[i] = chunk;
    }
}

uvec2 narrowed(vec4 values, bool exists) {
    return mix(uvec2(0), pack_halves(track_overflow(values, 4, IN_STORE)), bvec2(exists));
}

const uint SECOND_STEPS = PROLOGUE_STEPS - FIRST_STEPS;
const uint FIRST_REGISTER = FIRST_STEPS == 0 ? 0 : FIRST_STEP + FIRST_STEPS - 1;

vec4 first_activation(vec4 result, EpilogueOperands operands) {
#define RUN_IN_FIRST(n) if (n < FIRST_STEPS) RUN_STEP(STEP##n, r[FIRST_STEP + n])
    RUN_PROGRAM(TAKE_PROLOGUE_INPUT, RUN_IN_FIRST, FIRST_REGISTER)
    return result;
}

vec4 second_activation(vec4 result, EpilogueOperands operands) {
#define RUN_IN_SECOND(n) if (uint(n - FIRST_STEPS) < SECOND_STEPS) RUN_STEP(STEP##n, r[FIRST_STEP + n])
    RUN_PROGRAM(TAKE_PROLOGUE_INPUT, RUN_IN_SECOND, PROLOGUE_REGISTER)
    return result;
}

void expand(EpilogueOperands operands[2]) {
    [[dont_unroll]] for (uint first = 16 * MEMBER; first < PIXELS; first += 16 * TEAM) {
        [[unroll]] for (uint i = 0; i < 2 * K_STEPS; i++)
            a_words[i] = pixels[min(first + i % 2 * 8 + LANE_LINE, PIXELS - 1) * PIXEL_CHUNKS + i / 2 * 4 + LANE_PART];
        multiply();
#define STORE_LINE(line) { \
            uint pixel = first + line * 8 + LANE_LINE; \
            uvec2 left = narrowed(first_activation(LINE_OF(products[0], line), operands[0]), is_inside(pixel)); \
            uvec2 right = narrowed(first_activation(LINE_OF(products[1], line), operands[1]), is_inside(pixel)); \
            if (pixel < PIXELS) expanded[(OWN_SET * PIXELS + pixel) * 4 + LANE_PART] = uvec4(left, right); \
        }
        STORE_LINE(0)
        STORE_LINE(1)
    }
}

vec4 floats(uvec2 halves) { return vec4(unpackFloat2x16(halves.x), unpackFloat2x16(halves.y)); }

// Returns this lane's eight channels of one output of the depthwise convolution.
uvec4 filtered(uint own, EpilogueOperands operands[2], bool has_channels) {
    uint start = OWN_SET * PIXELS + (own / SIDE * PATCH + own % SIDE) * STRIDE;
    vec4 left = vec4(0), right = vec4(0);
    [[unroll]] for (uint tap = 0; tap < WINDOW * WINDOW; tap++) {
        uvec4 halves = expanded[(start + tap / WINDOW * PATCH + tap % WINDOW) * 4 + LANE_PART];
        left += floats(halves.xy) * floats(taps[tap].xy);
        right += floats(halves.zw) * floats(taps[tap].zw);
    }
    left = second_activation(left, operands[0]);
    right = second_activation(right, operands[1]);
    return uvec4(narrowed(left, has_channels), narrowed(right, has_channels));
}

const uint OUTSIDE = 0xffffffffu;

// Returns the index in the output of one of a round's quads, which are numbered as the lanes hold them.
uint locate(uint round, uint quad) {
    uint own = quad / 64 * 8 + quad % 32 / 4, own_filter = round * 32 + quad % 4 * 8 + quad / 32 % 2 * 4;
    uvec2 pixel = corner + uvec2(own % SIDE, own / SIDE);
    uvec4 ends = uvec4(output_width, output_height, filters, ROUND_QUADS);
    bool exists = all(lessThan(uvec4(pixel, own_filter, quad), ends));
    return exists ? ((batch * output_height + pixel.y) * output_width + pixel.x) * filters + own_filter : OUTSIDE;
}

void project(uint round) {
    uint indices[SHARE];
    EpilogueOperands operands[SHARE];
    [[unroll]] for (uint i = 0; i < SHARE; i++) {
        indices[i] = locate(round, i * THREADS + THREAD);
        if (indices[i] == OUTSIDE) continue;
        operands[i] = fetch_operands(indices[i], 4);
        if (RESIDUAL) operands[i].slots[0] = quad0(address(VIEW0, 0) + indices[i]);
    }
    [[unroll]] for (uint i = 0; i < 4; i++) b_words[i] = projection[round * 4 + i];
    products[0] = products[1] = Accumulator(0.0);
    multiply_step(0);
    barrier();
    [[unroll]] for (uint i = 0; i < 4 / TEAM; i++) {
        uint at = OWN_SET * ROUND_QUADS + (2 * MEMBER + i) * 32 + gl_SubgroupInvocationID;
        expanded[at] = floatBitsToUint(LINE_OF(products[i % 2], i / 2));
    }
    barrier();
    [[unroll]] for (uint i = 0; i < SHARE; i++) {
        if (indices[i] == OUTSIDE) continue;
        vec4 sum = vec4(0);
        [[unroll]] for (uint set = 0; set < SETS; set++)
            sum += uintBitsToFloat(expanded[set * ROUND_QUADS + i * THREADS + THREAD]);
        store_with_epilogue(indices[i], 4, sum, operands[i]);
    }
}

void main() {
    batch = group_index();
    if (batch >= groups) return;
    corner.x = divide(batch, tiles_x) * SIDE;
    corner.y = divide(batch, tiles_y) * SIDE;
    uint channel = OWN_SET * 32 + LANE_PART * 8;
    own_channel = min(channel, columns - 8);

    uvec4 chunks[LOADS];
    [[unroll]] for (uint i = 0; i < LOADS; i++) chunks[i] = load_pixel_chunk(i * THREADS + THREAD);
    load_weights(address(VIEW1, 0), OWN_SET * 32);
    EpilogueOperands operands[2] = {fetch_prologue_operands(own_channel), fetch_prologue_operands(own_channel + 4)};
    load_later_weights(channel < columns);
    [[unroll]] for (uint i = 0; i < LOADS; i++) {
        if (i * THREADS + THREAD < PIXELS * PIXEL_CHUNKS) pixels[i * THREADS + THREAD] = chunks[i];
    }
    barrier();
    expand(operands);
    barrier();
    a_words[0] = filtered(LANE_LINE + 8 * MEMBER, operands, channel < columns);
    a_words[1] = TEAM > 1 ? uvec4(0) : filtered(LANE_LINE + 8, operands, channel < columns);
    REPEAT_UP_TO_4(ROUNDS, project)
}

/* variants
[inverted_residual]
defines = { COOPMAT = 1, INPUTS = 7, STEPS = 16 }
*/
