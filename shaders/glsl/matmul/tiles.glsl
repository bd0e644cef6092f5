// Shared by the tiled matmul shaders, such as fma.comp and coopmat.comp: their parameters, the mapping of
// workgroups to tiles, and the loads from global memory.
//
// Computes, for each batch, A [rows, K] (slot 0) times B [K, columns] (slot 1). If SPATIAL is not zero, it is a
// convolution as an implicit GEMM: a row of A is the window of one output pixel, K runs over the window's taps with the
// channels innermost, and the batches are the convolution's groups.
//
// Layout: each slot's view gives the start of a batch, and the pitches give the rest. B may hold the quantised values
// of packed_weights.glsl. Then there is one batch, B is K-major, and its pitches count bytes.
//
// Work: a workgroup computes one TILE_M x TILE_N tile of the result, TILE_K at a time. Workgroups are numbered by
// batch, split, row tile and column tile, the last varying fastest. With split-K, each split sums `k_per_split` of K,
// and the splits write their partial sums `split_pitch` apart.
//
// Operands are loaded in chunks of CHUNK elements, which the including shader defines. They are prefetched into
// registers, so that the next tile's loads overlap this tile's arithmetic. A CONTIGUOUS view has whole, aligned chunks,
// and any other is loaded one element at a time. A quad is four consecutive elements.

layout(constant_id = 1) const uint TILE_M = 32;
layout(constant_id = 2) const uint TILE_N = 32;
layout(constant_id = 3) const uint TILE_K = 32;
layout(constant_id = 4) const uint K_SLICES = 1;  // sets of threads that each sum a slice of TILE_K
layout(constant_id = 5) const uint SPATIAL = 0;  // a convolution's spatial axes: 0, 2 or 3
layout(constant_id = 6) const bool B_K_MAJOR = false;  // B is consecutive along K, not along its columns
layout(constant_id = 7) const bool EVEN_K = false;  // K is a multiple of TILE_K
layout(constant_id = 16) const bool RECOMPUTE_NANS = false;  // see `recompute_nans`
layout(constant_id = 17) const bool SKIPS_PADDING = false;  // taps in the padding are left out, not read as zero

// The batches are the four phases of a SubpixelConv. Their windows start 0 or 1 pixels further right and down.
layout(constant_id = 19) const bool SUBPIXEL = false;

// B has twice `columns`, and the epilogue combines its halves. A tile has TILE_N / 2 columns of each.
layout(constant_id = 18) const bool GATED = false;
#define SECOND_RESULT GATED

layout(binding = 0) uniform Params {
    uvec4 tiles_n, tiles_m, splits;  // divisors
    uint rows, columns, size_k, k_per_split;
    uint a_row_pitch, a_k_pitch, b_k_pitch, b_column_pitch;
    uint output_batch_pitch, output_row_pitch, split_pitch, groups, scale_pitch, weight_count;
    uvec4 widths, heights, depths, channels, window_widths, window_heights;  // divisors
    uvec4 space, pitches, strides, dilations, pads;                          // width, height, depth
    uint group_channels, group_filters, last_channels;  // see ConvTerms in vkinfer/kernels/matmul/tiled.py
    COMMON_PARAMS;
};

#include "common/lean.glsl"
#include "common/buffers.glsl"
#include "matmul/packed_weights.glsl"
#ifndef OWN_INPUTS
#define OWN_INPUTS (PACKED ? 3 : 2)
#endif
#include "common/epilogue.glsl"
#include "common/chunks.glsl"
#include "matmul/windows.glsl"

// A tile is loaded as lines of chunks. A line is a row of A, and a row of B or, if B is K-major, a column. A thread
// loads the chunk at the same position of A_LOADS lines that lie A_STEP apart, and likewise for B.
const uint A_CHUNKS = TILE_K / CHUNK, A_STEP = THREADS / A_CHUNKS, A_LOADS = (TILE_M + A_STEP - 1) / A_STEP;
const uint B_CHUNKS = (B_K_MAJOR ? TILE_K : TILE_N) / CHUNK, B_LINES = B_K_MAJOR ? TILE_N : TILE_K;
const uint B_STEP = THREADS / B_CHUNKS, B_LOADS = (B_LINES + B_STEP - 1) / B_STEP;

#define B_VECTORIZED (view_mode(VIEW1) == CONTIGUOUS)
uint in_chunks(uint elements) { return uint(int(elements) >> (CHUNK == 8 ? 3 : 2)); }

uint first_row, first_column, first_k, end_k, output_base;
uint a_starts[A_LOADS], b_starts[B_LOADS];
uvec3 a_corners[A_LOADS];
uvec4 a_chunks[A_LOADS], b_chunks[B_LOADS];

// Returns the first line that this thread loads. Shared memory serves eight chunks at a time, which is two lines of
// four chunks. With their padding, those have no bank conflicts if they lie four lines apart.
uint own_line(uint chunks) {
    uint line = THREAD / chunks;
    return chunks == 4 && THREADS % 32 == 0 ? line / 8 * 8 + line % 2 * 4 + line % 8 / 2 : line;
}

