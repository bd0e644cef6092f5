#version 450
// Flash attention with float16 operands, whose scores stay in registers. See registers.glsl for the work.

#include "common/prelude.glsl"

#define CHUNK 8
#include "attention/registers.glsl"

layout(constant_id = 24) const bool MANY_KEYS = false;
layout(constant_id = 26) const uint BUFFERS = 1;  // for K and V; with two, a tile needs only one barrier

const uint K_PITCH = K_CHUNKS + 1, V_PITCH = V_CHUNKS + 1, V_BASE = TILE_K * K_PITCH, SIZE = V_BASE + TILE_K * V_PITCH;

// It holds Q at the start, and then K and V from `base` on.
shared uvec4 tile[BUFFERS * SIZE > TILE_Q * K_PITCH ? BUFFERS * SIZE : TILE_Q * K_PITCH];
uint base = 0;

FragmentA q[QUERY_FRAGMENTS * HEAD_FRAGMENTS];

// With MANY_KEYS, inner tiles get a copy of this code without branches. Where two branches meet, NVIDIA's compiler
// copies the scores.
void add_tile(uint tile_key, bool inner) {
    load_masks(tile_key);
    if (BUFFERS == 1) barrier();
    else base = SIZE - base;
    EACH_CHUNK(K_LOADS, TILE_K, K_CHUNKS, tile[base + shared_row(line) * K_PITCH + chunk] = k_chunks[i])
    EACH_CHUNK(V_LOADS, TILE_K, V_CHUNKS, tile[base + V_BASE + shared_row(line) * V_PITCH + chunk] = v_chunks[i])
    if (!inner) { CLEAR_LAST_VALUES(tile_key, tile[base + V_BASE + shared_row(line) * V_PITCH + chunk] = uvec4(0)) }
    barrier();
    if (inner || tile_key + TILE_K < end_key) load_keys(tile_key + TILE_K);

    [[unroll]] for (uint j = 0; j < KEY_FRAGMENTS; j++) {
        Accumulator products[QUERY_FRAGMENTS];
        [[unroll]] for (uint b = 0; b < QUERY_FRAGMENTS; b++) products[b] = Accumulator(0.0);
        [[unroll]] for (uint d = 0; d < HEAD_FRAGMENTS; d++) {
            FragmentB k;
            coopMatLoad(k, tile, base + j * 16 * K_PITCH + d * 2, K_PITCH, BY_COLUMNS);
            [[unroll]] for (uint b = 0; b < QUERY_FRAGMENTS; b++)
                products[b] = coopMatMulAdd(q[b * HEAD_FRAGMENTS + d], k, products[b]);
        }
        [[unroll]] for (uint b = 0; b < QUERY_FRAGMENTS; b++) set_scores(b, j, products[b]);
    }
    if (!inner) hide_keys(tile_key);
    weigh();

    [[unroll]] for (uint i = 0; i < QUERY_FRAGMENTS * VALUE_FRAGMENTS; i++)
        results[i] = results[i] * row_factors(i / VALUE_FRAGMENTS);
    // The matrix units also sum the weights, and give each of a line's four lanes a quarter of the sum. With
    // SPARE_COLUMNS, that sum is part of the last fragment of the results.
    Accumulator sums[QUERY_FRAGMENTS];
    [[unroll]] for (uint b = 0; b < QUERY_FRAGMENTS; b++) sums[b] = Accumulator(0.0);
    [[unroll]] for (uint j = 0; j < KEY_FRAGMENTS; j++) {
        FragmentA weights[QUERY_FRAGMENTS];
        [[unroll]] for (uint b = 0; b < QUERY_FRAGMENTS; b++) {
            FragmentA left;
            uvec2 upper = pack_halves(x[2 * b * KEY_FRAGMENTS + j]);
            uvec2 lower = pack_halves(x[(2 * b + 1) * KEY_FRAGMENTS + j]);
            FILL_FRAGMENT(left, upper, lower)
            weights[b] = left;
            if (!SPARE_COLUMNS) sums[b] = coopMatMulAdd(left, FragmentB(0.25), sums[b]);
        }
        [[unroll]] for (uint w = 0; w < VALUE_FRAGMENTS; w++) {
            FragmentB v;
            coopMatLoad(v, tile, base + V_BASE + j * 16 * V_PITCH + w * 2, V_PITCH, BY_ROWS);
            [[unroll]] for (uint b = 0; b < QUERY_FRAGMENTS; b++)
                results[b * VALUE_FRAGMENTS + w] = coopMatMulAdd(weights[b], v, results[b * VALUE_FRAGMENTS + w]);
        }
    }
    [[unroll]] for (uint r = 0; r < LINES; r++) total[r] = total[r] * factors[r] + sums[r / 2][r % 2 * 4];
}

void main() {
    if (group_index() >= groups) return;
    start_queries();
    EACH_CHUNK(Q_LOADS, TILE_Q, K_CHUNKS, tile[line * K_PITCH + chunk] = q_chunks[i])
    barrier();
    [[unroll]] for (uint i = 0; i < QUERY_FRAGMENTS * HEAD_FRAGMENTS; i++) {
        coopMatLoad(q[i], tile, (own_row + i / HEAD_FRAGMENTS * 16) * K_PITCH + i % HEAD_FRAGMENTS * 2, K_PITCH,
            BY_ROWS);
    }
    if (BUFFERS > 1) barrier();

    uint tile_key = first_key;
    [[dont_unroll]] do {
        if (MANY_KEYS) [[dont_unroll]] for (; is_inner(tile_key); tile_key += TILE_K) add_tile(tile_key, true);
        add_tile(tile_key, false);
        tile_key += TILE_K;
    } while (tile_key < end_key);

    if (SPARE_COLUMNS) {
        [[unroll]] for (uint r = 0; r < LINES; r++)
            total[r] += results[(r / 2 + 1) * VALUE_FRAGMENTS - 1][r % 2 * 4 + 2];
    }
    finish_queries();
}

/* variants
[attention_coopmat_regs]
defines = { COOPMAT = 1, INPUTS = 7 }
axes.size = { small = { STEPS = 4 }, large = { STEPS = 16 } }
*/
