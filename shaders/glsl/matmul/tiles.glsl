// What the tiled matrix products share: their parameters, the choice of a workgroup's tile, and the loads.
//
// For each batch, A [rows, depth] (slot 0) times B [depth, columns] (slot 1). Both slots' views give the start of a
// batch. In a convolution (SPATIAL axes) a row of A is an output pixel and its depth runs over the window and the
// channels; the batches are its groups. A split of the depth writes partial sums, `split_pitch` apart.
//
// B may be the codes of codes.glsl. Then there is one batch, B's pitches count bytes, and its chunks run along the depth.
//
// Operands move in chunks of CHUNK elements, through registers, so that the next tile's loads overlap this tile's
// arithmetic. The kernel defines CHUNK, and is told by a CONTIGUOUS view that its chunks are whole and aligned.

layout(constant_id = 1) const uint TILE_M = 32;
layout(constant_id = 2) const uint TILE_N = 32;
layout(constant_id = 3) const uint TILE_K = 32;
layout(constant_id = 4) const uint TEAMS_K = 1;         // groups of threads that share out a tile's depth
layout(constant_id = 5) const uint SPATIAL = 0;         // 0, 2 or 3
layout(constant_id = 6) const bool B_BY_DEPTH = false;  // B's chunks run along its depth, not its columns
layout(constant_id = 7) const bool WHOLE_TILES = false;  // the depth is a multiple of TILE_K
layout(constant_id = 16) const bool REPAIRS = false;  // see `repaired`
layout(constant_id = 17) const bool SKIPS_PADDING = false;

layout(binding = 0) uniform Params {
    uvec4 tiles_n, tiles_m, splits;  // divisors
    uint rows, columns, depth, split_depth;
    uint a_row_pitch, a_pitch, b_depth_pitch, b_column_pitch;
    uint output_batch_pitch, output_row_pitch, split_pitch, groups, scale_pitch;
    uvec4 widths, heights, depths, channels, window_widths, window_heights;  // divisors
    uvec4 space, pitches, strides, dilations, pads;                          // width, height, depth
    uint group_channels, group_filters, last_channels;
    TABLE;
};

#include "common/buffers.glsl"
#include "matmul/packed_weights.glsl"
#define OWN_INPUTS (PACKED ? 3 : 2)
#include "common/epilogue.glsl"
#include "common/chunks.glsl"

// A tile is loaded as lines of chunks. A thread keeps to one place in the line.
const uint A_CHUNKS = TILE_K / CHUNK, A_STEP = THREADS / A_CHUNKS, A_LOADS = (TILE_M + A_STEP - 1) / A_STEP;
const uint B_CHUNKS = (B_BY_DEPTH ? TILE_K : TILE_N) / CHUNK, B_LINES = B_BY_DEPTH ? TILE_N : TILE_K;
const uint B_STEP = THREADS / B_CHUNKS, B_LOADS = (B_LINES + B_STEP - 1) / B_STEP;

// Whole chunks are addressed in chunks, so that a load in the main loop costs little more than one addition.
#define A_WHOLE (view_mode(VIEW0) == CONTIGUOUS)
#define B_WHOLE (view_mode(VIEW1) == CONTIGUOUS)
uint in_chunks(uint elements) { return uint(int(elements) >> (CHUNK == 8 ? 3 : 2)); }

uint first_row, first_column, first_k, last_k, output_base;
uint a_starts[A_LOADS], b_starts[B_LOADS];
uvec3 a_corners[A_LOADS];
uvec4 a_chunks[A_LOADS], b_chunks[B_LOADS];

// Shared memory takes eight chunks at a time. Padded lines of four are free of bank conflicts if they lie four apart.
uint own_line(uint chunks) {
    uint line = THREAD / chunks;
    return chunks == 4 && THREADS % 32 == 0 ? line / 8 * 8 + line % 2 * 4 + line % 8 / 2 : line;
}

uint a_line(uint load) { return own_line(A_CHUNKS) + load * A_STEP; }
uint b_line(uint load) { return (CHUNK == 8 ? own_line(B_CHUNKS) : THREAD / B_CHUNKS) + load * B_STEP; }
bool has_a_line(uint load) { return TILE_M % A_STEP == 0 || a_line(load) < TILE_M; }
bool has_b_line(uint load) { return B_LINES % B_STEP == 0 || b_line(load) < B_LINES; }
uint a_k() { return THREAD % A_CHUNKS * CHUNK; }
uint b_k(uint load) { return B_BY_DEPTH ? THREAD % B_CHUNKS * CHUNK : b_line(load); }
uint b_column(uint load) { return first_column + (B_BY_DEPTH ? b_line(load) : THREAD % B_CHUNKS * CHUNK); }