uint a_line(uint load) { return own_line(A_CHUNKS) + load * A_STEP; }
uint b_line(uint load) { return (CHUNK == 8 ? own_line(B_CHUNKS) : THREAD / B_CHUNKS) + load * B_STEP; }
bool has_a_line(uint load) { return TILE_M % A_STEP == 0 || a_line(load) < TILE_M; }
bool has_b_line(uint load) { return B_LINES % B_STEP == 0 || b_line(load) < B_LINES; }
uint a_k() { return THREAD % A_CHUNKS * CHUNK; }
uint b_k(uint load) { return B_K_MAJOR ? THREAD % B_CHUNKS * CHUNK : b_line(load); }
uint b_column(uint load) { return first_column + (B_K_MAJOR ? b_line(load) : THREAD % B_CHUNKS * CHUNK); }

// Computes the addresses of this thread's loads of B. Columns past the end read earlier ones, as rows do in `start_a`,
// and their results are dropped.
void start_b(uint batch) {
    uint start = address(VIEW1, batch);
    [[unroll]] for (uint i = 0; i < B_LOADS; i++) {
        uint at = start + b_k(i) * b_k_pitch + (b_column(i) < columns ? b_column(i) : 0) * b_column_pitch;
        b_starts[i] = B_VECTORIZED ? in_chunks(at) : at;
    }
}

// Returns the input coordinates of the first tap of a row's window, and replaces `row` by the index of its image.
uvec3 window_corner(uint batch, inout uint row) {
    uvec3 pixel = uvec3(0);
    pixel.x = divide(row, widths);
    pixel.y = divide(row, heights);
    if (SPATIAL == 3) pixel.z = divide(row, depths);
    if (SUBPIXEL) pixel.xy += uvec2(batch % 2, batch / 2);
    return pixel * strides.xyz - pads.xyz;  // negatives wrap, so one unsigned comparison checks both edges
}

void start_a(uint batch) {
    uint start = address(VIEW0, batch) + (SPATIAL == 0 && A_VECTORIZED ? a_k() : 0);
    [[unroll]] for (uint i = 0; i < A_LOADS; i++) {
        uint row = min(first_row + a_line(i), rows - 1);
        if (SPATIAL != 0) a_corners[i] = window_corner(batch, row);
        uint at = start + row * a_row_pitch + (SPATIAL != 0 ? offset_of(a_corners[i]) : 0);
        a_starts[i] = A_VECTORIZED ? in_chunks(at) : at;
    }
}

bool a_inside(uint load, uvec3 tap) {
    if (SPATIAL == 0) return true;
    return in_space(a_corners[load] + tap);
}

bool within_k(uint k) { return EVEN_K || k < end_k; }

// Loads this thread's chunks of the tile of A that starts at `k0` into registers. Padding and elements past K are zero.
void load_a(uint k0) {
    uint k = k0 + a_k();
    uvec3 tap;
    if (A_VECTORIZED) {
        uint offset = in_chunks(SPATIAL == 0 ? k0 : a_offset(k, tap));
        [[unroll]] for (uint i = 0; i < A_LOADS; i++) {
            uvec4 chunk = uvec4(0);
            if (all(bvec3(within_k(k), has_a_line(i), a_inside(i, tap)))) chunk = READ_ALIGNED_CHUNK(0, a_starts[i] + offset);
            a_chunks[i] = chunk;
        }
        return;
    }
    [[unroll]] for (uint i = 0; i < A_LOADS; i++)
        a_chunks[i] = gather_chunk(a_starts[i], a_corners[i], k, end_k, EVEN_K);
}

// Loads a chunk of quantised values, still encoded. In the result, xy is their two words, or their one word and their
// bit offset in it, and zw is their scale.
uvec4 load_quantized(uint column, uint k) {
    uint at = address(VIEW1, 0) + column * b_column_pitch + k * BITS / 8;
    uvec2 packed_words = STRADDLES ? load_stream((address(VIEW1, 0) + column * b_column_pitch) / 4, k, CHUNK).xy
        : CHUNK * BITS == 64 ? pairs1[at / 8] : uvec2(words1[at / 4], at % 4 * 8);
    return uvec4(packed_words, load_scale(address(VIEW2, 0) + column * scale_pitch, k));
}

uvec2 quantized_bits(uvec4 chunk) { return CHUNK * BITS < 32 && !STRADDLES ? chunk.xx >> chunk.y : chunk.xy; }

