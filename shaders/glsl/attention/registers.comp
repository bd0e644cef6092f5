#version 450
// Attention in float32, without matrix units. See tiles.glsl for the layout.
//
// A team of ACROSS threads takes ROWS queries, at most four and TEAMS apart, whose statistics fill the lanes of one vector. Each
// member scores every ACROSS-th key, and sums every ACROSS-th quad of the result.

#include "common/prelude.glsl"

#define CHUNK 4
#include "attention/tiles.glsl"
#include "common/team.glsl"

layout(constant_id = 10) const uint ACROSS = 16;

const uint ROWS = TILE_Q * ACROSS / THREADS, KEYS = TILE_K / ACROSS, QUADS = (V_CHUNKS + ACROSS - 1) / ACROSS;
const uint TEAMS = THREADS / ACROSS, K_PITCH = K_CHUNKS + 1, WEIGHT_PITCH = TEAMS + 1;

shared vec4 q_tile[TILE_Q * K_PITCH];
shared vec4 k_tile[TILE_K * (K_PITCH > WEIGHT_PITCH ? K_PITCH : WEIGHT_PITCH)];  // and then the weights
shared vec4 v_tile[TILE_K * V_CHUNKS];

void main() {
    if (group_index() >= groups) return;
    start();
    uint team = THREAD / ACROSS, member = THREAD % ACROSS;
    EACH_CHUNK(Q_LOADS, TILE_Q, K_CHUNKS, q_tile[line * K_PITCH + chunk] = chunk_values(VIEW0, q_chunks[i]) * scale)

    vec4 results[ROWS * QUADS];
    [[unroll]] for (uint i = 0; i < ROWS * QUADS; i++) results[i] = vec4(0);
    vec4 maximum = vec4(-INF), total = vec4(0);

    [[dont_unroll]] for (uint first = 0; first < keys; first += TILE_K) {
        vec4 masks[KEYS], scores[KEYS];
        [[unroll]] for (uint j = 0; j < KEYS; j++) {
            masks[j] = scores[j] = vec4(0);
            [[unroll]] for (uint r = 0; r < ROWS; r++) masks[j][r] = mask_element(r * TEAMS + team, first + j * ACROSS + member);
        }
        EACH_CHUNK(K_LOADS, TILE_K, K_CHUNKS, k_tile[line * K_PITCH + chunk] = chunk_values(VIEW1, k_chunks[i]))
        EACH_CHUNK(V_LOADS, TILE_K, V_CHUNKS, v_tile[line * V_CHUNKS + chunk] = chunk_values(VIEW2, v_chunks[i]))
        barrier();
        if (first + TILE_K < keys) load_keys(first + TILE_K);

        for (uint chunk = 0; chunk < K_CHUNKS; chunk++) {
            vec4 rows[ROWS];
            [[unroll]] for (uint r = 0; r < ROWS; r++) rows[r] = q_tile[(r * TEAMS + team) * K_PITCH + chunk];
            [[unroll]] for (uint j = 0; j < KEYS; j++) {
                vec4 k = k_tile[(j * ACROSS + member) * K_PITCH + chunk];
                [[unroll]] for (uint r = 0; r < ROWS; r++) {
                    vec4 q = rows[r];
                    scores[j][r] = fma(q.w, k.w, fma(q.z, k.z, fma(q.y, k.y, fma(q.x, k.x, scores[j][r]))));
                }
            }
        }
        vec4 previous = maximum;
        [[unroll]] for (uint j = 0; j < KEYS; j++) {
            scores[j] = first + j * ACROSS + member < keys ? scores[j] + masks[j] : vec4(-INF);
            maximum = max(maximum, scores[j]);
        }
        maximum = team_reduce(OP_MAXIMUM, maximum, ACROSS, 1);
        vec4 shift = origin(maximum), factors = exp(previous - shift);
        total *= factors;
        barrier();
        [[unroll]] for (uint j = 0; j < KEYS; j++) {
            vec4 weights = exp(scores[j] - shift);
            total += weights;
            k_tile[(j * ACROSS + member) * WEIGHT_PITCH + team] = weights;
        }
        barrier();

        [[unroll]] for (uint i = 0; i < ROWS * QUADS; i++) results[i] *= factors[i / QUADS];
        for (uint key = 0; key < TILE_K; key++) {
            vec4 weights = k_tile[key * WEIGHT_PITCH + team];
            [[unroll]] for (uint j = 0; j < QUADS; j++) {
                vec4 v = v_tile[key * V_CHUNKS + min(j * ACROSS + member, V_CHUNKS - 1)];
                [[unroll]] for (uint r = 0; r < ROWS; r++) results[r * QUADS + j] += weights[r] * v;
            }
        }
        barrier();
    }

    total = team_reduce(OP_ADD, total, ACROSS, 1);
    [[unroll]] for (uint i = 0; i < ROWS * QUADS; i++) {
        finish_quad(i / QUADS * TEAMS + team, (i % QUADS * ACROSS + member) * 4, results[i] / total[i / QUADS]);
    }
}
