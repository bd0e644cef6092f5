#version 450
// Flash attention on cooperative matrices (fragments) of any shape. See tiles.glsl for the layout.
//
// A workgroup has SUBGROUPS_M x SUBGROUPS_N subgroups. Each computes a part of one row of fragments, of the scores and
// of the result. Vulkan does not say which lane holds which element of a fragment, so the softmax goes through shared
// memory, where THREADS_PER_QUERY threads share each query.

#include "common/prelude.glsl"

#define CHUNK 8
#include "attention/tiles.glsl"
#include "common/fragments.glsl"

const uint SUBGROUPS_M = TILE_Q / COOPMAT_M, SUBGROUPS_N = THREADS / LANES / SUBGROUPS_M;
const uint SCORE_FRAGMENTS = TILE_K / SUBGROUPS_N / COOPMAT_N, RESULT_FRAGMENTS = VALUE_DIM / SUBGROUPS_N / COOPMAT_N;
const uint THREADS_PER_QUERY = THREADS / TILE_Q, ROW_CHUNKS = TILE_K / CHUNK / THREADS_PER_QUERY;

// Shared memory has four regions, counted in 16 bytes. The first holds K, and the weights once K has been used. The
// second holds V. The third holds Q at the start, the scores in the main loop, and the result at the end. The fourth
// holds the factors that rescale the result when a row's maximum grows.
const uint K_PITCH = K_CHUNKS + 1, V_PITCH = V_CHUNKS + 1, WEIGHT_PITCH = TILE_K / CHUNK + 1;
const uint WIDEST = TILE_K > VALUE_DIM ? (TILE_K > HEAD_DIM / 2 ? TILE_K : HEAD_DIM / 2)
    : (VALUE_DIM > HEAD_DIM / 2 ? VALUE_DIM : HEAD_DIM / 2);
const uint SCORE_PITCH = WIDEST / 4 + 1, FACTOR_PITCH = COOPMAT_N / 4;
const uint V_BASE = TILE_K * K_PITCH > TILE_Q * WEIGHT_PITCH ? TILE_K * K_PITCH : TILE_Q * WEIGHT_PITCH;
const uint SCORE_BASE = V_BASE + TILE_K * V_PITCH, FACTOR_BASE = SCORE_BASE + TILE_Q * SCORE_PITCH;

shared uvec4 tile[FACTOR_BASE + TILE_Q * FACTOR_PITCH];

// Adds, or takes the maximum of, `x` over its elements and over the threads that share a query.
float reduce_row(uint op, vec4 x) {
    float value = op == OP_ADD ? (x.x + x.y) + (x.z + x.w) : max(max(x.x, x.y), max(x.z, x.w));
    [[unroll]] for (uint level = 0; level < 7; level++) {
        if (1u << level >= THREADS_PER_QUERY) break;
        float other = subgroupShuffleXor(value, 1u << level);
        value = op == OP_ADD ? value + other : max(value, other);
    }
    return value;
}

