#version 450
// Matmul of 8-bit quantised values with few rows (GEMV). Its speed is bound by reading B.
//
// Layout: see int8/operands.glsl. B must be packed.
// Work: a workgroup keeps ROWS whole rows of A in shared memory. Each team of TEAM threads computes four columns of
//       the result: its members share out K, and read B straight into registers. The first loads of B are issued
//       before A is quantised, so that the two overlap.

#include "common/prelude.glsl"
#include "int8/operands.glsl"

layout(constant_id = 10) const uint ROWS = 1;
layout(constant_id = 11) const uint TEAM = 32;
layout(constant_id = 12) const uint MAX_CHUNKS = 64;

const uint TEAMS = THREADS / TEAM, PITCH = TEAM + 1;

shared uvec4 a_tile[ROWS * MAX_CHUNKS];
shared ivec4 partials[ROWS * TEAMS * PITCH];
shared int row_partials[ROWS * TEAM];

uint b_starts[4];
uvec4 b_prefetched[4];

void load_b(uint chunk) {
    [[unroll]] for (uint i = 0; i < 4; i++) b_prefetched[i] = b_chunk(b_starts[i] + min(chunk, chunks - 1));
}

void main() {
    uint batch = group_index();
    if (batch >= groups) return;
    uint first_column = divide(batch, tiles_n) * TEAMS * 4, first_row = divide(batch, tiles_m) * ROWS;
    uint team = THREAD / TEAM, member = THREAD % TEAM, column = first_column + team * 4;
    [[unroll]] for (uint i = 0; i < 4; i++) b_starts[i] = line_of(batch, column + i) * chunks;
    load_b(member);
    // At the end, member number r of each team stores row r. What it needs for that is loaded now.
    ColumnData column_data = load_column_data(batch, column);
    OutputQuad target = output_quad(batch, first_row + min(member, ROWS - 1), column);
    EpilogueOperands operands = operands_at(target);

    if (!DYNAMIC) init_quantization();
    RawChunk first = load_a(row_of(batch, first_row), THREAD);
    if (DYNAMIC) init_quantization();
    if (THREAD < chunks) a_tile[THREAD] = signed_chunk(first);
    [[dont_unroll]] for (uint row = 0; row < ROWS; row++) {
        for (uint chunk = THREAD + (row == 0 ? THREADS : 0); chunk < chunks; chunk += THREADS) {
            a_tile[row * MAX_CHUNKS + chunk] = signed_chunk(load_a(row_of(batch, first_row + row), chunk));
        }
    }
    barrier();

    ivec4 sums[ROWS];
    int row_sums[ROWS];
    [[unroll]] for (uint row = 0; row < ROWS; row++) {
        sums[row] = ivec4(0);
        row_sums[row] = 0;
    }
    for (uint chunk = member; chunk < chunks; chunk += TEAM) {
        uvec4 b[4] = b_prefetched;
        if (chunk + TEAM < chunks) load_b(chunk + TEAM);
        [[unroll]] for (uint row = 0; row < ROWS; row++) {
            uvec4 a = a_tile[row * MAX_CHUNKS + chunk];
            [[unroll]] for (uint i = 0; i < 4; i++) ADD_DOT(sums[row][i], a, b[i]);
            if (ASYMMETRIC) ADD_DOT(row_sums[row], a, uvec4(ONES));
        }
    }
    [[unroll]] for (uint row = 0; row < ROWS; row++) {
        partials[(team * ROWS + row) * PITCH + member] = sums[row];
        if (ASYMMETRIC && team == 0) row_partials[row * TEAM + member] = row_sums[row];
    }
    barrier();
    if (member >= ROWS) return;
    ivec4 total = ivec4(0);
    int row_total = 0;
    [[unroll]] for (uint other = 0; other < TEAM; other++) {
        total += partials[(team * ROWS + member) * PITCH + other];
        if (ASYMMETRIC) row_total += row_partials[member * TEAM + other];
    }
    finish_sums(target, subtract_zero_points(total, row_total, chunks * 16, column_data), column_data, operands);
}

/* variants
[int8_lines]
axes.arithmetic = { dot = { SUBGROUPS = 1, DOT_PRODUCTS = 1 }, plain = {} }
axes.size = { small = { INPUTS = 3, STEPS = 4 }, large = { INPUTS = 7, STEPS = 16 } }
*/
