// Shared by direct.comp and direct_bf16x6.comp: direct convolution with a stride of one, on cooperative matrices
// (fragments) with the known layout of common/fragment_layout.glsl. An implicit GEMM loads a pixel once for each tap.
// Here a patch of the image goes to shared memory once, and serves all the taps.
//
// Layout: the image [batch, height, width, channels] (slot 0) and the weights (slot 1) -> [splits, batch, height,
// width, PHASES, filters]. The including shader defines CHUNK, and PIECES, the 16-bit numbers that shared memory has
// for an element.
//
// Work: a subgroup computes 32 filters for a strip that is 8 pixels wide and 2 * ROWS high. The weights are the left
// operand. The right operand's upper lines are one row of the strip, and its lower lines the row ROWS below. A lane
// ends with four consecutive filters of two neighbouring pixels in each row. A workgroup has SUBGROUPS_X x SUBGROUPS_Y
// strips, SUBGROUPS_N sets of filters, and K_SLICES copies of those, each for its own channels. An iteration gives
// each slice DEPTH groups of 16 channels.

layout(constant_id = 1) const uint ROWS = 2;
layout(constant_id = 2) const uint SUBGROUPS_X = 1;
layout(constant_id = 3) const uint SUBGROUPS_Y = 1;
layout(constant_id = 4) const uint K_SLICES = 1;
layout(constant_id = 5) const uint DEPTH = 2;
layout(constant_id = 6) const uint WINDOW_WIDTH = 3;
layout(constant_id = 7) const uint WINDOW_HEIGHT = 3;
// Four for a SubpixelConv. Each phase has its own weights, its own filters in the result, and a window that starts 0 or
// 1 pixels further right and down.
layout(constant_id = 9) const uint PHASES = 1;

layout(binding = 0) uniform Params {
    uvec4 tiles_n, tiles_x, tiles_y, splits;  // divisors
    uvec4 space, pitches, pads;               // the image's sizes; pitches count chunks, and w is the batch's
    uint groups, width, height, filters, channels, iterations, iterations_per_split, split_pitch;
#if PIECES > 1
    uint weight_pitch;
#endif
    COMMON_PARAMS;
};

#define OWN_INPUTS 2
#include "common/buffers.glsl"
#include "common/epilogue.glsl"
#include "common/chunks.glsl"
#include "common/fragment_layout.glsl"

const uint SLICE_SUBGROUPS = THREADS / 32 / K_SLICES, SUBGROUPS_N = SLICE_SUBGROUPS / SUBGROUPS_X / SUBGROUPS_Y;
const uint TILE_WIDTH = 8 * SUBGROUPS_X, TILE_HEIGHT = 2 * ROWS * SUBGROUPS_Y;
const uint PATCH_WIDTH = TILE_WIDTH + WINDOW_WIDTH - 1, PIXELS = PATCH_WIDTH * (TILE_HEIGHT + WINDOW_HEIGHT - 1);
// A thread loads the same chunk of channels for LOADS pixels.
const uint CHUNKS = 16 / CHUNK * DEPTH * K_SLICES, LOAD_STEP = THREADS / CHUNKS;
const uint LOADS = (PIXELS + LOAD_STEP - 1) / LOAD_STEP;

// Shared memory has a plane for each group of channels, counted in four 16-bit numbers. A plane holds one piece after
// another. Its padding avoids bank conflicts between the stores of neighbouring threads.
const uint PIECE_PITCH = (PIXELS + 3) / 4 * 16, PLANE = PIECES * PIECE_PITCH + (DEPTH * K_SLICES == 2 ? 8 : 4);
const uint PATCH_SIZE = DEPTH * K_SLICES * PLANE, QUADS = 4 * ROWS, SUM_SIZE = K_SLICES > 1 ? 2 * QUADS * THREADS : 0;
shared uvec2 tile[PATCH_SIZE > SUM_SIZE ? PATCH_SIZE : SUM_SIZE];

const uint OUTSIDE = 0xffffffffu;
uint pixel_starts[LOADS], own_x, own_y, own_filter, output_base;
uvec4 pixel_chunks[LOADS];
Accumulator sums[2 * ROWS];