uint offset_of(uvec3 at) {
    return at.x * pitches.x + at.y * pitches.y + (SPATIAL == 3 ? at.z * pitches.z : 0);
}

// Rows and columns past the end repeat earlier ones, and their results are dropped.
void start_b(uint batch) {
    uint start = address(VIEW1, batch);
    [[unroll]] for (uint i = 0; i < B_LOADS; i++) {
        uint at = start + b_k(i) * b_depth_pitch + (b_column(i) < columns ? b_column(i) : 0) * b_column_pitch;
        b_starts[i] = B_WHOLE ? in_chunks(at) : at;
    }
}

// Returns the corner of a row's window, and leaves the number of its image in `row`.
uvec3 window_corner(inout uint row) {
    uvec3 place = uvec3(0);
    place.x = divide(row, widths);
    place.y = divide(row, heights);
    if (SPATIAL == 3) place.z = divide(row, depths);
    return place * strides.xyz - pads.xyz;  // wraps below zero, so one comparison finds both margins
}

void start_a(uint batch) {
    uint start = address(VIEW0, batch) + (SPATIAL == 0 && A_WHOLE ? a_k() : 0);
    [[unroll]] for (uint i = 0; i < A_LOADS; i++) {
        uint row = min(first_row + a_line(i), rows - 1);
        if (SPATIAL != 0) a_corners[i] = window_corner(row);
        uint at = start + row * a_row_pitch + (SPATIAL != 0 ? offset_of(a_corners[i]) : 0);
        a_starts[i] = A_WHOLE ? in_chunks(at) : at;
    }
}

// Where depth `k` lies from the start of a row of A, and how far into the window that is.
uint a_offset(uint k, out uvec3 tap) {
    tap = uvec3(0);
    if (SPATIAL == 0) return k * a_pitch;
    uint channel = divide(k, channels);
    tap.x = divide(k, window_widths);
    tap.y = SPATIAL == 3 ? divide(k, window_heights) : k;
    tap.z = SPATIAL == 3 ? k : 0;
    tap *= dilations.xyz;
    return offset_of(tap) + channel * (A_WHOLE ? 1 : a_pitch);
}

bool in_space(uvec3 pixel) {
    bvec3 inside = lessThan(pixel, space.xyz);
    return all(bvec3(inside.xy, SPATIAL == 2 || inside.z));
}

bool a_inside(uint load, uvec3 tap) {
    if (SPATIAL == 0) return true;
    return in_space(a_corners[load] + tap);
}

bool within_depth(uint k) { return WHOLE_TILES || k < last_k; }

void load_a(uint tile_k) {
    uint k = tile_k + a_k();
    uvec3 tap;
    if (A_WHOLE) {
        uint offset = in_chunks(SPATIAL == 0 ? tile_k : a_offset(k, tap));
        [[unroll]] for (uint i = 0; i < A_LOADS; i++) {
            uvec4 chunk = uvec4(0);
            if (all(bvec3(within_depth(k), has_a_line(i), a_inside(i, tap)))) chunk = CHUNK_NUMBER(0, a_starts[i] + offset);
            a_chunks[i] = chunk;
        }
        return;
    }
    [[unroll]] for (uint i = 0; i < A_LOADS; i++) {
        float chunk[CHUNK];
        [[unroll]] for (uint e = 0; e < CHUNK; e++) {
            uint offset = a_offset(k + e, tap);
            bool inside = all(bvec2(within_depth(k + e), a_inside(i, tap)));
            float value = element0(inside ? a_starts[i] + offset : 0);
            chunk[e] = inside ? value : 0.0;
        }
        a_chunks[i] = assemble(VIEW0, chunk);
    }
}

// A chunk of codes travels as the words that hold it, and then those of its scale.
uvec4 load_codes(uint column, uint k) {
    uint at = address(VIEW1, 0) + column * b_column_pitch + k * BITS / 8;
    uvec2 codes = CHUNK * BITS == 64 ? pairs1[at / 8] : uvec2(words1[at / 4], at % 4 * 8);
    return uvec4(codes, scale_words(address(VIEW2, 0) + column * scale_pitch + scale_offset(k)));
}

uvec2 codes_of(uvec4 chunk) { return CHUNK * BITS < 32 ? chunk.xx >> chunk.y : chunk.xy; }

