#version 450
// Attention to a paged KV cache in float32. See paged.glsl for the operands. GROUP is at most 4, so that one vector
// holds a statistic of each query.
//
// Work: a workgroup has THREADS_K sets of THREADS_D threads. In each iteration a set takes 4 * KEY_QUADS consecutive
// keys, which lie in one page, and each of its threads every THREADS_D-th quad of their rows. Each set keeps its own
// online softmax for each query, and the sets are merged once, at the end. The first set starts from the new token and
// the sink.

#include "common/prelude.glsl"

layout(constant_id = 1) const uint THREADS_D = 16;
layout(constant_id = 2) const uint KEY_QUADS = 2;

#include "attention/paged.glsl"
#include "attention/row_quads.glsl"
#include "common/team.glsl"

const uint THREADS_K = THREADS / THREADS_D, KEYS = KEY_QUADS * 4, QUADS = (HEAD_DIM / 4 + THREADS_D - 1) / THREADS_D;

#define EACH(name, count) [[unroll]] for (uint name = 0; name < count; name++)

// Adds up a set's partial dot products, and turns them into scores.
vec4 scores_of(vec4 products) { return scaled_scores(team_reduce(OP_ADD, products, THREADS_D, 1)); }

void main() {
    if (group_index() >= groups) return;
    start(KEYS);
    uint thread_k = THREAD / THREADS_D;
    vec4 q[GROUP * QUADS], sums[GROUP * QUADS], own = vec4(0), sink = vec4(-INF);
    EACH(g, GROUP) {
        EACH(j, QUADS) {
            q[g * QUADS + j] = quad0(address(VIEW0, row + g) + column_of(j, HEAD_DIM));
            own[g] += owned_dot(j, q[g * QUADS + j], quad1(new_k + column_of(j, HEAD_DIM)));
        }
        if (SINKS) sink[g] = element5(address(VIEW5, head + g));
    }
    own = scores_of(own);
    bool starts = split == 0 && thread_k == 0;
    vec4 maximum = starts ? max(own, sink) : vec4(-INF);
    vec4 own_weight = starts ? exp(own - softmax_shift(maximum)) : vec4(0);
    vec4 total = own_weight + (SINKS && starts ? exp(sink - softmax_shift(maximum)) : vec4(0));
    EACH(g, GROUP) EACH(j, QUADS) {
        sums[g * QUADS + j] = starts ? own_weight[g] * quad2(new_v + column_of(j, HEAD_DIM)) : vec4(0);
    }

    [[dont_unroll]] for (uint tile_key = first_key; tile_key < end_key; tile_key += THREADS_K * KEYS) {
        uint set_key = tile_key + thread_k * KEYS, loaded = min(set_key, (end_key - 1) / KEYS * KEYS);
        uint slot = page_of(loaded) * PAGE + loaded % PAGE;
        // All loads are issued before any is used.
        uvec4 k[KEYS * QUADS], v[KEYS * QUADS];
        EACH(i, KEYS) EACH(j, QUADS) {
            k[i * QUADS + j] = quad_words3(k_start + (slot + i) * HEAD_DIM + column_of(j, HEAD_DIM));
            v[i * QUADS + j] = quad_words3(v_start + (slot + i) * HEAD_DIM + column_of(j, HEAD_DIM));
        }
        // The slots before `first` and from `end_key` on may hold anything, and a weight of zero would not hide NaN.
        bvec4 counts[KEY_QUADS];
        EACH(i, KEYS) {
            bool is_seen = set_key + i >= first && set_key + i < end_key;
            counts[i / 4][i % 4] = is_seen;
            EACH(j, QUADS) v[i * QUADS + j] = is_seen ? v[i * QUADS + j] : uvec4(0);
        }
        EACH(g, GROUP) {
            vec4 scores[KEY_QUADS];
            EACH(i, KEYS) {
                float product = 0.0;
                EACH(j, QUADS) product += owned_dot(j, q[g * QUADS + j], decode_quad(DTYPE3, k[i * QUADS + j]));
                scores[i / 4][i % 4] = product;
            }
            float previous = maximum[g];
            EACH(b, KEY_QUADS) {
                vec4 x = scores[b] = mix(vec4(-INF), scores_of(scores[b]), counts[b]);
                maximum[g] = max(maximum[g], max(max(x.x, x.y), max(x.z, x.w)));
            }
            float shift = softmax_shift(maximum[g]), factor = exp(previous - shift);
            total[g] *= factor;
            EACH(j, QUADS) sums[g * QUADS + j] *= factor;
            EACH(i, KEYS) {
                float weight = exp(scores[i / 4][i % 4] - shift);
                total[g] += weight;
                EACH(j, QUADS) sums[g * QUADS + j] += weight * decode_quad(DTYPE3, v[i * QUADS + j]);
            }
        }
    }

    vec4 highest = team_reduce(OP_MAXIMUM, maximum, THREADS_K, THREADS_D);
    vec4 factor = exp(maximum - softmax_shift(highest));
    total = team_reduce(OP_ADD, total * factor, THREADS_K, THREADS_D);
    EACH(g, GROUP) EACH(j, QUADS) {
        sums[g * QUADS + j] = team_reduce(OP_ADD, sums[g * QUADS + j] * factor[g], THREADS_K, THREADS_D);
    }
    if (thread_k != 0) return;
    EACH(g, GROUP) EACH(j, QUADS) {
        if (owns(j, HEAD_DIM)) store_result(g, column_of(j, HEAD_DIM), sums[g * QUADS + j], highest[g], total[g]);
    }
}

/* variants
[attention_paged]
defines = { INPUTS = 7 }
axes.team = { subgroups = { SUBGROUPS = 1 }, shared = {} }
*/
