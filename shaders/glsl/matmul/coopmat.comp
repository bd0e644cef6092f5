#version 450
// Tiled matmul and implicit GEMM convolution on cooperative matrices of any shape, with float16 operands and float32
// sums. See tiles.glsl for the layout.
//
// A workgroup computes a TILE_M x TILE_N tile with SUBGROUPS_M x SUBGROUPS_N x K_SLICES subgroups. Each accumulates a
// grid of FRAGMENTS_M x FRAGMENTS_N cooperative matrices (fragments). Vulkan does not say which lane holds which
// element of a fragment, so the results reach the epilogue through shared memory, in rounds of ROUND rows of fragments
// for each subgroup. The partial sums of the K_SLICES are added there too.

#include "common/prelude.glsl"

#define CHUNK 8
#include "matmul/tiles.glsl"
#include "matmul/prologue.glsl"
#include "common/fragments.glsl"

layout(constant_id = 13) const uint SUBGROUPS_M = 1;
layout(constant_id = 14) const uint SUBGROUPS_N = 1;
layout(constant_id = 15) const uint ROUND = 1;

const uint FRAGMENTS_M = TILE_M / SUBGROUPS_M / COOPMAT_M, FRAGMENTS_N = TILE_N / SUBGROUPS_N / COOPMAT_N;

// Lines are padded by one chunk, to avoid bank conflicts.
const uint A_PITCH = A_CHUNKS + 1, B_PITCH = B_CHUNKS + 1, B_BASE = TILE_M * A_PITCH;
const uint OPERAND_SIZE = B_BASE + B_LINES * B_PITCH;
const uint ROUND_ROWS = ROUND * SUBGROUPS_M * COOPMAT_M, ROUNDS = FRAGMENTS_M / ROUND;
const uint ROW_QUADS = TILE_N / 4, SUM_PITCH = ROW_QUADS + 2, SUM_SIZE = K_SLICES * ROUND_ROWS * SUM_PITCH;
const uint ROUND_QUADS = (ROUND_ROWS * ROW_QUADS + THREADS - 1) / THREADS;  // for each thread
// Small tiles are bound by latency and have registers to spare, so they load the epilogue's operands before the main
// loop.
const uint MAX_EARLY_QUADS = LEAN ? 0 : 2;
const bool EARLY_OPERANDS = ROUNDS == 1 && ROUND_QUADS <= MAX_EARLY_QUADS;

shared uvec4 tile[OPERAND_SIZE > SUM_SIZE ? OPERAND_SIZE : SUM_SIZE];

OutputQuad out_quads[ROUND_QUADS];
EpilogueOperands operands[ROUND_QUADS];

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
        vec4 sum = uintBitsToFloat(tile[at]);
        [[unroll]] for (uint k_slice = 1; k_slice < K_SLICES; k_slice++) {
            sum += uintBitsToFloat(tile[k_slice * ROUND_ROWS * SUM_PITCH + at]);
        }
        if (out_quads[i].count > 0)
            store_with_epilogue(out_quads[i].index, out_quads[i].count, recompute_nans(out_quads[i], sum), operands[i]);
    }
}

Accumulator sums[FRAGMENTS_M * FRAGMENTS_N];

void store_shared(uint k0) {
    uint a_at = a_line(0) * A_PITCH + THREAD % A_CHUNKS, b_at = B_BASE + b_line(0) * B_PITCH + THREAD % B_CHUNKS;
    [[unroll]] for (uint i = 0; i < B_LOADS; i++) {
        uvec4 halves = PACKED ? dequantize_halves(quantized_bits(b_chunks[i]), b_chunks[i].zw) : b_chunks[i];
        if (has_b_line(i)) tile[b_at + i * B_STEP * B_PITCH] = halves;
    }
    [[unroll]] for (uint i = 0; i < A_LOADS; i++) {
        if (PROLOGUE_REGISTER != 0) {
            vec4 low = decode_quad(FLOAT16, a_chunks[i]), high = decode_quad(FLOAT16, a_chunks[i].zwzw);
            a_chunks[i] = float16_chunk(after_prologue(low, k0, i, 0), after_prologue(high, k0, i, 1));
        }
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
    start();
    load_prologue_operands(first_k);
    if (EARLY_OPERANDS) start_round(0);

    uint subgroup_m = gl_SubgroupID % SUBGROUPS_M, subgroup_n = gl_SubgroupID / SUBGROUPS_M % SUBGROUPS_N;
    uint k_slice = gl_SubgroupID / (SUBGROUPS_M * SUBGROUPS_N) % K_SLICES;
    uint a_at = subgroup_m * A_ALONG_M + k_slice * A_ALONG_K;
    uint b_at = B_BASE + subgroup_n * FRAGMENTS_N * B_ALONG_N + k_slice * B_ALONG_K;
    [[unroll]] for (uint i = 0; i < FRAGMENTS_M * FRAGMENTS_N; i++) sums[i] = Accumulator(0.0);

    uint k0 = first_k;
    [[dont_unroll]] do {
        store_shared(k0);
        barrier();
        prefetch(k0);
        load_prologue_operands(k0 + TILE_K);
        multiply(a_at, b_at);
        barrier();
        k0 += TILE_K;
    } while (k0 < end_k);

    for (uint round = 0; round < ROUNDS; round++) {
        if (!EARLY_OPERANDS) start_round(round);
        if (round > 0) barrier();
        [[unroll]] for (uint i = 0; i < FRAGMENTS_M; i++) {
            if (ROUNDS > 1 && i / ROUND != round) continue;
            uint row = k_slice * ROUND_ROWS + (i % ROUND * SUBGROUPS_M + subgroup_m) * COOPMAT_M;
            [[unroll]] for (uint j = 0; j < FRAGMENTS_N; j++) {
                uint at = row * SUM_PITCH + (subgroup_n * FRAGMENTS_N + j) * (COOPMAT_N / 4);
                coopMatStore(sums[i * FRAGMENTS_N + j], tile, at, SUM_PITCH, BY_ROWS);
            }
        }
        barrier();
        finish_round();
    }
}

/* variants
[matmul_coopmat]
defines = { COOPMAT = 1 }
axes.size = { small = { INPUTS = 3, STEPS = 4 }, large = { INPUTS = 7, STEPS = 16 } }
*/
