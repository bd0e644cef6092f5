#version 450
// Matrix product and convolution in float32, without matrix units. See tiles.glsl for the layout.
//
// A workgroup makes a TILE_M x TILE_N tile. Each thread keeps THREAD_ROWS x THREAD_QUADS quads of it in registers,
// spread over the tile so that neighbouring threads read neighbouring quads of B and the same quads of A.
// TEAMS_K such sets of threads share out the depth, and add their sums through shared memory.

#include "common/prelude.glsl"

#define CHUNK 4
#include "matmul/tiles.glsl"
#include "common/lanes.glsl"

layout(constant_id = 10) const uint THREAD_ROWS = 4;
layout(constant_id = 11) const uint THREAD_QUADS = 1;

const uint ROW_QUADS = TILE_N / 4, ACROSS = ROW_QUADS / THREAD_QUADS, DOWN = TILE_M / THREAD_ROWS;
const uint A_PITCH = A_CHUNKS + 1, B_BASE = TILE_M * A_PITCH, OPERAND_SIZE = B_BASE + TILE_K * ROW_QUADS;
const uint TILE_QUADS = TILE_M * ROW_QUADS, SUM_SIZE = TEAMS_K > 1 ? TEAMS_K * TILE_QUADS : 1;

shared vec4 tile[OPERAND_SIZE > SUM_SIZE ? OPERAND_SIZE : SUM_SIZE];

vec4 sums[THREAD_ROWS * THREAD_QUADS];

// Only codes run along the depth, and are transposed here.
void stash_b(uint i) {
    if (!PACKED) {
        tile[B_BASE + THREAD + i * THREADS] = chunk_values(VIEW1, b_chunks[i]);
        return;
    }
    vec4 weights = dequantised(codes_of(b_chunks[i]).xyxy, 0, scale_and_offset(b_chunks[i].zw));
    [[unroll]] for (uint e = 0; e < 4; e++) tile[B_BASE + (b_k(i) + e) * ROW_QUADS + b_line(i) / 4][b_line(i) % 4] = weights[e];
}

void multiply(uint a_at, uint b_at) {
    vec4 a[THREAD_ROWS];
    [[unroll]] for (uint i = 0; i < THREAD_ROWS; i++) a[i] = tile[a_at + i * DOWN * A_PITCH];
#define ALONG_DEPTH(e) [[unroll]] for (uint j = 0; j < THREAD_QUADS; j++) { \
        vec4 b = tile[b_at + e * ROW_QUADS + j * ACROSS]; \
        [[unroll]] for (uint i = 0; i < THREAD_ROWS; i++) sums[i * THREAD_QUADS + j] += a[i][e] * b; \
    }
    ALONG_DEPTH(0) ALONG_DEPTH(1) ALONG_DEPTH(2) ALONG_DEPTH(3)
}

// Operands are fetched for several quads before the first is stored, so that their latencies overlap.
const uint MAX_ROUND = SOFTWARE ? 1 : 4, ROUND = MAX_ROUND < THREAD_QUADS ? THREAD_QUADS : MAX_ROUND;
const uint OWN_QUADS = (TILE_QUADS + THREADS - 1) / THREADS, TEAM_ROUND = OWN_QUADS < ROUND ? OWN_QUADS : ROUND;
Place places[ROUND];
Operands operands[ROUND];

void start_quad(uint i, uint quad) {
    places[i] = place_of(quad / ROW_QUADS, quad % ROW_QUADS * 4);
    if (quad >= TILE_QUADS) places[i].count = 0;
    operands[i] = operands_at(places[i]);
}

void finish_quad(uint i, vec4 sum) {
    if (places[i].count > 0) finish(places[i].index, places[i].count, repaired(places[i], sum), operands[i]);
}

void main() {
    if (group_index() >= groups) return;
    start();
    uint seat = DOWN % 2 == 0 ? paired(THREAD, ACROSS) : THREAD;
    uint across = seat % ACROSS, down = seat / ACROSS % DOWN, team = seat / (ACROSS * DOWN) % TEAMS_K;
    uint a_at = down * A_PITCH + team, b_at = B_BASE + team * 4 * ROW_QUADS + across;
    [[unroll]] for (uint i = 0; i < THREAD_ROWS * THREAD_QUADS; i++) sums[i] = vec4(0);

    uint tile_k = first_k;
    [[dont_unroll]] do {
        [[unroll]] for (uint i = 0; i < B_LOADS; i++) {
            if (has_b_line(i)) stash_b(i);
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
        // sends the sums to memory. So the rows in turn move to the front.
        [[dont_unroll]] for (uint row = 0; row < THREAD_ROWS; row += ROUND / THREAD_QUADS) {
            [[unroll]] for (uint i = 0; i < ROUND; i++) {
                start_quad(i, own + (row + i / THREAD_QUADS) * DOWN * ROW_QUADS + i % THREAD_QUADS * ACROSS);
            }
            [[unroll]] for (uint i = 0; i < ROUND; i++) finish_quad(i, sums[i]);
            [[unroll]] for (uint i = ROUND; i < THREAD_ROWS * THREAD_QUADS; i++) sums[i - ROUND] = sums[i];
        }
        return;
    }
    [[unroll]] for (uint i = 0; i < THREAD_ROWS * THREAD_QUADS; i++) {
        tile[team * TILE_QUADS + own + i / THREAD_QUADS * DOWN * ROW_QUADS + i % THREAD_QUADS * ACROSS] = sums[i];
    }
    barrier();
    for (uint first = THREAD; first < TILE_QUADS; first += TEAM_ROUND * THREADS) {
        [[unroll]] for (uint i = 0; i < TEAM_ROUND; i++) start_quad(i, first + i * THREADS);
        [[unroll]] for (uint i = 0; i < TEAM_ROUND; i++) {
            uint quad = min(first + i * THREADS, TILE_QUADS - 1);
            vec4 sum = tile[quad];
            [[unroll]] for (uint other = 1; other < TEAMS_K; other++) sum += tile[other * TILE_QUADS + quad];
            finish_quad(i, sum);
        }
    }
}

/* variants
[matmul_fma]
axes.size = { small = { INPUTS = 3, STEPS = 4 }, large = { INPUTS = 7, STEPS = 16 } }
*/
