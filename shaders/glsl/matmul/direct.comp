#version 450
// Direct convolution with a stride of one, on cooperative matrices (fragments) with the known layout of
// common/fragment_layout.glsl. An implicit GEMM loads a pixel once for each tap. Here a patch of the image goes to
// shared memory once, and each fragment that is read from there serves all the taps of a column of the window.
//
// Layout: the image [batch, height, width, channels] (slot 0), and the weights (slot 1) as whole fragments in the order
// in which they are used; see vkinfer/kernels/matmul/direct.py. -> [splits, batch, height, width, filters].
//
// Work: a subgroup computes 32 filters for a strip that is 8 pixels wide and 2 * ROWS high. The weights are the left
// operand. The right operand's upper lines are one row of the strip, and its lower lines the row ROWS below. A lane
// ends with four consecutive filters of two neighbouring pixels in each row. A workgroup has SUBGROUPS_X x SUBGROUPS_Y
// strips, SUBGROUPS_N sets of filters, and K_SLICES copies of those, each for its own channels. An iteration gives
// each slice DEPTH groups of 16 channels. It is unrolled into steps, one for each group and column of the window.

#include "common/prelude.glsl"

layout(constant_id = 1) const uint ROWS = 2;
layout(constant_id = 2) const uint SUBGROUPS_X = 1;
layout(constant_id = 3) const uint SUBGROUPS_Y = 1;
layout(constant_id = 4) const uint K_SLICES = 1;
layout(constant_id = 5) const uint DEPTH = 2;
layout(constant_id = 6) const uint WINDOW_WIDTH = 3;
layout(constant_id = 7) const uint WINDOW_HEIGHT = 3;
layout(constant_id = 8) const uint AHEAD = 2;  // the steps whose weights are in registers; it divides STEPS_EACH

layout(binding = 0) uniform Params {
    uvec4 tiles_n, tiles_x, tiles_y, splits;  // divisors
    uvec4 space, pitches, pads;               // the image's sizes; pitches count chunks, and w is the batch's
    uint groups, width, height, filters, channels, iterations, iterations_per_split, split_pitch;
    COMMON_PARAMS;
};

#define CHUNK 8
#define OWN_INPUTS 2
#include "common/buffers.glsl"
#include "common/epilogue.glsl"
#include "common/chunks.glsl"
#include "common/fragment_layout.glsl"

const uint SLICE_SUBGROUPS = THREADS / 32 / K_SLICES, SUBGROUPS_N = SLICE_SUBGROUPS / SUBGROUPS_X / SUBGROUPS_Y;
const uint TILE_WIDTH = 8 * SUBGROUPS_X, TILE_HEIGHT = 2 * ROWS * SUBGROUPS_Y;
const uint PATCH_WIDTH = TILE_WIDTH + WINDOW_WIDTH - 1, PIXELS = PATCH_WIDTH * (TILE_HEIGHT + WINDOW_HEIGHT - 1);
const uint STEPS_EACH = DEPTH * WINDOW_WIDTH, STEP_FRAGMENTS = 2 * WINDOW_HEIGHT;
// A thread loads the same chunk of channels for LOADS pixels.
const uint CHUNKS = 2 * DEPTH * K_SLICES, LOAD_STEP = THREADS / CHUNKS, LOADS = (PIXELS + LOAD_STEP - 1) / LOAD_STEP;

// Shared memory has a plane for each group of channels, counted in four float16. Its padding avoids bank conflicts
// between the stores of neighbouring threads.
const uint PLANE = (PIXELS + 3) / 4 * 16 + (CHUNKS == 4 ? 8 : 4), PATCH_SIZE = DEPTH * K_SLICES * PLANE;
const uint QUADS = 4 * ROWS, SUM_SIZE = K_SLICES > 1 ? 2 * QUADS * THREADS : 0;
shared uvec2 tile[PATCH_SIZE > SUM_SIZE ? PATCH_SIZE : SUM_SIZE];

const uint OUTSIDE = 0xffffffffu;
uint pixel_starts[LOADS], own_x, own_y, own_filter, output_base;
uvec4 pixel_chunks[LOADS], weights[AHEAD * STEP_FRAGMENTS];
Accumulator sums[2 * ROWS];

void load_patch(uint iteration, uint end) {
    uint chunk = iteration * CHUNKS + THREAD % CHUNKS;
    bool exists = all(bvec2(iteration < end, chunk * CHUNK < channels));
    [[unroll]] for (uint i = 0; i < LOADS; i++) {
        uvec4 loaded = uvec4(0);
        if (all(bvec2(pixel_starts[i] != OUTSIDE, exists))) loaded = READ_ALIGNED_CHUNK(0, pixel_starts[i] + chunk);
        pixel_chunks[i] = loaded;
    }
}