// Loads this thread's chunks of the tile of B that starts at `k0` into registers.
void load_b(uint k0) {
    uint offset = k0 * b_k_pitch;
    [[unroll]] for (uint i = 0; i < B_LOADS; i++) {
        uint k = k0 + b_k(i);
        uvec4 loaded = uvec4(0);
        if (PACKED) {
            if (within_k(k) && has_b_line(i)) loaded = load_quantized(min(b_column(i), columns - 1), k);
        } else if (B_VECTORIZED) {
            if (within_k(k) && has_b_line(i)) loaded = READ_ALIGNED_CHUNK(1, b_starts[i] + in_chunks(offset));
        } else {
            float chunk[CHUNK];
            [[unroll]] for (uint e = 0; e < CHUNK; e++) {
                bool inside = k + (B_K_MAJOR ? e : 0) < end_k && b_column(i) + (B_K_MAJOR ? 0 : e) < columns;
                float value = element1(inside ? b_starts[i] + offset + e * (B_K_MAJOR ? 1 : b_column_pitch) : 0);
                chunk[e] = inside ? value : 0.0;
            }
            loaded = pack_chunk(VIEW1, chunk);
        }
        b_chunks[i] = loaded;
    }
}

// Finds this workgroup's tile and its range of K, and returns its batch.
uint choose_tile() {
    uint batch = group_index();
    first_column = divide(batch, tiles_n) * (GATED ? TILE_N / 2 : TILE_N);
    first_row = divide(batch, tiles_m) * TILE_M;
    uint split = divide(batch, splits);
    first_k = split * k_per_split;
    end_k = min(first_k + k_per_split, size_k);
    output_base = split * split_pitch + batch * output_batch_pitch;
    return batch;
}

// Finds the tile, and issues the loads of the first iteration.
void start() {
    uint batch = choose_tile();
    start_b(batch);
    load_b(first_k);
    start_a(batch);
    load_a(first_k);
}

// Issues the loads of the iteration after `k0`. The chunks for `k0` must already be in shared memory.
void prefetch(uint k0) {
    if (k0 + TILE_K >= end_k) return;
    load_b(k0 + TILE_K);
    load_a(k0 + TILE_K);
}

// The output index of a quad of the result, and how many of its elements exist: zero if it lies outside the result.
struct OutputQuad { uint index, count; };

// Locates a quad by its row and column in the tile. Its first element must exist; `locate_quad` checks that.
OutputQuad locate_inner_quad(uint row, uint column) {
    column += first_column;
    return OutputQuad(output_base + (first_row + row) * output_row_pitch + column, min(columns - column, 4));
}

OutputQuad locate_quad(uint row, uint column) {
    if (first_row + row >= rows || first_column + column >= columns) return OutputQuad(0, 0);
    return locate_inner_quad(row, column);
}

// Sums a quad one term at a time, and leaves out the terms that do not belong to the convolution.
vec4 direct_sum(OutputQuad out_quad) {
    uint batch = group_index() / tiles_n.x / tiles_m.x / splits.x;
    uint row = (out_quad.index - output_base) / output_row_pitch;
    uvec4 own_columns = (out_quad.index - output_base) % output_row_pitch + min(uvec4(0, 1, 2, 3), out_quad.count - 1);
    uvec3 corner = SPATIAL == 0 ? uvec3(0) : window_corner(batch, row);
    uint a_start = address(VIEW0, batch) + row * a_row_pitch + (SPATIAL == 0 ? 0 : offset_of(corner));
    uvec4 b_start = address(VIEW1, batch) + own_columns * b_column_pitch, own_groups = own_columns / group_filters;
    vec4 sum = vec4(0);
    [[dont_unroll]] for (uint k = first_k; k < end_k && !all(isnan(sum)); k++) {
        uvec3 tap;
        uint at = a_start + a_offset(k, tap), channel = SPATIAL == 0 ? k : k % channels.x;
        bool inside = SPATIAL == 0 || in_space(corner + tap);
        bool overhangs = SPATIAL != 0 && channel >= last_channels && tap.x == (window_widths.x - 1) * dilations.x;
        if (overhangs || (SKIPS_PADDING && !inside)) continue;
        uvec4 b_at = b_start + k * b_k_pitch;
        vec4 b = vec4(element1(b_at.x), element1(b_at.y), element1(b_at.z), element1(b_at.w));
        float a = element0(inside ? at : 0);
        sum = mix(sum, sum + (inside ? a : 0.0) * b, equal(own_groups, uvec4(channel / group_channels)));
    }
    return sum;
}

// With RECOMPUTE_NANS, the GEMM has terms with a factor of zero that only fill its tiles. Zero times an infinity is
// NaN, so a sum that is NaN is computed again without those terms.
vec4 recompute_nans(OutputQuad out_quad, vec4 sum) {
    if (RECOMPUTE_NANS) {
        [[dont_flatten]] if (any(isnan(sum)) && out_quad.count > 0) sum = mix(sum, direct_sum(out_quad), isnan(sum));
    }
    return sum;
}

// Loads the epilogue's operands for a quad.
EpilogueOperands operands_at(OutputQuad out_quad) { return fetch_operands(out_quad.index, max(out_quad.count, 1)); }