void main() {
    if (group_index() >= groups) return;
    start();
    uint subgroup_row = gl_SubgroupID % SUBGROUPS_M * COOPMAT_M, subgroup_n = gl_SubgroupID / SUBGROUPS_M % SUBGROUPS_N;
    uint row = THREAD / THREADS_PER_QUERY, thread_in_row = THREAD % THREADS_PER_QUERY;

    EACH_CHUNK(Q_LOADS, TILE_Q, K_CHUNKS, tile[SCORE_BASE + line * SCORE_PITCH + chunk] = q_chunks[i])
    barrier();
    FragmentA q[HEAD_DIM / COOPMAT_K];
    [[unroll]] for (uint d = 0; d < HEAD_DIM / COOPMAT_K; d++) {
        coopMatLoad(q[d], tile, SCORE_BASE + subgroup_row * SCORE_PITCH + d * COOPMAT_K / CHUNK, SCORE_PITCH, BY_ROWS);
    }
    Accumulator results[RESULT_FRAGMENTS];
    [[unroll]] for (uint j = 0; j < RESULT_FRAGMENTS; j++) results[j] = Accumulator(0.0);
    float maximum = sink;
    vec4 total = vec4(thread_in_row == 0 ? first_weight(sink) : 0.0, 0, 0, 0);

    [[dont_unroll]] for (uint tile_key = first_key; tile_key < end_key; tile_key += TILE_K) {
        vec4 x[ROW_CHUNKS * 2];
        [[unroll]] for (uint i = 0; i < ROW_CHUNKS * 2; i++) {
            x[i] = mask_quad(row, tile_key + (i / 2 * THREADS_PER_QUERY + thread_in_row) * CHUNK + i % 2 * 4);
        }
        uint visible[ROW_CHUNKS * 2];
        if (SELECTS) {
            [[unroll]] for (uint i = 0; i < ROW_CHUNKS * 2; i++) {
                visible[i] = visible_bytes(row,
                    tile_key + (i / 2 * THREADS_PER_QUERY + thread_in_row) * CHUNK + i % 2 * 4);
            }
        }
        EACH_CHUNK(K_LOADS, TILE_K, K_CHUNKS, tile[line * K_PITCH + chunk] = k_chunks[i])
        EACH_CHUNK(V_LOADS, TILE_K, V_CHUNKS, tile[V_BASE + line * V_PITCH + chunk] = v_chunks[i])
        CLEAR_LAST_VALUES(tile_key, tile[V_BASE + line * V_PITCH + chunk] = uvec4(0))
        barrier();
        if (tile_key + TILE_K < end_key) load_keys(tile_key + TILE_K);

        [[unroll]] for (uint j = 0; j < SCORE_FRAGMENTS; j++) {
            uint key = (subgroup_n * SCORE_FRAGMENTS + j) * COOPMAT_N;
            Accumulator scores = Accumulator(0.0);
            [[unroll]] for (uint d = 0; d < HEAD_DIM / COOPMAT_K; d++) {
                FragmentB k;
                coopMatLoad(k, tile, key * K_PITCH + d * (COOPMAT_K / CHUNK), K_PITCH, BY_COLUMNS);
                scores = coopMatMulAdd(q[d], k, scores);
            }
            coopMatStore(scores, tile,
                SCORE_BASE + subgroup_row * SCORE_PITCH + (subgroup_n * SCORE_FRAGMENTS + j) * (COOPMAT_N / 4),
                SCORE_PITCH, BY_ROWS);
        }
        barrier();

        [[unroll]] for (uint i = 0; i < ROW_CHUNKS * 2; i++) {
            uint quad = (i / 2 * THREADS_PER_QUERY + thread_in_row) * 2 + i % 2;
            vec4 scores = uintBitsToFloat(tile[SCORE_BASE + row * SCORE_PITCH + quad]) * scale;
            if (CAPPED) scores = capped(scores);
            if (SELECTS) scores = selected(scores, visible[i]);
            x[i] = MASKED ? x[i] + scores : scores;
        }
        [[dont_flatten]] if (tile_key + TILE_K > KEY_LIMIT) {
            [[unroll]] for (uint i = 0; i < ROW_CHUNKS * 2; i++) {
                uint key = tile_key + (i / 2 * THREADS_PER_QUERY + thread_in_row) * CHUNK + i % 2 * 4;
                x[i] = keep_lanes(x[i], KEY_LIMIT - min(key, KEY_LIMIT), vec4(-INF));
            }
        }
        [[dont_flatten]] if (BANDED && crosses_band(tile_key)) {
            [[unroll]] for (uint i = 0; i < ROW_CHUNKS * 2; i++) {
                uint key = tile_key + (i / 2 * THREADS_PER_QUERY + thread_in_row) * CHUNK + i % 2 * 4;
                x[i] = within_band(x[i], row, key);
            }
        }
        vec4 highest = vec4(maximum);
        [[unroll]] for (uint i = 0; i < ROW_CHUNKS * 2; i++) highest = max(highest, x[i]);
        float previous = maximum;
        maximum = reduce_row(OP_MAXIMUM, highest);
        float shift = softmax_shift(vec4(maximum)).x, factor = exp(previous - shift);
        total *= factor;
        [[unroll]] for (uint i = 0; i < ROW_CHUNKS; i++) {
            vec4 low = exp(x[2 * i] - shift), high = exp(x[2 * i + 1] - shift);
            total += low + high;
            tile[row * WEIGHT_PITCH + i * THREADS_PER_QUERY + thread_in_row] =
                uvec4(pack_halves(low), pack_halves(high));
        }
        for (uint quad = thread_in_row; quad < FACTOR_PITCH; quad += THREADS_PER_QUERY) {
            tile[FACTOR_BASE + row * FACTOR_PITCH + quad] = uvec4(floatBitsToUint(factor));
        }
        barrier();

        Accumulator factors;
        coopMatLoad(factors, tile, FACTOR_BASE + subgroup_row * FACTOR_PITCH, FACTOR_PITCH, BY_ROWS);
        [[unroll]] for (uint j = 0; j < RESULT_FRAGMENTS; j++) results[j] = results[j] * factors;
        [[unroll]] for (uint key = 0; key < TILE_K; key += COOPMAT_K) {
            FragmentA weights;
            coopMatLoad(weights, tile, subgroup_row * WEIGHT_PITCH + key / CHUNK, WEIGHT_PITCH, BY_ROWS);
            [[unroll]] for (uint j = 0; j < RESULT_FRAGMENTS; j++) {
                FragmentB v;
                uint chunk = (subgroup_n * RESULT_FRAGMENTS + j) * (COOPMAT_N / CHUNK);
                coopMatLoad(v, tile, V_BASE + key * V_PITCH + chunk, V_PITCH, BY_ROWS);
                results[j] = coopMatMulAdd(weights, v, results[j]);
            }
        }
        barrier();
    }

    if ((SPLIT || BOUNDED) && first_key >= end_key) barrier();  // The results overwrite Q.
    [[unroll]] for (uint j = 0; j < RESULT_FRAGMENTS; j++) {
        uint column = (subgroup_n * RESULT_FRAGMENTS + j) * COOPMAT_N;
        coopMatStore(results[j], tile, SCORE_BASE + subgroup_row * SCORE_PITCH + column / 4, SCORE_PITCH, BY_ROWS);
    }
    float sum = reduce_row(OP_ADD, total);
    if (thread_in_row == 0) store_statistics(row, maximum, sum);
    barrier();
    for (uint quad = thread_in_row; quad < VALUE_DIM / 4; quad += THREADS_PER_QUERY) {
        finish_quad(row, quad * 4, uintBitsToFloat(tile[SCORE_BASE + row * SCORE_PITCH + quad]), sum);
    }
}

/* variants
[attention_coopmat]
defines = { COOPMAT = 1, INPUTS = 7 }
axes.size = { small = { STEPS = 4 }, large = { STEPS = 16 } }
*/
