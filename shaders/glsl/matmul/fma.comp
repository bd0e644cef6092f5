#version 450
// Tiled matmul and implicit GEMM convolution in float32, on plain FMA instructions. See tiles.glsl for the layout.
//
// A workgroup computes a TILE_M x TILE_N tile with THREADS_M x THREADS_N x K_SLICES threads. Each thread accumulates
// THREAD_ROWS x THREAD_QUADS quads in registers. Those are strided over the tile, so that neighbouring threads read
// neighbouring quads of B and the same quads of A. Each of the K_SLICES sets of threads sums a slice of every TILE_K,
// and they add their sums through shared memory at the end.

#include "common/prelude.glsl"

#define CHUNK 4
#include "matmul/tiles.glsl"
#include "common/swizzle.glsl"

layout(constant_id = 10) const uint THREAD_ROWS = 4;
layout(constant_id = 11) const uint THREAD_QUADS = 1;

const uint ROW_QUADS = TILE_N / 4, THREADS_N = ROW_QUADS / THREAD_QUADS, THREADS_M = TILE_M / THREAD_ROWS;
const uint A_PITCH = A_CHUNKS + 1, B_BASE = TILE_M * A_PITCH, OPERAND_SIZE = B_BASE + TILE_K * ROW_QUADS;
const uint TILE_QUADS = TILE_M * ROW_QUADS, SUM_SIZE = K_SLICES > 1 ? K_SLICES * TILE_QUADS : 1;

shared vec4 tile[OPERAND_SIZE > SUM_SIZE ? OPERAND_SIZE : SUM_SIZE];

vec4 sums[THREAD_ROWS * THREAD_QUADS];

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

// The epilogue runs in rounds of ROUND quads. A round loads all its operands before it stores any result, so that the
// loads' latencies overlap.
const uint MAX_ROUND = SOFTWARE ? 1 : 4, ROUND = MAX_ROUND < THREAD_QUADS ? THREAD_QUADS : MAX_ROUND;
const uint OWN_QUADS = (TILE_QUADS + THREADS - 1) / THREADS, SLICED_ROUND = OWN_QUADS < ROUND ? OWN_QUADS : ROUND;
OutputQuad out_quads[ROUND];
EpilogueOperands operands[ROUND];

void start_quad(uint i, uint quad) {
    out_quads[i] = locate_quad(quad / ROW_QUADS, quad % ROW_QUADS * 4);
    if (quad >= TILE_QUADS) out_quads[i].count = 0;
    operands[i] = operands_at(out_quads[i]);
}

void finish_quad(uint i, vec4 sum) {
    if (out_quads[i].count > 0)
        store_with_epilogue(out_quads[i].index, out_quads[i].count, recompute_nans(out_quads[i], sum), operands[i]);
}

void main() {
    if (group_index() >= groups) return;
    start();
    uint thread = THREADS_M % 2 == 0 ? interleave_rows(THREAD, THREADS_N) : THREAD;
    uint thread_n = thread % THREADS_N, thread_m = thread / THREADS_N % THREADS_M,
        k_slice = thread / (THREADS_N * THREADS_M) % K_SLICES;
    uint a_at = thread_m * A_PITCH + k_slice, b_at = B_BASE + k_slice * 4 * ROW_QUADS + thread_n;
    [[unroll]] for (uint i = 0; i < THREAD_ROWS * THREAD_QUADS; i++) sums[i] = vec4(0);

    uint k0 = first_k;
    [[dont_unroll]] do {
        [[unroll]] for (uint i = 0; i < B_LOADS; i++) {
            if (has_b_line(i)) store_shared_b(i);
        }
        [[unroll]] for (uint i = 0; i < A_LOADS; i++) {
            if (has_a_line(i)) tile[a_line(i) * A_PITCH + THREAD % A_CHUNKS] = chunk_values(VIEW0, a_chunks[i]);
        }
        barrier();
        prefetch(k0);
        [[unroll]] for (uint step = 0; step < A_CHUNKS; step += K_SLICES) {
            multiply(a_at + step, b_at + step * 4 * ROW_QUADS);
        }
        barrier();
        k0 += TILE_K;
    } while (k0 < end_k);

    uint own = thread_m * ROW_QUADS + thread_n;
    if (K_SLICES == 1) {
        // Drivers refuse to unroll this loop around a long epilogue, and a dynamic index would spill `sums` to memory.
        // So each round finishes the first entries, and shifts the rest down.
        [[dont_unroll]] for (uint row = 0; row < THREAD_ROWS; row += ROUND / THREAD_QUADS) {
            [[unroll]] for (uint i = 0; i < ROUND; i++) {
                start_quad(i, own + (row + i / THREAD_QUADS) * THREADS_M * ROW_QUADS + i % THREAD_QUADS * THREADS_N);
            }
            [[unroll]] for (uint i = 0; i < ROUND; i++) finish_quad(i, sums[i]);
            [[unroll]] for (uint i = ROUND; i < THREAD_ROWS * THREAD_QUADS; i++) sums[i - ROUND] = sums[i];
        }
        return;
    }
    [[unroll]] for (uint i = 0; i < THREAD_ROWS * THREAD_QUADS; i++) {
        tile[k_slice * TILE_QUADS + own + i / THREAD_QUADS * THREADS_M * ROW_QUADS + i % THREAD_QUADS * THREADS_N] =
            sums[i];
    }
    barrier();
    for (uint first = THREAD; first < TILE_QUADS; first += SLICED_ROUND * THREADS) {
        [[unroll]] for (uint i = 0; i < SLICED_ROUND; i++) start_quad(i, first + i * THREADS);
        [[unroll]] for (uint i = 0; i < SLICED_ROUND; i++) {
            uint quad = min(first + i * THREADS, TILE_QUADS - 1);
            vec4 sum = tile[quad];
            [[unroll]] for (uint other = 1; other < K_SLICES; other++) sum += tile[other * TILE_QUADS + quad];
            finish_quad(i, sum);
        }
    }
}

/* variants
[matmul_fma]
axes.size = { small = { INPUTS = 3, STEPS = 4 }, large = { INPUTS = 7, STEPS = 16 } }
*/
