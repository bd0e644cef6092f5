#version 450
// Attention for a few queries, as in decoding, whose time goes into reading the KV cache.
//
// The slots are those of tiles.glsl, but each view gives the start of one query's operand. With SPLIT, the output is
// the partial results that tiles.glsl describes, for combine_splits.comp.
//
// A workgroup computes one query and, if SPLIT, one split of the keys that the query sees. It has THREADS_K sets of
// THREADS_D threads. In each iteration a set takes 4 * KEY_QUADS keys, and each of its threads every THREADS_D-th quad
// of their rows. Each set keeps its own online softmax, and the sets are merged once, at the end.

#include "common/prelude.glsl"
#include "attention/options.glsl"

layout(constant_id = 1) const uint THREADS_D = 16;
layout(constant_id = 2) const uint KEY_QUADS = 2;
layout(constant_id = 3) const uint HEAD_DIM = 64;
layout(constant_id = 4) const uint VALUE_DIM = 64;
layout(constant_id = 6) const bool SPLIT = false;

layout(binding = 0) uniform Params {
    uvec4 splits, queries;  // divisors
    uint groups, rows, keys, keys_per_split, k_pitch, v_pitch, mask_pitch, visible_pitch;
    OPTION_PARAMS;
    COMMON_PARAMS;
};

#include "common/buffers.glsl"
#include "common/epilogue.glsl"
#include "common/team.glsl"
#include "attention/row_quads.glsl"
#include "attention/softmax.glsl"
#include "attention/scores.glsl"

const uint THREADS_K = THREADS / THREADS_D, KEYS = KEY_QUADS * 4;
const uint K_QUADS = (HEAD_DIM / 4 + THREADS_D - 1) / THREADS_D, V_QUADS = (VALUE_DIM / 4 + THREADS_D - 1) / THREADS_D;

bool is_visible(uint at) { return !SELECTS || (MASKED ? bits4(at).x : bits3(at).x) != 0; }

