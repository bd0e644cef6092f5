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

void main() {
    if (group_index() >= groups) return;
    choose_tile();
    load_b(first_k);
    load_a(first_k);

    uint across = THREAD % ACROSS, down = THREAD / ACROSS % DOWN, team = THREAD / (ACROSS * DOWN);
    vec4 sums[THREAD_ROWS * THREAD_QUADS];
    [[unroll]] for (uint i = 0; i < THREAD_ROWS * THREAD_QUADS; i++) sums[i] = vec4(0);

    [[dont_unroll]] for (uint tile_k = first_k; tile_k < last_k; tile_k += TILE_K) {
        [[unroll]] for (uint i = 0; i < B_LOADS; i++) {
            if (has_b_line(i)) tile[B_BASE + b_line(i) * ROW_QUADS + THREAD % B_CHUNKS] = chunk_values(VIEW1, b_chunks[i]);
        }
        [[unroll]] for (uint i = 0; i < A_LOADS; i++) {
            if (has_a_line(i)) tile[a_line(i) * A_PITCH + THREAD % A_CHUNKS] = chunk_values(VIEW0, a_chunks[i]);
        }
        barrier();
        // Past the last tile these load nothing.
        load_b(tile_k + TILE_K);
        load_a(tile_k + TILE_K);

        [[unroll]] for (uint step = 0; step < A_CHUNKS / TEAMS_K; step++) {
            uint chunk = step * TEAMS_K + (TEAMS_K > 1 ? team : 0);
            vec4 a[THREAD_ROWS];
            [[unroll]] for (uint i = 0; i < THREAD_ROWS; i++) a[i] = tile[(i * DOWN + down) * A_PITCH + chunk];
            [[unroll]] for (uint e = 0; e < 4; e++) {
                [[unroll]] for (uint j = 0; j < THREAD_QUADS; j++) {
                    vec4 b = tile[B_BASE + (chunk * 4 + e) * ROW_QUADS + j * ACROSS + across];
                    [[unroll]] for (uint i = 0; i < THREAD_ROWS; i++) sums[i * THREAD_QUADS + j] += a[i][e] * b;
                }
            }
        }
        barrier();
    }

    if (TEAMS_K > 1) {
        [[unroll]] for (uint i = 0; i < THREAD_ROWS * THREAD_QUADS; i++) {
            uint quad = (i / THREAD_QUADS * DOWN + down) * ROW_QUADS + i % THREAD_QUADS * ACROSS + across;
            tile[team * TILE_QUADS + quad] = sums[i];
        }
        barrier();
    }
    const uint RESULTS = (TILE_QUADS + THREADS - 1) / THREADS;
    [[unroll]] for (uint i = 0; i < RESULTS; i++) {
        uint quad = (i / THREAD_QUADS * DOWN + down) * ROW_QUADS + i % THREAD_QUADS * ACROSS + across;
        vec4 sum = sums[i];
        if (TEAMS_K > 1) {
            quad = THREAD + i * THREADS;
            if (TILE_QUADS % THREADS != 0 && quad >= TILE_QUADS) break;
            sum = tile[quad];
            [[unroll]] for (uint other = 1; other < TEAMS_K; other++) sum += tile[other * TILE_QUADS + quad];
        }
        Place place = place_of(quad / ROW_QUADS, quad % ROW_QUADS * 4);
        Operands operands = operands_at(place);
        if (place.count > 0) finish(place.index, place.count, sum, operands);
    }
}
