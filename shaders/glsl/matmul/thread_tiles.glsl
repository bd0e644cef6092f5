// Shared by the matmul shaders in which each thread holds its own sums (fma.comp and half.comp): the mapping of threads
// to results, and the epilogue.
//
// A workgroup computes a TILE_M x TILE_N tile with THREADS_M x THREADS_N x K_SLICES threads. Each thread accumulates
// THREAD_ROWS x THREAD_QUADS quads in registers. Those are strided over the tile, so that neighbouring threads read
// neighbouring parts of B and the same parts of A. Each of the K_SLICES sets of threads sums a slice of every TILE_K,
// and they add their sums through shared memory at the end.

#include "common/swizzle.glsl"

layout(constant_id = 10) const uint THREAD_ROWS = 4;
layout(constant_id = 11) const uint THREAD_QUADS = 1;

const uint ROW_QUADS = TILE_N / 4, THREADS_N = ROW_QUADS / THREAD_QUADS, THREADS_M = TILE_M / THREAD_ROWS;
const uint TILE_QUADS = TILE_M * ROW_QUADS, SUM_SIZE = K_SLICES > 1 ? K_SLICES * TILE_QUADS : 1;

// The including shader defines these, on SUM_SIZE quads of its shared memory.
void share_sum(uint at, vec4 sum);
vec4 shared_sum(uint at);

vec4 sums[THREAD_ROWS * THREAD_QUADS];
uint thread_n, thread_m, k_slice;

void place_thread() {
    uint thread = THREADS_M % 2 == 0 ? interleave_rows(THREAD, THREADS_N) : THREAD;
    thread_n = thread % THREADS_N;
    thread_m = thread / THREADS_N % THREADS_M;
    k_slice = thread / (THREADS_N * THREADS_M) % K_SLICES;
}

// The epilogue runs in rounds of ROUND quads. A round loads all its operands before it stores any result, so that the
// loads' latencies overlap.
const uint MAX_ROUND = SOFTWARE ? 1 : LEAN ? 1 : THREAD_ROWS * THREAD_QUADS < 4 ? THREAD_ROWS * THREAD_QUADS : 4;
const uint ROUND = MAX_ROUND < THREAD_QUADS ? THREAD_QUADS : MAX_ROUND;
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

// Adds up the slices of K, runs the epilogue and stores the tile.
void finish_tile() {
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
        share_sum(k_slice * TILE_QUADS + own + i / THREAD_QUADS * THREADS_M * ROW_QUADS + i % THREAD_QUADS * THREADS_N,
            sums[i]);
    }
    barrier();
    for (uint first = THREAD; first < TILE_QUADS; first += SLICED_ROUND * THREADS) {
        [[unroll]] for (uint i = 0; i < SLICED_ROUND; i++) start_quad(i, first + i * THREADS);
        [[unroll]] for (uint i = 0; i < SLICED_ROUND; i++) {
            uint quad = min(first + i * THREADS, TILE_QUADS - 1);
            vec4 sum = shared_sum(quad);
            [[unroll]] for (uint other = 1; other < K_SLICES; other++) sum += shared_sum(other * TILE_QUADS + quad);
            finish_quad(i, sum);
        }
    }
}
