#version 450
// Tiled matmul and implicit GEMM convolution in float32, on cooperative matrices of bfloat16. See tiles.glsl for the
// layout, and fragment_tiles.glsl for each subgroup's share of the work. B is not K-major.
//
// A float32 is the exact sum of three bfloat16 pieces, which have its range. Of the nine products of two numbers'
// pieces, the three smallest are below float32's rounding, and are left out. Matrix units truncate their sums, so they
// add only the products of one fragment, smallest first, and float32 arithmetic adds up the fragments. The pieces of an
// infinity are NaN, so the host sets RECOMPUTE_NANS.

#include "common/prelude.glsl"
#extension GL_EXT_bfloat16 : require

#define CHUNK 4
#include "matmul/tiles.glsl"
#include "matmul/fragment_tiles.glsl"

#define PieceA coopmat<bfloat16_t, gl_ScopeSubgroup, COOPMAT_M, COOPMAT_K, gl_MatrixUseA>
#define PieceB coopmat<bfloat16_t, gl_ScopeSubgroup, COOPMAT_K, COOPMAT_N, gl_MatrixUseB>

// A line holds its first pieces, then its second and its third, and 16 bytes of padding against bank conflicts.
const uint A_PITCH = 3 * A_CHUNKS + 2, B_PITCH = 3 * B_CHUNKS + 2, B_BASE = TILE_M * A_PITCH;
const uint OPERAND_SIZE = B_BASE + B_LINES * B_PITCH;

shared uvec2 tile[OPERAND_SIZE > 2 * SUM_SIZE ? OPERAND_SIZE : 2 * SUM_SIZE];

void share_sums(uint at, Accumulator fragment) { coopMatStore(fragment, tile, 2 * at, 2 * SUM_PITCH, BY_ROWS); }
vec4 shared_sum(uint at) { return uintBitsToFloat(uvec4(tile[2 * at], tile[2 * at + 1])); }

void store_pieces(uint at, uint apart, vec4 rest) {
    [[unroll]] for (uint piece = 0; piece < 3; piece++) {
        uvec4 bits = floatBitsToUint(rest), leading = bits & 0xffff0000u;
        tile[at + piece * apart] = bits.xz >> 16 | leading.yw;
        rest -= uintBitsToFloat(leading);
    }
}

void store_shared() {
    uint a_at = a_line(0) * A_PITCH + THREAD % A_CHUNKS, b_at = B_BASE + b_line(0) * B_PITCH + THREAD % B_CHUNKS;
    [[unroll]] for (uint i = 0; i < B_LOADS; i++) {
        if (has_b_line(i)) store_pieces(b_at + i * B_STEP * B_PITCH, B_CHUNKS, chunk_values(VIEW1, b_chunks[i]));
    }
    [[unroll]] for (uint i = 0; i < A_LOADS; i++) {
        if (has_a_line(i)) store_pieces(a_at + i * A_STEP * A_PITCH, A_CHUNKS, chunk_values(VIEW0, a_chunks[i]));
    }
}

// Accumulates one fragment's worth of K.
void multiply(uint a_at, uint b_at) {
    PieceB b[3 * FRAGMENTS_N];
    [[unroll]] for (uint j = 0; j < 3 * FRAGMENTS_N; j++)
        coopMatLoad(b[j], tile, b_at + j / 3 * (COOPMAT_N / CHUNK) + j % 3 * B_CHUNKS, B_PITCH, BY_ROWS);
    [[unroll]] for (uint i = 0; i < FRAGMENTS_M; i++) {
        PieceA a[3];
        [[unroll]] for (uint piece = 0; piece < 3; piece++)
            coopMatLoad(a[piece], tile, a_at + i * SUBGROUPS_M * COOPMAT_M * A_PITCH + piece * A_CHUNKS, A_PITCH, BY_ROWS);
        [[unroll]] for (uint j = 0; j < FRAGMENTS_N; j++) {
            Accumulator sum = coopMatMulAdd(a[2], b[3 * j], Accumulator(0.0));
            sum = coopMatMulAdd(a[0], b[3 * j + 2], sum);
            sum = coopMatMulAdd(a[1], b[3 * j + 1], sum);
            sum = coopMatMulAdd(a[1], b[3 * j], sum);
            sum = coopMatMulAdd(a[0], b[3 * j + 1], sum);
            sums[i * FRAGMENTS_N + j] += coopMatMulAdd(a[0], b[3 * j], sum);
        }
    }
}

void main() {
    if (group_index() >= groups) return;
    start_tile();
    uint a_at = subgroup_m * COOPMAT_M * A_PITCH + k_slice * (COOPMAT_K / CHUNK);
    uint b_at = B_BASE + subgroup_n * FRAGMENTS_N * (COOPMAT_N / CHUNK) + k_slice * COOPMAT_K * B_PITCH;

    uint k0 = first_k;
    [[dont_unroll]] do {
        store_shared();
        barrier();
        prefetch(k0);
        [[unroll]] for (uint k = 0; k < TILE_K; k += K_SLICES * COOPMAT_K) multiply(a_at + k / CHUNK, b_at + k * B_PITCH);
        barrier();
        k0 += TILE_K;
    } while (k0 < end_k);

    finish_tile();
}

/* variants
[matmul_bf16x6]
defines = { COOPMAT = 1 }
axes.size = { small = { INPUTS = 3, STEPS = 4 }, large = { INPUTS = 7, STEPS = 16 } }
*/
