#version 450
// Matrix product and convolution in float32, without matrix units. See tiles.glsl for the layout.
//
// A workgroup makes a TILE_M x TILE_N tile. Each thread keeps THREAD_ROWS x THREAD_QUADS quads of it in registers,
// spread over the tile so that neighbouring threads read neighbouring quads of B and the same quads of A.
// TEAMS_K such sets of threads share out the depth, and add their sums through shared memory.

#include "common/prelude.glsl"

#define CHUNK 4
#include "matrix/tiles.glsl"

layout(constant_id = 10) const uint THREAD_ROWS = 4;
layout(constant_id = 11) const uint THREAD_QUADS = 1;

const uint ROW_QUADS = TILE_N / 4, ACROSS = ROW_QUADS / THREAD_QUADS, DOWN = TILE_M / THREAD_ROWS;
const uint A_PITCH = A_CHUNKS + 1, B_BASE = TILE_M * A_PITCH, OPERAND_SIZE = B_BASE + TILE_K * ROW_QUADS;
const uint TILE_QUADS = TILE_M * ROW_QUADS, SUM_SIZE = TEAMS_K > 1 ? TEAMS_K * TILE_QUADS : 1;

shared vec4 tile[OPERAND_SIZE > SUM_SIZE ? OPERAND_SIZE : SUM_SIZE];

vec4 sums[THREAD_ROWS * THREAD_QUADS];

void multiply(uint a_at, uint b_at) {
    vec4 a[THREAD_ROWS];
    [[unroll]] for (uint i = 0; i < THREAD_ROWS; i++) a[i] = tile[a_at + i * DOWN * A_PITCH];
#define ALONG_DEPTH(e) [[unroll]] for (uint j = 0; j < THREAD_QUADS; j++) { \
        vec4 b = tile[b_at + e * ROW_QUADS + j * ACROSS]; \
        [[unroll]] for (uint i = 0; i < THREAD_ROWS; i++) sums[i * THREAD_QUADS + j] += a[i][e] * b; \
    }
    ALONG_DEPTH(0) ALONG_DEPTH(1) ALONG_DEPTH(2) ALONG_DEPTH(3)
}

void finish_quad(uint quad, vec4 sum) {
    Place place = place_of(quad / ROW_QUADS, quad % ROW_QUADS * 4);
    Operands operands = operands_at(place);
    if (place.count > 0) finish(place.index, place.count, sum, operands);
}

void main() {
    if (group_index() >= groups) return;
    start();
    uint across = THREAD % ACROSS, down = THREAD / ACROSS % DOWN, team = THREAD / (ACROSS * DOWN) % TEAMS_K;
    uint a_at = down * A_PITCH + team, b_at = B_BASE + team * 4 * ROW_QUADS + across;
    [[unroll]] for (uint i = 0; i < THREAD_ROWS * THREAD_QUADS; i++) sums[i] = vec4(0);

    uint tile_k = first_k;
    [[dont_unroll]] do {
        [[unroll]] for (uint i = 0; i < B_LOADS; i++) {
            if (has_b_line(i)) tile[B_BASE + THREAD + i * THREADS] = chunk_values(VIEW1, b_chunks[i]);
        }
        [[unroll]] for (uint i = 0; i < A_LOADS; i++) {
            if (has_a_line(i)) tile[a_line(i) * A_PITCH + THREAD % A_CHUNKS] = chunk_values(VIEW0, a_chunks[i]);
        }
        barrier();
        load_ahead(tile_k);
        [[unroll]] for (uint step = 0; step < A_CHUNKS; step += TEAMS_K) {
            multiply(a_at + step, b_at + step * 4 * ROW_QUADS);
        }
        barrier();
        tile_k += TILE_K;
    } while (tile_k < last_k);

    uint own = down * ROW_QUADS + across;
    if (TEAMS_K == 1) {
        // Unrolling this around a long epilogue is more than drivers will do, and an index that they cannot fold
        // sends the sums to memory. So each row in turn moves to the front.
        [[dont_unroll]] for (uint row = 0; row < THREAD_ROWS; row++) {
            [[unroll]] for (uint j = 0; j < THREAD_QUADS; j++) finish_quad(own + row * DOWN * ROW_QUADS + j * ACROSS, sums[j]);
            [[unroll]] for (uint i = THREAD_QUADS; i < THREAD_ROWS * THREAD_QUADS; i++) sums[i - THREAD_QUADS] = sums[i];
        }
        return;
    }
    [[unroll]] for (uint i = 0; i < THREAD_ROWS * THREAD_QUADS; i++) {
        tile[team * TILE_QUADS + own + i / THREAD_QUADS * DOWN * ROW_QUADS + i % THREAD_QUADS * ACROSS] = sums[i];
    }
    barrier();
    for (uint quad = THREAD; quad < TILE_QUADS; quad += THREADS) {
        vec4 sum = tile[quad];
        [[unroll]] for (uint other = 1; other < TEAMS_K; other++) sum += tile[other * TILE_QUADS + quad];
        finish_quad(quad, sum);
    }
}
