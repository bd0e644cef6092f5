#version 450
// Flash attention in packed float16 arithmetic, with float32 sums of short runs and a float32 softmax. See
// thread_tiles.glsl for the work, and matmul/runs.glsl for the runs.
//
// A thread whose runs overflow computes them again in float32, from the operands that are still in shared memory.

#include "common/prelude.glsl"
#include "matmul/runs.glsl"

#define CHUNK 8
#define RESULT_SCALE RUN_SCALE
#include "attention/thread_tiles.glsl"

const uint RUN_CHUNKS = K_CHUNKS % 2 == 0 ? 2 : 1;  // The softmax magnifies a score's error, so its runs are short.
const uint RUN_KEYS = TILE_K % 16 == 0 ? 16 : 8;

shared uvec4 q_tile[TILE_Q * K_PITCH];
shared uvec4 k_tile[K_TILE_SIZE];  // K, and later the weights, each in both halves of a word
shared uvec2 v_tile[TILE_K * V_QUADS];

void share_queries() { EACH_CHUNK(Q_LOADS, TILE_Q, K_CHUNKS, q_tile[line * K_PITCH + chunk] = q_chunks[i]) }

void share_values(uint line, uint chunk, uvec4 halves) {
    v_tile[line * V_QUADS + 2 * chunk] = halves.xy;
    v_tile[line * V_QUADS + 2 * chunk + 1] = halves.zw;
}

void share_keys(uint tile_key) {
    EACH_CHUNK(K_LOADS, TILE_K, K_CHUNKS, k_tile[line * K_PITCH + chunk] = k_chunks[i])
    EACH_CHUNK(V_LOADS, TILE_K, V_CHUNKS, share_values(line, chunk, v_chunks[i]))
    CLEAR_LAST_VALUES(tile_key, share_values(line, chunk, uvec4(0)))
}

uint query_at(uint r) { return (r * THREADS_Q + thread_q) * K_PITCH; }
uint key_at(uint j) { return (j * THREADS_K + thread_k) * K_PITCH; }

void score_runs(uint first) {
    f16vec2 runs[KEYS * ROWS];
    [[unroll]] for (uint chunk = 0; chunk < RUN_CHUNKS; chunk++) {
        uvec4 rows[ROWS];
        [[unroll]] for (uint r = 0; r < ROWS; r++) rows[r] = q_tile[query_at(r) + first + chunk];
        [[unroll]] for (uint j = 0; j < KEYS; j++) {
            uvec4 k = k_tile[key_at(j) + first + chunk];
#define ALONG_HEAD(e) [[unroll]] for (uint r = 0; r < ROWS; r++) \
                runs[j * ROWS + r] = extend_run(runs[j * ROWS + r], chunk + e == 0, rows[r][e], k[e]);
            ALONG_HEAD(0) ALONG_HEAD(1) ALONG_HEAD(2) ALONG_HEAD(3)
        }
    }
    [[unroll]] for (uint i = 0; i < KEYS * ROWS; i++) scores[i / ROWS][i % ROWS] += both_runs(runs[i]);
}

void score_floats() {
    [[unroll]] for (uint j = 0; j < KEYS; j++) scores[j] = vec4(0);
    [[dont_unroll]] for (uint word = 0; word < HEAD_DIM / 2; word++) {
        [[unroll]] for (uint i = 0; i < KEYS * ROWS; i++) {
            scores[i / ROWS][i % ROWS] += float_dot(q_tile[query_at(i % ROWS) + word / 4][word % 4],
                k_tile[key_at(i / ROWS) + word / 4][word % 4]);
        }
    }
}

void compute_scores() {
    EACH(run, K_CHUNKS / RUN_CHUNKS, score_runs(run * RUN_CHUNKS))
    vec4 all = vec4(0);
    [[unroll]] for (uint j = 0; j < KEYS; j++) all += scores[j];
    // Underflow costs each term up to 2^-25. Only a very large scale could make that change a weight.
    bool magnified = abs(scale) > 4096.0 / HEAD_DIM;
    [[dont_flatten]] if (magnified || has_overflowed(all.x + all.y + all.z + all.w)) score_floats();
    [[unroll]] for (uint j = 0; j < KEYS; j++) scores[j] *= scale;
}

void share_weights(uint key, vec4 weights) {
    weights *= RUN_SCALE;
    k_tile[key * WEIGHT_PITCH + thread_q] = uvec4(pack_halves(weights.xxyy), pack_halves(weights.zzww));
}

uvec2 values_of(uint key, uint j) { return v_tile[key * V_QUADS + min(j * THREADS_K + thread_k, V_QUADS - 1)]; }

void add_float_values(uint key) {
    uvec4 weights = k_tile[key * WEIGHT_PITCH + thread_q];
    [[unroll]] for (uint j = 0; j < QUADS; j++) {
        vec4 v = vec4(halves_of(values_of(key, j)));
        [[unroll]] for (uint r = 0; r < ROWS; r++) results[r * QUADS + j] += unpackHalf2x16(weights[r]).x * v;
    }
}

void add_value_runs(uint first) {
    f16vec2 runs[2 * ROWS * QUADS];
    [[unroll]] for (uint key = 0; key < RUN_KEYS; key++) {
        uvec4 weights = k_tile[(first + key) * WEIGHT_PITCH + thread_q];
        [[unroll]] for (uint j = 0; j < QUADS; j++) {
            uvec2 v = values_of(first + key, j);
            [[unroll]] for (uint r = 0; r < ROWS; r++) {
                uint at = 2 * (r * QUADS + j);
                runs[at] = extend_run(runs[at], key == 0, weights[r], v.x);
                runs[at + 1] = extend_run(runs[at + 1], key == 0, weights[r], v.y);
            }
        }
    }
    f16vec2 all = f16vec2(0);  // scaled down, so that it overflows only if a run has
    [[unroll]] for (uint i = 0; i < 2 * ROWS * QUADS; i++) all = fma(runs[i], f16vec2(1.0 / 256), all);
    [[dont_flatten]] if (has_overflowed(both_runs(all))) {
        [[dont_unroll]] for (uint key = 0; key < RUN_KEYS; key++) add_float_values(first + key);
    } else {
        [[unroll]] for (uint i = 0; i < ROWS * QUADS; i++) results[i] += vec4(runs[2 * i], runs[2 * i + 1]);
    }
}

void add_values() {
    [[dont_unroll]] for (uint first = 0; first < TILE_K; first += RUN_KEYS) add_value_runs(first);
}

/* variants
[attention_half]
defines = { PACKED_HALVES = 1, INPUTS = 7 }
axes.team = { subgroups = { SUBGROUPS = 1 }, shared = {} }
axes.size = { small = { STEPS = 4 }, large = { STEPS = 16 } }
*/