void store_patch() {
    uint at = THREAD % CHUNKS / 2 * PLANE + THREAD / CHUNKS * 4 + THREAD % 2 * 2;
    [[unroll]] for (uint i = 0; i < LOADS; i++) {
        if ((i + 1) * LOAD_STEP > PIXELS && THREAD / CHUNKS + i * LOAD_STEP >= PIXELS) continue;
        tile[at + i * LOAD_STEP * 4] = pixel_chunks[i].xy;
        tile[at + i * LOAD_STEP * 4 + 1] = pixel_chunks[i].zw;
    }
}

void load_weights(uint start, uint step) {
    [[unroll]] for (uint i = 0; i < STEP_FRAGMENTS; i++)
        weights[step % AHEAD * STEP_FRAGMENTS + i] = READ_ALIGNED_CHUNK(1, start + (step * STEP_FRAGMENTS + i) * 32);
}

void multiply(uint strip, uint step) {
    FragmentA left[STEP_FRAGMENTS];
    [[unroll]] for (uint i = 0; i < STEP_FRAGMENTS; i++) {
        FragmentA fragment;
        uvec4 words = weights[step % AHEAD * STEP_FRAGMENTS + i];
        FILL_FRAGMENT(fragment, words.xz, words.yw)
        left[i] = fragment;
    }
    uint at = strip + step / WINDOW_WIDTH * PLANE + step % WINDOW_WIDTH * 4;
    [[unroll]] for (uint row = 0; row < ROWS + WINDOW_HEIGHT - 1; row++) {
        FragmentB pixels;
        uvec2 upper = tile[at + row * PATCH_WIDTH * 4], lower = tile[at + (row + ROWS) * PATCH_WIDTH * 4];
        FILL_FRAGMENT(pixels, upper, lower)
        [[unroll]] for (uint i = 0; i < STEP_FRAGMENTS; i++) {
            uint sum = 2 * (row - i / 2) + i % 2;
            if (sum < 2 * ROWS) sums[sum] = coopMatMulAdd(left[i], pixels, sums[sum]);
        }
    }
}

// A lane's quads are numbered by their row, then by upper or lower line, and then by pixel.
#define QUAD(q) vec4(sums[(q) / 4 * 2][(q) % 4], sums[(q) / 4 * 2][4 + (q) % 4], \
    sums[(q) / 4 * 2 + 1][(q) % 4], sums[(q) / 4 * 2 + 1][4 + (q) % 4])

uvec2 pixel_of(uint quad) { return uvec2(own_x + quad % 2, own_y + quad / 4 + quad / 2 % 2 * ROWS); }
uint inner_index(uint quad) {
    return output_base + (pixel_of(quad).y * width + pixel_of(quad).x) * filters + own_filter;
}

// Returns the index of a quad in the output, or OUTSIDE.
uint locate(uint quad) { return all(lessThan(pixel_of(quad), uvec2(width, height))) ? inner_index(quad) : OUTSIDE; }

uint own_count() { return min(filters - own_filter, 4); }
EpilogueOperands operands_at(uint index) { return fetch_operands(index == OUTSIDE ? own_filter : index, own_count()); }

const uint ROUND = ROWS % 2 == 0 ? 8 : 4;

// Finishes a round of quads. A dynamic index would spill `sums` to memory, so it takes the first entries and shifts the
// rest down. `all_inside` says that every quad exists, which saves the bounds checks.
void finish_round(uint first, bool all_inside, EpilogueOperands of_filters) {
    uint indices[ROUND];
    EpilogueOperands operands[ROUND];
    [[unroll]] for (uint i = 0; i < ROUND; i++) {
        indices[i] = all_inside ? inner_index(first + i) : locate(first + i);
        uint index = all_inside || indices[i] != OUTSIDE ? indices[i] : own_filter;
        operands[i] = fetch_row_operands(index, own_count(), of_filters);
    }
    [[unroll]] for (uint i = 0; i < ROUND; i++) {
        vec4 result = run_epilogue(QUAD(i), operands[i]);
        if (all_inside || indices[i] != OUTSIDE) store_floats(indices[i], own_count(), result);
    }
    [[unroll]] for (uint j = ROUND / 2; j < 2 * ROWS; j++) sums[j - ROUND / 2] = sums[j];
}

void finish(bool all_inside) {
    EpilogueOperands of_filters = fetch_column_operands(own_filter, own_count());
    if (all_inside) [[dont_unroll]] for (uint first = 0; first < QUADS / ROUND; first++)
        finish_round(first * ROUND, true, of_filters);
    else [[dont_unroll]] for (uint first = 0; first < QUADS / ROUND; first++)
        finish_round(first * ROUND, false, of_filters);
}