void main() {
    uint row = group_index(), thread_k = THREAD / THREADS_D;
    if (row >= groups) return;
    uint split = SPLIT ? divide(row, splits) : 0;
    uint first_key = split * keys_per_split, end_key = min(first_key + keys_per_split, keys);
    if (BOUNDED) {
        read_span(row);
        uint batch = row, query = divide(batch, queries);
        uvec2 range = visible_keys(query, query);
        uint count = range.y - min(range.x, range.y), share = count + splits.x - 1;
        if (SPLIT) divide(share, splits);
        first_key = range.x + split * share;
        end_key = min(first_key + share, range.y);
    }
    uint k_start = address(VIEW1, row), v_start = address(VIEW2, row), mask_start = MASKED ? address(VIEW3, row) : 0;
    uint visible_start = !SELECTS ? 0 : MASKED ? address(VIEW4, row) : address(VIEW3, row);
    vec4 q[K_QUADS], sums[V_QUADS];
    [[unroll]] for (uint j = 0; j < K_QUADS; j++) q[j] = quad0(address(VIEW0, row) + column_of(j, HEAD_DIM));
    [[unroll]] for (uint j = 0; j < V_QUADS; j++) sums[j] = vec4(0);
    float maximum = first_score(row, split), total = thread_k == 0 ? first_weight(maximum) : 0.0;

    [[dont_unroll]] for (uint tile_key = first_key; tile_key < end_key; tile_key += THREADS_K * KEYS) {
        // All loads are issued before any is used.
        uvec4 k[KEYS * K_QUADS], v[KEYS * V_QUADS];
        vec4 scores[KEY_QUADS], masks[KEY_QUADS];
        bvec4 visible[KEY_QUADS];
        [[unroll]] for (uint i = 0; i < KEYS; i++) {
            uint key = min(tile_key + i * THREADS_K + thread_k, end_key - 1);
            [[unroll]] for (uint j = 0; j < K_QUADS; j++)
                k[i * K_QUADS + j] = quad_words1(k_start + key_row(key) * k_pitch + column_of(j, HEAD_DIM));
            [[unroll]] for (uint j = 0; j < V_QUADS; j++)
                v[i * V_QUADS + j] = quad_words2(v_start + key_row(key) * v_pitch + column_of(j, VALUE_DIM));
            masks[i / 4][i % 4] = MASKED ? element3(mask_start + key * mask_pitch) : 0.0;
            visible[i / 4][i % 4] = is_visible(visible_start + key * visible_pitch);
        }
        [[unroll]] for (uint i = 0; i < KEYS; i++) {
            float score = 0.0;
            [[unroll]] for (uint j = 0; j < K_QUADS; j++)
                score += owned_dot(j, q[j], decode_quad(DTYPE1, k[i * K_QUADS + j]));
            scores[i / 4][i % 4] = score;
        }
        float previous = maximum;
        [[unroll]] for (uint b = 0; b < KEY_QUADS; b++) {
            vec4 x = team_reduce(OP_ADD, scores[b], THREADS_D, 1) * scale;
            if (CAPPED) x = capped(x);
            x = (SELECTS ? mix(vec4(fill), x, visible[b]) : x) + masks[b];
            x = scores[b] = mix(vec4(-INF), x,
                lessThan(tile_key + (b * 4 + uvec4(0, 1, 2, 3)) * THREADS_K + thread_k, uvec4(end_key)));
            maximum = max(maximum, max(max(x.x, x.y), max(x.z, x.w)));
        }
        float shift = softmax_shift(maximum), factor = exp(previous - shift);
        total *= factor;
        [[unroll]] for (uint j = 0; j < V_QUADS; j++) sums[j] *= factor;
        [[unroll]] for (uint i = 0; i < KEYS; i++) {
            float weight = exp(scores[i / 4][i % 4] - shift);
            total += weight;
            // Keys past the end read the last key again. Their V is zeroed, because a weight of zero times an infinity
            // is NaN.
            bool counts = tile_key + i * THREADS_K + thread_k < end_key;
            [[unroll]] for (uint j = 0; j < V_QUADS; j++)
                sums[j] += weight * decode_quad(DTYPE2, counts ? v[i * V_QUADS + j] : uvec4(0));
        }
    }

    float highest = team_reduce(OP_MAXIMUM, vec4(maximum), THREADS_K, THREADS_D).x,
        factor = exp(maximum - softmax_shift(highest));
    total = team_reduce(OP_ADD, vec4(total * factor), THREADS_K, THREADS_D).x;
    [[unroll]] for (uint j = 0; j < V_QUADS; j++) sums[j] = team_reduce(OP_ADD, sums[j] * factor, THREADS_K, THREADS_D);
    if (thread_k != 0) return;
    uint start = (split * rows + row) * (VALUE_DIM + (SPLIT ? 4 : 0));
    bool is_empty = ZERO_EMPTY_ROWS && sees_nothing(total, mask_start, first_key, end_key);
    if (SPLIT && THREAD == 0) store_floats(start + VALUE_DIM, 4, vec4(highest, total, is_empty, 0));
    [[unroll]] for (uint j = 0; j < V_QUADS; j++) {
        uint index = start + column_of(j, VALUE_DIM);
        [[dont_flatten]] if (GUARDED && is_not_finite(total)) {
            sums[j] = vec4(0);
            [[dont_unroll]] for (uint key = first_key; key < end_key; key++)
                sums[j] += times_zero(quad2(v_start + key_row(key) * v_pitch + column_of(j, VALUE_DIM)));
        }
        vec4 result = SPLIT ? sums[j] : is_empty ? vec4(0) : normalize_sum(sums[j], total);
        if (owns(j, VALUE_DIM)) store_with_epilogue(index, 4, result, fetch_operands(index, 4));
    }
}

/* variants
[attention_decode]
defines = { INPUTS = 7 }
axes.team = { subgroups = { SUBGROUPS = 1 }, shared = {} }
axes.size = { small = { STEPS = 4 }, large = { STEPS = 16 } }
*/
