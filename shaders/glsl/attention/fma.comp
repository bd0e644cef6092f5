#version 450
// Attention in float32, without matrix units. See tiles.glsl for the layout.
//
// A team of ACROSS threads takes ROWS queries, at most four and TEAMS apart, whose statistics fill the lanes of one vector. Each
// member scores every ACROSS-th key, and sums every ACROSS-th quad of the result.

#include "common/prelude.glsl"

#define CHUNK 4
#include "attention/tiles.glsl"
#include "common/team.glsl"
#include "common/lanes.glsl"

layout(constant_id = 10) const uint ACROSS = 16;

const uint ROWS = TILE_Q * ACROSS / THREADS, KEYS = TILE_K / ACROSS, QUADS = (V_CHUNKS + ACROSS - 1) / ACROSS;
const uint TEAMS = THREADS / ACROSS, K_PITCH = K_CHUNKS + 1, WEIGHT_PITCH = TEAMS + 1;

shared vec4 q_tile[TILE_Q * K_PITCH];
shared vec4 k_tile[TILE_K * (K_PITCH > WEIGHT_PITCH ? K_PITCH : WEIGHT_PITCH)];  // and then the weights
shared vec4 v_tile[TILE_K * V_CHUNKS];

// Large tiles are bound by the instructions that they issue, and small ones by fetching them.
const bool UNROLLED = ROWS * KEYS >= (SOFTWARE ? ~0u : 12);
#define EACH(i, count, body) if (UNROLLED) { [[unroll]] for (uint i = 0; i < count; i++) body; } \
    else { for (uint i = 0; i < count; i++) body; }

uint team, member;
vec4 scores[KEYS], results[ROWS * QUADS];

void score(uint chunk) {
    vec4 rows[ROWS];
    [[unroll]] for (uint r = 0; r < ROWS; r++) rows[r] = q_tile[(r * TEAMS + team) * K_PITCH + chunk];
    [[unroll]] for (uint j = 0; j < KEYS; j++) {
        vec4 k = k_tile[(j * ACROSS + member) * K_PITCH + chunk];
#define ALONG_HEAD(e) [[unroll]] for (uint r = 0; r < ROWS; r++) scores[j][r] += rows[r][e] * k[e];
        ALONG_HEAD(0) ALONG_HEAD(1) ALONG_HEAD(2) ALONG_HEAD(3)
    }
}

void add_value(uint key) {
    vec4 weights = k_tile[key * WEIGHT_PITCH + team];
    [[unroll]] for (uint j = 0; j < QUADS; j++) {
        vec4 v = v_tile[key * V_CHUNKS + min(j * ACROSS + member, V_CHUNKS - 1)];
        [[unroll]] for (uint r = 0; r < ROWS; r++) results[r * QUADS + j] += weights[r] * v;
    }
}

void main() {
    if (group_index() >= groups) return;
    start();
    team = paired(THREAD, ACROSS) / ACROSS;
    member = paired(THREAD, ACROSS) % ACROSS;
    EACH_CHUNK(Q_LOADS, TILE_Q, K_CHUNKS, q_tile[line * K_PITCH + chunk] = chunk_values(VIEW0, q_chunks[i]) * scale)

    [[unroll]] for (uint i = 0; i < ROWS * QUADS; i++) results[i] = vec4(0);
    vec4 maximum = vec4(-INF), total = vec4(0);

    [[dont_unroll]] for (uint first = first_key; first < last_key; first += TILE_K) {
        vec4 masks[KEYS];
        [[unroll]] for (uint j = 0; j < KEYS; j++) {
            masks[j] = scores[j] = vec4(0);
            [[unroll]] for (uint r = 0; r < ROWS; r++) masks[j][r] = mask_element(r * TEAMS + team, first + j * ACROSS + member);
        }
        uint visible[KEYS];
        if (SELECTS) {
            [[unroll]] for (uint j = 0; j < KEYS; j++) {
                visible[j] = 0;
                [[unroll]] for (uint r = 0; r < ROWS; r++) visible[j] |= visible_byte(r * TEAMS + team, first + j * ACROSS + member) << 8 * r;
            }
        }
        EACH_CHUNK(K_LOADS, TILE_K, K_CHUNKS, k_tile[line * K_PITCH + chunk] = chunk_values(VIEW1, k_chunks[i]))
        EACH_CHUNK(V_LOADS, TILE_K, V_CHUNKS, v_tile[line * V_CHUNKS + chunk] = chunk_values(VIEW2, v_chunks[i]))
        CLEAR_LAST_VALUES(first, v_tile[line * V_CHUNKS + chunk] = vec4(0))
        barrier();
        if (!UNROLLED && first + TILE_K < last_key) load_keys(first + TILE_K);

        EACH(chunk, K_CHUNKS, score(chunk))
        vec4 previous = maximum;
        [[unroll]] for (uint j = 0; j < KEYS; j++) {
            if (SELECTS) scores[j] = selected(scores[j], visible[j]);
            scores[j] = first + j * ACROSS + member < keys ? (MASKED ? scores[j] + masks[j] : scores[j]) : vec4(-INF);
            maximum = max(maximum, scores[j]);
        }
        maximum = team_reduce(OP_MAXIMUM, maximum, ACROSS, 2);
        vec4 shift = origin(maximum), factors = exp(previous - shift);
        total *= factors;
        barrier();
        [[unroll]] for (uint j = 0; j < KEYS; j++) {
            vec4 weights = exp(scores[j] - shift);
            total += weights;
            k_tile[(j * ACROSS + member) * WEIGHT_PITCH + team] = weights;
        }
        barrier();
        // A large tile has the time to wait until the scores have left their registers.
        if (UNROLLED && first + TILE_K < last_key) load_keys(first + TILE_K);

        [[unroll]] for (uint i = 0; i < ROWS * QUADS; i++) results[i] *= factors[i / QUADS];
        EACH(key, TILE_K, add_value(key))
        barrier();
    }

    total = team_reduce(OP_ADD, total, ACROSS, 2);
    [[unroll]] for (uint i = 0; i < ROWS * QUADS; i++) {
        uint r = i / QUADS, column = (i % QUADS * ACROSS + member) * 4;
        if (column == 0) finish_statistics(r * TEAMS + team, maximum[r], total[r]);
        finish_quad(r * TEAMS + team, column, results[i], total[r]);
    }
}

/* variants
[attention_fma]
defines = { INPUTS = 7 }
axes.team = { subgroups = { SUBGROUPS = 1 }, shared = {} }
axes.size = { small = { STEPS = 4 }, large = { STEPS = 16 } }
*/
