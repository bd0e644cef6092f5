#version 450
// Tiled matmul and implicit GEMM convolution in float32, as three products of float16 pieces wherever the numbers allow
// that, and otherwise as six of bfloat16. See bf16x6.glsl for the work, and common/half_pieces.glsl for the arithmetic.
// Slot 2 holds B's pieces. There is one batch and one slice of K, TILE_K is 32, and TILE_M at most 64.
//
// A's scale is chosen by a workgroup's first tile, and leaves room for numbers 32 times as large. At a tile that does
// not fit, the workgroup takes six products for a stretch, and then chooses again. Each stretch is four times as long
// as the last, so numbers that never fit cost few tries.

#include "common/prelude.glsl"
#extension GL_EXT_bfloat16 : require
#extension GL_EXT_shader_explicit_arithmetic_types_int16 : require

// Fragments must be aligned to 16 bytes, which only a sole shared variable is sure to be. So the buffers are followed
// by a flag for each, which says that its tile does not fit, and then by each subgroup's summary.
#define MISFITS (2 * BUFFER_SIZE)
#define SUMMARIES (MISFITS + 2)
#define SHARED_SIZE (SUMMARIES + THREADS / 32)
#define OWN_INPUTS 3
#include "matmul/bf16x6.glsl"
#include "common/half_pieces.glsl"

float a_scale;
uint own_blocks;
uvec4 b_pieces[8];
vec4 inverses[2];

uint block_at(uint k0) { return own_blocks + k0 / TILE_K * BLOCK_QUADS; }

// Loads the pieces of one fragment of columns.
void load_pieces(uint k0, uint j) {
    [[unroll]] for (uint i = 0; i < 4; i++)
        b_pieces[4 * j + i] = quads2[block_at(k0) + (4 * j + i) * 32 + gl_SubgroupInvocationID];
}

vec4 load_inverses(uint k0, uint quad) { return uintBitsToFloat(quads2[block_at(k0) + BLOCK_PIECES + quad]); }

// Returns zero if a block of B does not fit.
uint load_flag(uint k0) { return words2[(block_at(k0) + BLOCK_PIECES) * 4]; }

// Chooses the scale by the tile of A that has been loaded. Returns whether that may be split.
bool choose_scale() {
    uint summary = 0;
    [[unroll]] for (uint i = 0; i < A_LOADS; i++)
        summary = merge_summaries(summary, summary_of(chunk_values(VIEW0, a_chunks[i])));
    [[unroll]] for (uint lane = 1; lane < 32; lane *= 2)
        summary = merge_summaries(summary, subgroupShuffleXor(summary, lane));
    if (gl_SubgroupInvocationID == 0) tile[SUMMARIES + gl_SubgroupID].x = summary;
    if (THREAD < 2) tile[MISFITS + THREAD].x = 0;
    barrier();
    [[unroll]] for (uint i = 0; i < THREADS / 32; i++) summary = merge_summaries(summary, tile[SUMMARIES + i].x);
    // A convolution's first taps may all lie in the padding. Zeros in a matmul may be the start of one-hot rows.
    if (SPATIAL != 0 && summary == 0) summary = ORDINARY;
    a_scale = scale_for(summary, 10);
    return may_split(summary);
}

// Stores the pieces of the tile of A that has been loaded, and returns whether they fit.
bool share_halves(uint number) {
    Extremes seen = NO_EXTREMES;
    uint at = number * BUFFER_SIZE + a_line(0) * A_PITCH + THREAD % A_CHUNKS;
    [[unroll]] for (uint i = 0; i < A_LOADS; i++) {
        uvec4 pieces = half_pieces(chunk_values(VIEW0, a_chunks[i]), a_scale, seen);
        if (has_a_line(i)) {
            tile[at + i * A_STEP * A_PITCH] = pieces.xy;
            tile[at + i * A_STEP * A_PITCH + A_CHUNKS] = pieces.zw;
        }
    }
    return all_fit(seen, a_scale);
}

