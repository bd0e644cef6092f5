#version 450
// Matrix product and convolution on matrix units: float16 operands, float32 sums. See tiles.glsl for the layout.
//
// A workgroup makes a TILE_M x TILE_N tile with TEAMS_M x TEAMS_N x TEAMS_K subgroups, each of which keeps a grid
// of UNIT_M x UNIT_N fragments. Fragments hide which lane holds which element, so results return through shared
// memory, ROUND rows of fragments at a time; that is also where the TEAMS_K partial sums meet.

#include "common/prelude.glsl"

#define CHUNK 8
#include "matmul/tiles.glsl"
#include "common/fragments.glsl"

layout(constant_id = 13) const uint TEAMS_M = 1;
layout(constant_id = 14) const uint TEAMS_N = 1;
layout(constant_id = 15) const uint ROUND = 1;

const uint FRAGMENTS_M = TILE_M / TEAMS_M / UNIT_M, FRAGMENTS_N = TILE_N / TEAMS_N / UNIT_N;

// Lines are padded, so that a column of chunks spreads over the banks.
const uint A_PITCH = A_CHUNKS + 1, B_PITCH = B_CHUNKS + 1, B_BASE = TILE_M * A_PITCH;
const uint OPERAND_SIZE = B_BASE + B_LINES * B_PITCH;
const uint ROUND_ROWS = ROUND * TEAMS_M * UNIT_M, ROUNDS = FRAGMENTS_M / ROUND;
const uint ROW_QUADS = TILE_N / 4, SUM_PITCH = ROW_QUADS + 2, SUM_SIZE = TEAMS_K * ROUND_ROWS * SUM_PITCH;
const uint ROUND_QUADS = (ROUND_ROWS * ROW_QUADS + THREADS - 1) / THREADS;  // of one thread
// Small tiles are bound by latency, and have the registers to load the epilogue's operands first.
const bool EARLY_OPERANDS = ROUNDS == 1 && ROUND_QUADS <= 2;

shared uvec4 tile[OPERAND_SIZE > SUM_SIZE ? OPERAND_SIZE : SUM_SIZE];

Place places[ROUND_QUADS];
Operands operands[ROUND_QUADS];

void start_round(uint round) {
    [[unroll]] for (uint i = 0; i < ROUND_QUADS; i++) {
        uint quad = THREAD + i * THREADS;
        places[i] = place_of(round * ROUND_ROWS + quad / ROW_QUADS, quad % ROW_QUADS * 4);
        if (ROUND_ROWS * ROW_QUADS % THREADS != 0 && quad >= ROUND_ROWS * ROW_QUADS) places[i].count = 0;
        operands[i] = operands_at(places[i]);
    }
}

void finish_round() {
    [[unroll]] for (uint i = 0; i < ROUND_QUADS; i++) {
        uint quad = THREAD + i * THREADS;
        uint at = quad / ROW_QUADS % ROUND_ROWS * SUM_PITCH + quad % ROW_QUADS;
        vec4 sum = uintBitsToFloat(tile[at]);
        [[unroll]] for (uint team = 1; team < TEAMS_K; team++) {
            sum += uintBitsToFloat(tile[team * ROUND_ROWS * SUM_PITCH + at]);
        }
        if (places[i].count > 0) finish(places[i].index, places[i].count, repaired(places[i], sum), operands[i]);
    }
}

Sums sums[FRAGMENTS_M * FRAGMENTS_N];

void stash() {
    uint a_at = a_line(0) * A_PITCH + THREAD % A_CHUNKS, b_at = B_BASE + b_line(0) * B_PITCH + THREAD % B_CHUNKS;
    [[unroll]] for (uint i = 0; i < B_LOADS; i++) {
        uvec4 halves = PACKED ? dequantised_halves(codes_of(b_chunks[i]), b_chunks[i].zw) : b_chunks[i];
        if (has_b_line(i)) tile[b_at + i * B_STEP * B_PITCH] = halves;
    }
    [[unroll]] for (uint i = 0; i < A_LOADS; i++) {
        if (has_a_line(i)) tile[a_at + i * A_STEP * A_PITCH] = in_pairs_order(a_chunks[i]);
    }
}

