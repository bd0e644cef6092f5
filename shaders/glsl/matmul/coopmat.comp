#version 450
// Tiled matmul and implicit GEMM convolution on cooperative matrices of any shape, with float16 operands and float32
// sums. See tiles.glsl for the layout, and fragment_tiles.glsl for each subgroup's share of the work.

#include "common/prelude.glsl"

#define CHUNK 8
#include "matmul/tiles.glsl"
#include "matmul/fragment_tiles.glsl"

// Lines are padded by one chunk, to avoid bank conflicts.
const uint A_PITCH = A_CHUNKS + 1, B_PITCH = B_CHUNKS + 1, B_BASE = TILE_M * A_PITCH;
const uint OPERAND_SIZE = B_BASE + B_LINES * B_PITCH;

shared uvec4 tile[OPERAND_SIZE > SUM_SIZE ? OPERAND_SIZE : SUM_SIZE];

void share_sums(uint at, Accumulator fragment) { coopMatStore(fragment, tile, at, SUM_PITCH, BY_ROWS); }
vec4 shared_sum(uint at) { return uintBitsToFloat(tile[at]); }

void store_shared() {
    uint a_at = a_line(0) * A_PITCH + THREAD % A_CHUNKS, b_at = B_BASE + b_line(0) * B_PITCH + THREAD % B_CHUNKS;
    [[unroll]] for (uint i = 0; i < B_LOADS; i++) {
        uvec4 halves = PACKED ? dequantize_halves(quantized_bits(b_chunks[i]), b_chunks[i].zw) : b_chunks[i];
        if (has_b_line(i)) tile[b_at + i * B_STEP * B_PITCH] = halves;
    }
    [[unroll]] for (uint i = 0; i < A_LOADS; i++) {
        if (has_a_line(i)) tile[a_at + i * A_STEP * A_PITCH] = in_pairs_order(a_chunks[i]);
    }
}

// The distances between neighbouring fragments in shared memory, in chunks.
const uint A_ALONG_K = COOPMAT_K / CHUNK, A_ALONG_M = COOPMAT_M * A_PITCH;
const uint B_ALONG_K = B_K_MAJOR ? COOPMAT_K / CHUNK : COOPMAT_K * B_PITCH;
const uint B_ALONG_N = B_K_MAJOR ? COOPMAT_N * B_PITCH : COOPMAT_N / CHUNK;

void multiply(uint a_at, uint b_at) {
    UNROLL_UNLESS_LEAN(for (uint step = 0; step < TILE_K / COOPMAT_K; step += K_SLICES) {
        FragmentB b[FRAGMENTS_N];
        [[unroll]] for (uint j = 0; j < FRAGMENTS_N; j++) {
            uint at = b_at + step * B_ALONG_K + j * B_ALONG_N;
            if (B_K_MAJOR) coopMatLoad(b[j], tile, at, B_PITCH, BY_COLUMNS);
            else coopMatLoad(b[j], tile, at, B_PITCH, BY_ROWS);
        }
        [[unroll]] for (uint i = 0; i < FRAGMENTS_M; i++) {
            FragmentA a;
            coopMatLoad(a, tile, a_at + step * A_ALONG_K + i * SUBGROUPS_M * A_ALONG_M, A_PITCH, BY_ROWS);
            [[unroll]] for (uint j = 0; j < FRAGMENTS_N; j++) {
                sums[i * FRAGMENTS_N + j] = coopMatMulAdd(a, b[j], sums[i * FRAGMENTS_N + j]);
            }
        }
    })
}

void main() {
    if (group_index() >= groups) return;
    start_tile();
    uint a_at = subgroup_m * A_ALONG_M + k_slice * A_ALONG_K;
    uint b_at = B_BASE + subgroup_n * FRAGMENTS_N * B_ALONG_N + k_slice * B_ALONG_K;

    uint k0 = first_k;
    [[dont_unroll]] do {
        store_shared();
        barrier();
        prefetch(k0);
        multiply(a_at, b_at);
        barrier();
        k0 += TILE_K;
    } while (k0 < end_k);

    finish_tile();
}

/* variants
[matmul_coopmat]
defines = { COOPMAT = 1 }
axes.size = { small = { INPUTS = 3, STEPS = 4 }, large = { INPUTS = 7, STEPS = 16 } }
*/
