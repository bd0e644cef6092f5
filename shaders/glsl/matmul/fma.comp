#version 450
// Tiled matmul and implicit GEMM convolution in float32, on plain FMA instructions. See tiles.glsl for the layout,
// and thread_tiles.glsl for each thread's share of the work.

#include "common/prelude.glsl"

#define CHUNK 4
#include "matmul/tiles.glsl"
#include "matmul/prologue.glsl"
#include "matmul/thread_tiles.glsl"

const uint A_PITCH = A_CHUNKS + 1, B_BASE = TILE_M * A_PITCH, OPERAND_SIZE = B_BASE + TILE_K * ROW_QUADS;

shared vec4 tile[OPERAND_SIZE > SUM_SIZE ? OPERAND_SIZE : SUM_SIZE];

void share_sum(uint at, vec4 sum) { tile[at] = sum; }
vec4 shared_sum(uint at) { return tile[at]; }

// Stores this thread's chunk `i` of B in shared memory. Only quantised weights are K-major, and they are transposed
// here.
void store_shared_b(uint i) {
    if (!PACKED) {
        tile[B_BASE + THREAD + i * THREADS] = chunk_values(VIEW1, b_chunks[i]);
        return;
    }
    vec4 weights = dequantize_quad(quantized_bits(b_chunks[i]).xyxy, 0, scale_and_offset(b_chunks[i].zw));
    [[unroll]] for (uint e = 0; e < 4; e++)
        tile[B_BASE + (b_k(i) + e) * ROW_QUADS + b_line(i) / 4][b_line(i) % 4] = weights[e];
}

// Accumulates four elements of K.
void multiply(uint a_at, uint b_at) {
    vec4 a[THREAD_ROWS];
    [[unroll]] for (uint i = 0; i < THREAD_ROWS; i++) a[i] = tile[a_at + i * THREADS_M * A_PITCH];
#define ALONG_K(e) [[unroll]] for (uint j = 0; j < THREAD_QUADS; j++) { \
        vec4 b = tile[b_at + e * ROW_QUADS + j * THREADS_N]; \
        [[unroll]] for (uint i = 0; i < THREAD_ROWS; i++) sums[i * THREAD_QUADS + j] += a[i][e] * b; \
    }
    ALONG_K(0) ALONG_K(1) ALONG_K(2) ALONG_K(3)
}

void main() {
    if (group_index() >= groups) return;
    start();
    load_prologue_operands(first_k);
    place_thread();
    uint a_at = thread_m * A_PITCH + k_slice, b_at = B_BASE + k_slice * 4 * ROW_QUADS + thread_n;
    [[unroll]] for (uint i = 0; i < THREAD_ROWS * THREAD_QUADS; i++) sums[i] = vec4(0);

    uint k0 = first_k;
    [[dont_unroll]] do {
        [[unroll]] for (uint i = 0; i < B_LOADS; i++) {
            if (has_b_line(i)) store_shared_b(i);
        }
        [[unroll]] for (uint i = 0; i < A_LOADS; i++) {
            vec4 values = after_prologue(chunk_values(VIEW0, a_chunks[i]), k0, i, 0);
            if (has_a_line(i)) tile[a_line(i) * A_PITCH + THREAD % A_CHUNKS] = values;
        }
        barrier();
        prefetch(k0);
        load_prologue_operands(k0 + TILE_K);
        UNROLL_UNLESS_LEAN(for (uint step = 0; step < A_CHUNKS; step += K_SLICES)
            multiply(a_at + step, b_at + step * 4 * ROW_QUADS))
        barrier();
        k0 += TILE_K;
    } while (k0 < end_k);

    finish_tile();
}

/* variants
[matmul_fma]
axes.size = { small = { INPUTS = 3, STEPS = 4 }, large = { INPUTS = 7, STEPS = 16 } }
*/