// How far apart in the tile fragments lie: along the depth, and along the rows or the columns.
const uint A_ALONG_K = UNIT_K / CHUNK, A_ALONG_M = UNIT_M * A_PITCH;
const uint B_ALONG_K = B_BY_DEPTH ? UNIT_K / CHUNK : UNIT_K * B_PITCH;
const uint B_ALONG_N = B_BY_DEPTH ? UNIT_N * B_PITCH : UNIT_N / CHUNK;

void multiply(uint a_at, uint b_at) {
    [[unroll]] for (uint step = 0; step < TILE_K / UNIT_K; step += TEAMS_K) {
        FragmentB b[FRAGMENTS_N];
        [[unroll]] for (uint j = 0; j < FRAGMENTS_N; j++) {
            uint at = b_at + step * B_ALONG_K + j * B_ALONG_N;
            if (B_BY_DEPTH) coopMatLoad(b[j], tile, at, B_PITCH, BY_COLUMNS);
            else coopMatLoad(b[j], tile, at, B_PITCH, BY_ROWS);
        }
        [[unroll]] for (uint i = 0; i < FRAGMENTS_M; i++) {
            FragmentA a;
            coopMatLoad(a, tile, a_at + step * A_ALONG_K + i * TEAMS_M * A_ALONG_M, A_PITCH, BY_ROWS);
            [[unroll]] for (uint j = 0; j < FRAGMENTS_N; j++) {
                sums[i * FRAGMENTS_N + j] = coopMatMulAdd(a, b[j], sums[i * FRAGMENTS_N + j]);
            }
        }
    }
}

void main() {
    if (group_index() >= groups) return;
    start();
    if (EARLY_OPERANDS) start_round(0);

    uint team_m = gl_SubgroupID % TEAMS_M, team_n = gl_SubgroupID / TEAMS_M % TEAMS_N;
    uint team_k = gl_SubgroupID / (TEAMS_M * TEAMS_N) % TEAMS_K;
    uint a_at = team_m * A_ALONG_M + team_k * A_ALONG_K;
    uint b_at = B_BASE + team_n * FRAGMENTS_N * B_ALONG_N + team_k * B_ALONG_K;
    [[unroll]] for (uint i = 0; i < FRAGMENTS_M * FRAGMENTS_N; i++) sums[i] = Sums(0.0);

    uint tile_k = first_k;
    [[dont_unroll]] do {
        stash();
        barrier();
        load_ahead(tile_k);
        multiply(a_at, b_at);
        barrier();
        tile_k += TILE_K;
    } while (tile_k < last_k);

    for (uint round = 0; round < ROUNDS; round++) {
        if (!EARLY_OPERANDS) start_round(round);
        if (round > 0) barrier();
        [[unroll]] for (uint i = 0; i < FRAGMENTS_M; i++) {
            if (ROUNDS > 1 && i / ROUND != round) continue;
            uint row = team_k * ROUND_ROWS + (i % ROUND * TEAMS_M + team_m) * UNIT_M;
            [[unroll]] for (uint j = 0; j < FRAGMENTS_N; j++) {
                uint at = row * SUM_PITCH + (team_n * FRAGMENTS_N + j) * (UNIT_N / 4);
                coopMatStore(sums[i * FRAGMENTS_N + j], tile, at, SUM_PITCH, BY_ROWS);
            }
        }
        barrier();
        finish_round();
    }
}

/* variants
[matmul_coopmat]
defines = { MATRIX_UNITS = 1 }
axes.size = { small = { INPUTS = 3, STEPS = 4 }, large = { INPUTS = 7, STEPS = 16 } }
*/
