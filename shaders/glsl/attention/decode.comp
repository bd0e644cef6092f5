#version 450
// Attention for a few queries, as in decoding, where the time goes into reading the keys and values.
//
// The slots are those of tiles.glsl. A workgroup takes one query and, if SPLIT, one part of the keys, whose sums it
// leaves for join.comp. A team of ACROSS threads takes four keys at a time in each of BLOCKS blocks, and each member
// every ACROSS-th quad of them. Every team has its own running maximum, and the teams meet once, at the end.

#include "common/prelude.glsl"

layout(constant_id = 1) const uint ACROSS = 16;
layout(constant_id = 2) const uint BLOCKS = 2;
layout(constant_id = 3) const uint HEAD = 64;
layout(constant_id = 4) const uint VALUES = 64;
layout(constant_id = 5) const bool MASKED = false;
layout(constant_id = 6) const bool SPLIT = false;
layout(constant_id = 7) const bool SELECTS = false;
layout(constant_id = 9) const bool SKIPS = false;  // the values of keys that are not visible count as zero

layout(binding = 0) uniform Params {
    uvec4 splits;  // a divisor
    uint groups, rows, keys, split_keys, k_pitch, v_pitch, mask_pitch;
    float scale, fill;
    uint visible_pitch;
    TABLE;
};

#define OWN_INPUTS (3 + int(MASKED) + int(SELECTS))
#include "common/buffers.glsl"
#include "common/epilogue.glsl"
#include "common/team.glsl"
#include "attention/softmax.glsl"

const uint TEAMS = THREADS / ACROSS, KEYS = BLOCKS * 4;
const uint K_QUADS = (HEAD / 4 + ACROSS - 1) / ACROSS, V_QUADS = (VALUES / 4 + ACROSS - 1) / ACROSS;

// Members past the end of a row read its start again.
uint column_of(uint quad, uint width) {
    uint column = (quad * ACROSS + THREAD % ACROSS) * 4;
    return width % (ACROSS * 4) == 0 || column < width ? column : 0;
}

bool owns(uint quad, uint width) { return width % (ACROSS * 4) == 0 || (quad * ACROSS + THREAD % ACROSS) * 4 < width; }

bool is_visible(uint at) { return !SELECTS || (MASKED ? bits4(at).x : bits3(at).x) != 0; }

void main() {
    uint row = group_index(), team = THREAD / ACROSS;
    if (row >= groups) return;
    uint split = SPLIT ? divide(row, splits) : 0;
    uint first = split * split_keys, end = min(first + split_keys, keys);
    uint k_start = address(VIEW1, row), v_start = address(VIEW2, row), mask_start = MASKED ? address(VIEW3, row) : 0;
    uint visible_start = !SELECTS ? 0 : MASKED ? address(VIEW4, row) : address(VIEW3, row);
    vec4 q[K_QUADS], sums[V_QUADS];
    [[unroll]] for (uint j = 0; j < K_QUADS; j++) q[j] = quad0(address(VIEW0, row) + column_of(j, HEAD));
    [[unroll]] for (uint j = 0; j < V_QUADS; j++) sums[j] = vec4(0);
    float maximum = -INF, total = 0.0;

    [[dont_unroll]] for (; first < end; first += TEAMS * KEYS) {
        // All loads start before any is used.
        uvec4 k[KEYS * K_QUADS], v[KEYS * V_QUADS];
        vec4 scores[BLOCKS], masks[BLOCKS];
        bvec4 visible[BLOCKS];
        [[unroll]] for (uint i = 0; i < KEYS; i++) {
            uint key = min(first + i * TEAMS + team, end - 1);
            [[unroll]] for (uint j = 0; j < K_QUADS; j++) k[i * K_QUADS + j] = quad_words1(k_start + key * k_pitch + column_of(j, HEAD));
            [[unroll]] for (uint j = 0; j < V_QUADS; j++) v[i * V_QUADS + j] = quad_words2(v_start + key * v_pitch + column_of(j, VALUES));
            masks[i / 4][i % 4] = MASKED ? element3(mask_start + key * mask_pitch) : 0.0;
            visible[i / 4][i % 4] = is_visible(visible_start + key * visible_pitch);
        }
        [[unroll]] for (uint i = 0; i < KEYS; i++) {
            float score = 0.0;
            [[unroll]] for (uint j = 0; j < K_QUADS; j++) score += owns(j, HEAD) ? dot(q[j], decode_quad(DTYPE1, k[i * K_QUADS + j])) : 0.0;
            scores[i / 4][i % 4] = score;
        }
        float previous = maximum;
        [[unroll]] for (uint b = 0; b < BLOCKS; b++) {
            vec4 x = team_reduce(OP_ADD, scores[b], ACROSS, 1) * scale;
            x = (SELECTS ? mix(vec4(fill), x, visible[b]) : x) + masks[b];
            x = scores[b] = mix(vec4(-INF), x, lessThan(first + (b * 4 + uvec4(0, 1, 2, 3)) * TEAMS + team, uvec4(end)));
            maximum = max(maximum, max(max(x.x, x.y), max(x.z, x.w)));
        }
        float shift = origin(maximum), factor = exp(previous - shift);
        total *= factor;
        [[unroll]] for (uint j = 0; j < V_QUADS; j++) sums[j] *= factor;
        [[unroll]] for (uint i = 0; i < KEYS; i++) {
            float weight = exp(scores[i / 4][i % 4] - shift);
            total += weight;
            // Keys past the end repeat the last one, and their weight of zero would turn an infinity into NaN.
            bool counts = first + i * TEAMS + team < end && (!SKIPS || visible[i / 4][i % 4]);
            [[unroll]] for (uint j = 0; j < V_QUADS; j++) sums[j] += weight * decode_quad(DTYPE2, counts ? v[i * V_QUADS + j] : uvec4(0));
        }
    }

    float highest = team_reduce(OP_MAXIMUM, vec4(maximum), TEAMS, ACROSS).x, factor = exp(maximum - origin(highest));
    total = team_reduce(OP_ADD, vec4(total * factor), TEAMS, ACROSS).x;
    [[unroll]] for (uint j = 0; j < V_QUADS; j++) sums[j] = team_reduce(OP_ADD, sums[j] * factor, TEAMS, ACROSS);
    if (team != 0) return;
    uint start = (split * rows + row) * (VALUES + (SPLIT ? 4 : 0));
    if (SPLIT && THREAD == 0) store_floats(start + VALUES, 4, vec4(highest, total, 0, 0));
    [[unroll]] for (uint j = 0; j < V_QUADS; j++) {
        uint index = start + column_of(j, VALUES);
        [[dont_flatten]] if (GUARDED && spoilt(total)) {
            sums[j] = vec4(0);
            [[dont_unroll]] for (uint key = split * split_keys; key < end; key++) {
                if (!SKIPS || is_visible(visible_start + key * visible_pitch)) sums[j] += times_zero(quad2(v_start + key * v_pitch + column_of(j, VALUES)));
            }
        }
        vec4 result = SPLIT ? sums[j] : weighted_mean(sums[j], total);
        if (owns(j, VALUES)) finish(index, 4, result, fetch_operands(index, 4));
    }
}

/* variants
[attention_decode]
defines = { INPUTS = 7 }
axes.team = { subgroups = { SUBGROUPS = 1 }, shared = {} }
axes.size = { small = { STEPS = 4 }, large = { STEPS = 16 } }
*/