void report_misfits(uint number, bool a_fits, uint b_flag) {
    if (all(bvec2(a_fits, b_flag != 0))) return;
    atomicOr(tile[MISFITS + number].x, 1, gl_ScopeWorkgroup, gl_StorageSemanticsNone, gl_SemanticsRelaxed);
}

FragmentB b_fragment(uint i) {
    FragmentB fragment;
    FILL_FRAGMENT(fragment, b_pieces[i].xy, b_pieces[i].zw)
    return fragment;
}

void multiply_halves(uint number, uint i, uint j) {
    Accumulator small = Accumulator(0.0), large = Accumulator(0.0), sum = sums[2 * i + j];
    [[unroll]] for (uint step = 0; step < 2; step++) {
        FragmentA high, low;
        uint at = number * BUFFER_SIZE + i * 16 * A_PITCH + step * 4;
        coopMatLoad(high, tile, at, A_PITCH, BY_ROWS);
        coopMatLoad(low, tile, at + A_CHUNKS, A_PITCH, BY_ROWS);
        small = coopMatMulAdd(low, b_fragment(4 * j + 2 * step), small);
        large = coopMatMulAdd(high, b_fragment(4 * j + 2 * step), large);
        small = coopMatMulAdd(high, b_fragment(4 * j + 2 * step + 1), small);
    }
    [[unroll]] for (uint e = 0; e < 8; e++)
        sum[e] = fma(fma(small[e], 1.0 / LOW_SCALE, large[e]), inverses[e % 2][2 * j + e % 4 / 2], sum[e]);
    sums[2 * i + j] = sum;
}

// Adds tiles from `k0` on for as long as they fit, and returns the start of the next.
uint add_three_products(uint k0) {
    load_a(k0);
    uint first_flag = load_flag(k0), b_flag = load_flag(k0_after(k0, 1));
    [[unroll]] for (uint j = 0; j < 2; j++) load_pieces(k0, j);
    if (!choose_scale()) return k0;
    report_misfits(0, share_halves(0), first_flag);
    load_a(k0_after(k0, 1));
    uint current = 0;
    [[dont_unroll]] do {
        barrier();
        if (tile[MISFITS + current].x != 0) break;
        [[unroll]] for (uint i = 0; i < 2; i++)
            inverses[i] = load_inverses(k0, 2 * LANE_PART + i) * inverse_power(a_scale);
        report_misfits(1 - current, share_halves(1 - current), b_flag);
        b_flag = load_flag(k0_after(k0, 2));
        load_a(k0_after(k0, 2));
#define MULTIPLY_LEFT(i) multiply_halves(current, i, 0)
#define MULTIPLY_RIGHT(i) multiply_halves(current, i, 1)
        REPEAT_UP_TO_4(FRAGMENTS_M, MULTIPLY_LEFT)
        load_pieces(k0_after(k0, 1), 0);
        REPEAT_UP_TO_4(FRAGMENTS_M, MULTIPLY_RIGHT)
        load_pieces(k0_after(k0, 1), 1);
        current = 1 - current;
        k0 += TILE_K;
    } while (k0 < end_k);
    return k0;
}

void main() {
    if (group_index() >= groups) return;
    start_sums();
    // Blocks past the last column read the last one, and their results are dropped.
    uint column_block = min(first_column / 32 + gl_SubgroupID, (columns - 1) / 32);
    own_blocks = address(VIEW2, 0) / 4 + column_block * ((size_k + TILE_K - 1) / TILE_K) * BLOCK_QUADS;
    uint k0 = first_k, stretch = TILE_K;
    [[dont_unroll]] do {
        k0 = add_three_products(k0);
        if (k0 >= end_k) break;
        k0 = add_six_products(k0, min(k0 + stretch, end_k));
        stretch *= 4;
    } while (k0 < end_k);
    finish();
}

/* variants
[matmul_f16x3]
defines = { COOPMAT = 1, INPUTS = 7 }
axes.size = { small = { STEPS = 4 }, large = { STEPS = 16 } }
*/