// Adds up the slices in shared memory. Each slice then finishes its share of the quads.
void finish_slices(uint slice) {
    const uint SHARE = (QUADS + K_SLICES - 1) / K_SLICES, SLICE_THREADS = THREADS / K_SLICES;
    uint indices[SHARE];
    EpilogueOperands operands[SHARE];
    bool has_filters = own_filter < filters;
    own_filter = has_filters ? own_filter : 0;
    [[unroll]] for (uint i = 0; i < SHARE; i++) {
        indices[i] = all(bvec2(has_filters, i * K_SLICES + slice < QUADS)) ? locate(i * K_SLICES + slice) : OUTSIDE;
        operands[i] = operands_at(indices[i]);
    }
    barrier();
    [[unroll]] for (uint quad = 0; quad < QUADS; quad++) {
        uvec4 bits = floatBitsToUint(QUAD(quad));
        tile[2 * quad * THREADS + THREAD] = bits.xy;
        tile[(2 * quad + 1) * THREADS + THREAD] = bits.zw;
    }
    barrier();
    [[unroll]] for (uint i = 0; i < SHARE; i++) {
        if (indices[i] == OUTSIDE) continue;
        vec4 sum = vec4(0);
        [[unroll]] for (uint other = 0; other < K_SLICES; other++) {
            uint at = 2 * (i * K_SLICES + slice) * THREADS + other * SLICE_THREADS + THREAD % SLICE_THREADS;
            sum += uintBitsToFloat(uvec4(tile[at], tile[at + THREADS]));
        }
        store_with_epilogue(indices[i], own_count(), sum, operands[i]);
    }
}

void main() {
    uint batch = group_index();
    if (batch >= groups) return;
    uint filter_set = divide(batch, tiles_n) * SUBGROUPS_N + gl_SubgroupID % SUBGROUPS_N;
    uvec2 corner;
    corner.x = divide(batch, tiles_x) * TILE_WIDTH;
    corner.y = divide(batch, tiles_y) * TILE_HEIGHT;
    uint split = divide(batch, splits), slice = gl_SubgroupID / SLICE_SUBGROUPS % K_SLICES;
    uint iteration = split * iterations_per_split, end = min(iteration + iterations_per_split, iterations);

    uint image = uint(int(address(VIEW0, 0)) >> 3) + batch * pitches.w;
    [[unroll]] for (uint i = 0; i < LOADS; i++) {
        uint pixel = THREAD / CHUNKS + i * LOAD_STEP;
        uvec2 place = corner + uvec2(pixel % PATCH_WIDTH, pixel / PATCH_WIDTH) - pads.xy;  // negatives wrap
        bool inside = all(bvec3(lessThan(place, space.xy), pixel < PIXELS));
        pixel_starts[i] = inside ? image + place.x * pitches.x + place.y * pitches.y : OUTSIDE;
    }
    load_patch(iteration, end);

    // Sets of filters past the end read the last one, and their results are dropped.
    const uint SLICE_PITCH = STEPS_EACH * STEP_FRAGMENTS * 32;
    uint set_start = min(filter_set, (filters - 1) / 32) * iterations + iteration;
    uint own_weights = address(VIEW1, 0) / CHUNK + (set_start * K_SLICES + slice) * SLICE_PITCH
        + gl_SubgroupInvocationID;
    [[unroll]] for (uint step = 0; step < AHEAD; step++) load_weights(own_weights, step);
    [[unroll]] for (uint i = 0; i < 2 * ROWS; i++) sums[i] = Accumulator(0.0);

    uint strip = gl_SubgroupID / SUBGROUPS_N;
    uvec2 place = uvec2(strip % SUBGROUPS_X * 8, strip / SUBGROUPS_X % SUBGROUPS_Y * 2 * ROWS);
    uint strip_start = slice * DEPTH * PLANE + (place.y * PATCH_WIDTH + place.x) * 4 + gl_SubgroupInvocationID;
    [[dont_unroll]] do {
        barrier();
        store_patch();
        barrier();
        bool goes_on = ++iteration < end;
        load_patch(iteration, end);
        // The last iteration loads its own weights again, since a branch would part the loads from the arithmetic.
        uint next_weights = own_weights + (goes_on ? K_SLICES * SLICE_PITCH : 0);
        [[unroll]] for (uint step = 0; step < STEPS_EACH; step++) {
            multiply(strip_start, step);
            load_weights(step + AHEAD < STEPS_EACH ? own_weights : next_weights, (step + AHEAD) % STEPS_EACH);
        }
        own_weights = next_weights;
    } while (iteration < end);

    own_x = corner.x + place.x + 2 * LANE_PART;
    own_y = corner.y + place.y;
    own_filter = filter_set * 32 + LANE_LINE * 4;
    output_base = split * split_pitch + batch * height * width * filters;
    if (K_SLICES > 1) finish_slices(slice);
    else if (own_filter < filters)
        finish(all(lessThanEqual(corner + place + uvec2(8, 2 * ROWS), uvec2(width, height))));
}

/* variants
[matmul_direct]
defines = { COOPMAT = 1 }
axes.size = { small = { INPUTS = 3, STEPS = 4 }, large = { INPUTS = 7, STEPS = 16 } }
*/