// What a subgroup computes. `corner` is its workgroup's first pixel, and it runs from `iteration` to `end`.
struct Work { uint batch, phase, filter_set, split, slice, iteration, end; uvec2 corner; };

Work find_work() {
    Work work;
    work.batch = group_index() / PHASES;
    work.phase = group_index() % PHASES;
    work.filter_set = divide(work.batch, tiles_n) * SUBGROUPS_N + gl_SubgroupID % SUBGROUPS_N;
    work.corner.x = divide(work.batch, tiles_x) * TILE_WIDTH;
    work.corner.y = divide(work.batch, tiles_y) * TILE_HEIGHT;
    work.split = divide(work.batch, splits);
    work.slice = gl_SubgroupID / SLICE_SUBGROUPS % K_SLICES;
    work.iteration = work.split * iterations_per_split;
    work.end = min(work.iteration + iterations_per_split, iterations);
    return work;
}

// Returns the first pixel of this subgroup's strip within the tile.
uvec2 strip_place() {
    uint strip = gl_SubgroupID / SUBGROUPS_N;
    return uvec2(strip % SUBGROUPS_X * 8, strip / SUBGROUPS_X % SUBGROUPS_Y * 2 * ROWS);
}

// Returns where this lane's part of that pixel lies in shared memory.
uint strip_start(uint slice) {
    return slice * DEPTH * PLANE + (strip_place().y * PATCH_WIDTH + strip_place().x) * 4 + gl_SubgroupInvocationID;
}

void locate_patch(Work work) {
    uint image = uint(int(address(VIEW0, 0)) >> (CHUNK == 8 ? 3 : 2)) + work.batch * pitches.w;
    [[unroll]] for (uint i = 0; i < LOADS; i++) {
        uint pixel = THREAD / CHUNKS + i * LOAD_STEP;
        uvec2 place = work.corner + uvec2(pixel % PATCH_WIDTH, pixel / PATCH_WIDTH) - pads.xy;  // negatives wrap
        if (PHASES > 1) place += uvec2(work.phase % 2, work.phase / 2);
        bool inside = all(bvec3(lessThan(place, space.xy), pixel < PIXELS));
        pixel_starts[i] = inside ? image + place.x * pitches.x + place.y * pitches.y : OUTSIDE;
    }
}

bool past_patch(uint load) { return (load + 1) * LOAD_STEP > PIXELS && THREAD / CHUNKS + load * LOAD_STEP >= PIXELS; }

void load_patch(uint iteration, uint end) {
    uint chunk = iteration * CHUNKS + THREAD % CHUNKS;
    bool exists = all(bvec2(iteration < end, chunk * CHUNK < channels));
    [[unroll]] for (uint i = 0; i < LOADS; i++) {
        uvec4 loaded = uvec4(0);
        if (all(bvec2(pixel_starts[i] != OUTSIDE, exists))) loaded = READ_ALIGNED_CHUNK(0, pixel_starts[i] + chunk);
        pixel_chunks[i] = loaded;
    }
}

// A lane's quads are numbered by their row, then by upper or lower line, and then by pixel.
#define QUAD(q) vec4(sums[(q) / 4 * 2][(q) % 4], sums[(q) / 4 * 2][4 + (q) % 4], \
    sums[(q) / 4 * 2 + 1][(q) % 4], sums[(q) / 4 * 2 + 1][4 + (q) % 4])

uvec2 pixel_of(uint quad) { return uvec2(own_x + quad % 2, own_y + quad / 4 + quad / 2 % 2 * ROWS); }
uint inner_index(uint quad) {
    return output_base + (pixel_of(quad).y * width + pixel_of(quad).x) * (PHASES * filters) + own_filter;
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
    EpilogueOperands of_filters = fetch_column_operands((PHASES > 1 ? output_base : 0) + own_filter, own_count());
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

void store_results(Work work) {
    uvec2 first = work.corner + strip_place();
    own_x = first.x + 2 * LANE_PART;
    own_y = first.y;
    own_filter = work.filter_set * 32 + LANE_LINE * 4;
    output_base = work.split * split_pitch + (work.batch * height * width * PHASES + work.phase) * filters;
    if (K_SLICES > 1) finish_slices(work.slice);
    else if (own_filter < filters) finish(all(lessThanEqual(first + uvec2(8, 2 * ROWS), uvec2(width, height))));
}
