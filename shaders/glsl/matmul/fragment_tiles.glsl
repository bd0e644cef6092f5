// Shared by coopmat.comp and bf16x6.comp: each subgroup's share of a tile, and the way from its sums to the epilogue.
//
// A workgroup computes a TILE_M x TILE_N tile with SUBGROUPS_M x SUBGROUPS_N x K_SLICES subgroups. Each accumulates a
// grid of FRAGMENTS_M x FRAGMENTS_N cooperative matrices (fragments). Vulkan does not say which lane holds which
// element of a fragment, so the results reach the epilogue through shared memory, in rounds of ROUND rows of fragments
// for each subgroup. The partial sums of the K_SLICES are added there too.

#include "common/fragments.glsl"

layout(constant_id = 13) const uint SUBGROUPS_M = 1;
layout(constant_id = 14) const uint SUBGROUPS_N = 1;
layout(constant_id = 15) const uint ROUND = 1;

const uint FRAGMENTS_M = TILE_M / SUBGROUPS_M / COOPMAT_M, FRAGMENTS_N = TILE_N / SUBGROUPS_N / COOPMAT_N;
const uint ROUND_ROWS = ROUND * SUBGROUPS_M * COOPMAT_M, ROUNDS = FRAGMENTS_M / ROUND;
const uint ROW_QUADS = TILE_N / 4, SUM_PITCH = ROW_QUADS + 2, SUM_SIZE = K_SLICES * ROUND_ROWS * SUM_PITCH;
const uint ROUND_QUADS = (ROUND_ROWS * ROW_QUADS + THREADS - 1) / THREADS;  // for each thread
// Small tiles are bound by latency and have registers to spare, so they load the epilogue's operands before the main
// loop.
const uint MAX_EARLY_QUADS = LEAN ? 0 : 2;
const bool EARLY_OPERANDS = ROUNDS == 1 && ROUND_QUADS <= MAX_EARLY_QUADS;

uint subgroup_m, subgroup_n, k_slice;
Accumulator sums[FRAGMENTS_M * FRAGMENTS_N];
OutputQuad out_quads[ROUND_QUADS];
EpilogueOperands operands[ROUND_QUADS];

// The including shader defines these, for a shared array of at least SUM_SIZE quads. `at` counts quads.
void share_sums(uint at, Accumulator fragment);
vec4 shared_sum(uint at);

void start_round(uint round) {
    [[unroll]] for (uint i = 0; i < ROUND_QUADS; i++) {
        uint quad = THREAD + i * THREADS;
        out_quads[i] = locate_quad(round * ROUND_ROWS + quad / ROW_QUADS, quad % ROW_QUADS * 4);
        if (ROUND_ROWS * ROW_QUADS % THREADS != 0 && quad >= ROUND_ROWS * ROW_QUADS) out_quads[i].count = 0;
        operands[i] = operands_at(out_quads[i]);
    }
}

void finish_round() {
    [[unroll]] for (uint i = 0; i < ROUND_QUADS; i++) {
        uint quad = THREAD + i * THREADS;
        uint at = quad / ROW_QUADS % ROUND_ROWS * SUM_PITCH + quad % ROW_QUADS;
        vec4 sum = shared_sum(at);
        [[unroll]] for (uint slice = 1; slice < K_SLICES; slice++) sum += shared_sum(slice * ROUND_ROWS * SUM_PITCH + at);
        if (out_quads[i].count > 0)
            store_with_epilogue(out_quads[i].index, out_quads[i].count, recompute_nans(out_quads[i], sum), operands[i]);
    }
}

void start_tile() {
    start();
    if (EARLY_OPERANDS) start_round(0);
    subgroup_m = gl_SubgroupID % SUBGROUPS_M;
    subgroup_n = gl_SubgroupID / SUBGROUPS_M % SUBGROUPS_N;
    k_slice = gl_SubgroupID / (SUBGROUPS_M * SUBGROUPS_N) % K_SLICES;
    [[unroll]] for (uint i = 0; i < FRAGMENTS_M * FRAGMENTS_N; i++) sums[i] = Accumulator(0.0);
}

void finish_tile() {
    for (uint round = 0; round < ROUNDS; round++) {
        if (!EARLY_OPERANDS) start_round(round);
        if (round > 0) barrier();
        [[unroll]] for (uint i = 0; i < FRAGMENTS_M; i++) {
            if (ROUNDS > 1 && i / ROUND != round) continue;
            uint row = k_slice * ROUND_ROWS + (i % ROUND * SUBGROUPS_M + subgroup_m) * COOPMAT_M;
            [[unroll]] for (uint j = 0; j < FRAGMENTS_N; j++)
                share_sums(row * SUM_PITCH + (subgroup_n * FRAGMENTS_N + j) * (COOPMAT_N / 4), sums[i * FRAGMENTS_N + j]);
        }
        barrier();
        finish_round();
    }
}