void load_b(uint tile_k) {
    uint offset = tile_k * b_depth_pitch;
    [[unroll]] for (uint i = 0; i < B_LOADS; i++) {
        uint k = tile_k + b_k(i);
        uvec4 whole = uvec4(0);
        if (PACKED) {
            if (within_depth(k) && has_b_line(i)) whole = load_codes(min(b_column(i), columns - 1), k);
        } else if (B_WHOLE) {
            if (within_depth(k) && has_b_line(i)) whole = CHUNK_NUMBER(1, b_starts[i] + in_chunks(offset));
        } else {
            float chunk[CHUNK];
            [[unroll]] for (uint e = 0; e < CHUNK; e++) {
                bool inside = k + (B_BY_DEPTH ? e : 0) < last_k && b_column(i) + (B_BY_DEPTH ? 0 : e) < columns;
                float value = element1(inside ? b_starts[i] + offset + e * (B_BY_DEPTH ? 1 : b_column_pitch) : 0);
                chunk[e] = inside ? value : 0.0;
            }
            whole = assemble(VIEW1, chunk);
        }
        b_chunks[i] = whole;
    }
}

// Chooses this workgroup's tile, and returns its batch.
uint choose_tile() {
    uint batch = group_index();
    first_column = divide(batch, tiles_n) * TILE_N;
    first_row = divide(batch, tiles_m) * TILE_M;
    uint split = divide(batch, splits);
    first_k = split * split_depth;
    last_k = min(first_k + split_depth, depth);
    output_base = split * split_pitch + batch * output_batch_pitch;
    return batch;
}

// Chooses the tile, and starts the loads of its first step.
void start() {
    uint batch = choose_tile();
    start_b(batch);
    load_b(first_k);
    start_a(batch);
    load_a(first_k);
}

// Refills the registers, whose chunks have gone to shared memory for the step at `tile_k`.
void load_ahead(uint tile_k) {
    if (tile_k + TILE_K >= last_k) return;
    load_b(tile_k + TILE_K);
    load_a(tile_k + TILE_K);
}

// A quad of the result, by its row and column in the tile. One outside the result has a count of zero.
struct Place { uint index, count; };

Place place_inside(uint row, uint column) {
    column += first_column;
    return Place(output_base + (first_row + row) * output_row_pitch + column, min(columns - column, 4));
}

Place place_of(uint row, uint column) {
    if (first_row + row >= rows || first_column + column >= columns) return Place(0, 0);
    return place_inside(row, column);
}

// Sums a quad one term at a time, and leaves out those that are not the convolution's: see Terms in kernels/matmul/tiled.py.
vec4 direct_sum(Place place) {
    uint batch = group_index() / tiles_n.x / tiles_m.x / splits.x;
    uint row = (place.index - output_base) / output_row_pitch;
    uvec4 own_columns = (place.index - output_base) % output_row_pitch + min(uvec4(0, 1, 2, 3), place.count - 1);
    uvec3 corner = SPATIAL == 0 ? uvec3(0) : window_corner(row);
    uint a_start = address(VIEW0, batch) + row * a_row_pitch + (SPATIAL == 0 ? 0 : offset_of(corner));
    uvec4 b_start = address(VIEW1, batch) + own_columns * b_column_pitch, own_groups = own_columns / group_filters;
    vec4 sum = vec4(0);
    [[dont_unroll]] for (uint k = first_k; k < last_k && !all(isnan(sum)); k++) {
        uvec3 tap;
        uint at = a_start + a_offset(k, tap), channel = SPATIAL == 0 ? k : k % channels.x;
        bool inside = SPATIAL == 0 || in_space(corner + tap);
        bool overhangs = SPATIAL != 0 && channel >= last_channels && tap.x == (window_widths.x - 1) * dilations.x;
        if (overhangs || (SKIPS_PADDING && !inside)) continue;
        uvec4 b_at = b_start + k * b_depth_pitch;
        vec4 b = vec4(element1(b_at.x), element1(b_at.y), element1(b_at.z), element1(b_at.w));
        float a = element0(inside ? at : 0);
        sum = mix(sum, sum + (inside ? a : 0.0) * b, equal(own_groups, uvec4(channel / group_channels)));
    }
    return sum;
}

// With REPAIRS, the product has terms with a factor of zero that only fill its tiles, and may have made a NaN.
vec4 repaired(Place place, vec4 sum) {
    if (REPAIRS) {
        [[dont_flatten]] if (any(isnan(sum)) && place.count > 0) sum = mix(sum, direct_sum(place), isnan(sum));
    }
    return sum;
}

Operands operands_at(Place place) { return fetch_operands(place.index, max(place.count, 1)); }
