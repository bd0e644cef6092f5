#version 450
// Flash attention on cooperative matrices (fragments) with the known layout of common/fragment_layout.glsl. See
// tiles.glsl for the operands' layout.
//
// Each subgroup computes its own QUERY_FRAGMENTS x 16 queries, so scores, weights and softmax statistics stay in its
// registers. Only Q, K and V pass through shared memory.

#include "common/prelude.glsl"
#extension GL_KHR_shader_subgroup_vote : require

#define CHUNK 8
#include "attention/tiles.glsl"
#include "common/fragment_layout.glsl"

layout(constant_id = 90) const uint X = 0;
const uint QUERY_FRAGMENTS = TILE_Q / 16 / (THREADS / LANES), HEAD_FRAGMENTS = HEAD_DIM / 16,
    KEY_FRAGMENTS = TILE_K / 16, VALUE_FRAGMENTS = VALUE_DIM / 16;
const uint K_PITCH = K_CHUNKS + 1, V_PITCH = V_CHUNKS + 1, V_BASE = TILE_K * K_PITCH, SIZE = V_BASE + TILE_K * V_PITCH;

const bool LATE_SCALE = (X & 1) != 0;
shared uvec4 tile[SIZE > TILE_Q * K_PITCH ? SIZE : TILE_Q * K_PITCH];  // Q at the start, and then K and V

// The row of shared memory that holds a key. Keys are permuted so that a lane's two pairs of scores belong to four
// consecutive keys, which are one quad of the mask.
uint shared_row(uint key) { return (key & ~14u) | (key & 2) << 2 | (key & 12) >> 1; }

float row_maximum(vec4 x) {
    float value = max(max(x.x, x.y), max(x.z, x.w));
    value = max(value, subgroupShuffleXor(value, 1));
    return max(value, subgroupShuffleXor(value, 2));
}

void main() {
    if (group_index() >= groups) return;
    start();
    uint own_row = gl_SubgroupID * QUERY_FRAGMENTS * 16;
    EACH_CHUNK(Q_LOADS, TILE_Q, K_CHUNKS, tile[line * K_PITCH + chunk] = q_chunks[i])
    barrier();
    FragmentA q[QUERY_FRAGMENTS * HEAD_FRAGMENTS];
    [[unroll]] for (uint i = 0; i < QUERY_FRAGMENTS * HEAD_FRAGMENTS; i++) {
        coopMatLoad(q[i], tile, (own_row + i / HEAD_FRAGMENTS * 16) * K_PITCH + i % HEAD_FRAGMENTS * 2, K_PITCH,
            BY_ROWS);
    }
    Accumulator results[QUERY_FRAGMENTS * VALUE_FRAGMENTS];
    float maximum[QUERY_FRAGMENTS * 2], total[QUERY_FRAGMENTS * 2];
    [[unroll]] for (uint i = 0; i < QUERY_FRAGMENTS * VALUE_FRAGMENTS; i++) results[i] = Accumulator(0.0);
    [[unroll]] for (uint r = 0; r < QUERY_FRAGMENTS * 2; r++) {
        maximum[r] = sink;
        total[r] = LANE_PART == 0 ? first_weight(sink) : 0.0;
    }

    float to_power = (LATE_SCALE ? scale : 1.0) * 1.44269504;
    uint tile_key = first_key;
    [[dont_unroll]] do {
        vec4 x[QUERY_FRAGMENTS * 2 * KEY_FRAGMENTS];
        if (MASKED) [[unroll]] for (uint i = 0; i < QUERY_FRAGMENTS * 2 * KEY_FRAGMENTS; i++) {
            x[i] = mask_quad(own_row + i / KEY_FRAGMENTS * 8 + LANE_LINE,
                tile_key + i % KEY_FRAGMENTS * 16 + LANE_PART * 4);
        }
        uint visible[QUERY_FRAGMENTS * 2 * KEY_FRAGMENTS];
        if (SELECTS) {
            [[unroll]] for (uint i = 0; i < QUERY_FRAGMENTS * 2 * KEY_FRAGMENTS; i++) {
                visible[i] = visible_bytes(own_row + i / KEY_FRAGMENTS * 8 + LANE_LINE,
                    tile_key + i % KEY_FRAGMENTS * 16 + LANE_PART * 4);
            }
        }
        barrier();
        EACH_CHUNK(K_LOADS, TILE_K, K_CHUNKS, tile[shared_row(line) * K_PITCH + chunk] = k_chunks[i])
        EACH_CHUNK(V_LOADS, TILE_K, V_CHUNKS, tile[V_BASE + shared_row(line) * V_PITCH + chunk] = v_chunks[i])
        CLEAR_LAST_VALUES(tile_key, tile[V_BASE + shared_row(line) * V_PITCH + chunk] = uvec4(0))
        barrier();
        if (tile_key + TILE_K < end_key) load_keys(tile_key + TILE_K);

        [[unroll]] for (uint j = 0; j < KEY_FRAGMENTS; j++) {
            Accumulator scores[QUERY_FRAGMENTS];
            [[unroll]] for (uint b = 0; b < QUERY_FRAGMENTS; b++) scores[b] = Accumulator(0.0);
            [[unroll]] for (uint d = 0; d < HEAD_FRAGMENTS; d++) {
                FragmentB k;
                coopMatLoad(k, tile, j * 16 * K_PITCH + d * 2, K_PITCH, BY_COLUMNS);
                [[unroll]] for (uint b = 0; b < QUERY_FRAGMENTS; b++)
                    scores[b] = coopMatMulAdd(q[b * HEAD_FRAGMENTS + d], k, scores[b]);
            }
            [[unroll]] for (uint r = 0; r < QUERY_FRAGMENTS * 2; r++) {
                vec4 scaled = LINE_OF(scores[r / 2], r % 2) * (LATE_SCALE ? 1.0 : scale);
                if (CAPPED) scaled = capped(scaled);
                if (SELECTS) scaled = selected(scaled, visible[r * KEY_FRAGMENTS + j]);
                x[r * KEY_FRAGMENTS + j] = MASKED ? x[r * KEY_FRAGMENTS + j] + scaled : scaled;
            }
        }
        [[dont_flatten]] if (tile_key + TILE_K > KEY_LIMIT) {
            [[unroll]] for (uint i = 0; i < QUERY_FRAGMENTS * 2 * KEY_FRAGMENTS; i++) {
                x[i] = keep_lanes(x[i], KEY_LIMIT - min(tile_key + i % KEY_FRAGMENTS * 16 + LANE_PART * 4, KEY_LIMIT),
                    vec4(-INF));
            }
        }
        [[dont_flatten]] if (BANDED && crosses_band(tile_key)) {
            [[unroll]] for (uint i = 0; i < QUERY_FRAGMENTS * 2 * KEY_FRAGMENTS; i++) {
                x[i] = within_band(x[i], own_row + i / KEY_FRAGMENTS * 8 + LANE_LINE,
                    tile_key + i % KEY_FRAGMENTS * 16 + LANE_PART * 4);
            }
        }

        float factors[QUERY_FRAGMENTS * 2];
        uvec2 weights[QUERY_FRAGMENTS * 2 * KEY_FRAGMENTS];
        [[unroll]] for (uint r = 0; r < QUERY_FRAGMENTS * 2; r++) {
            vec4 highest = vec4(maximum[r]), sum = vec4(0);
            [[unroll]] for (uint j = 0; j < KEY_FRAGMENTS; j++) highest = max(highest, x[r * KEY_FRAGMENTS + j]);
            float previous = maximum[r];
            maximum[r] = row_maximum(highest);
            float shift = softmax_shift(vec4(maximum[r])).x, factor = exp2((previous - shift) * to_power);
            [[unroll]] for (uint j = 0; j < KEY_FRAGMENTS; j++) {
                vec4 powers = (X & 4) != 0 ? exp2(fma(x[r * KEY_FRAGMENTS + j], vec4(to_power), vec4(-shift * to_power))) : exp2((x[r * KEY_FRAGMENTS + j] - shift) * to_power);
                sum += powers;
                weights[r * KEY_FRAGMENTS + j] = pack_halves(powers);
            }
            total[r] = total[r] * factor + (sum.x + sum.y) + (sum.z + sum.w);
            factors[r] = factor;
        }
        bool changed = false;
        [[unroll]] for (uint r = 0; r < QUERY_FRAGMENTS * 2; r++) changed = any(bvec2(changed, factors[r] != 1.0));
        [[dont_flatten]] if ((X & 2) == 0 || subgroupAny(changed)) [[unroll]] for (uint b = 0; b < QUERY_FRAGMENTS; b++) {
            Accumulator row_factors = Accumulator(0.0);
            [[unroll]] for (uint e = 0; e < 8; e++) row_factors[e] = factors[2 * b + e / 4];
            [[unroll]] for (uint w = 0; w < VALUE_FRAGMENTS; w++)
                results[b * VALUE_FRAGMENTS + w] = results[b * VALUE_FRAGMENTS + w] * row_factors;
        }

        [[unroll]] for (uint j = 0; j < KEY_FRAGMENTS; j++) {
            [[unroll]] for (uint w = 0; w < VALUE_FRAGMENTS; w++) {
                FragmentB v;
                coopMatLoad(v, tile, V_BASE + j * 16 * V_PITCH + w * 2, V_PITCH, BY_ROWS);
                [[unroll]] for (uint b = 0; b < QUERY_FRAGMENTS; b++) {
                    FragmentA left;
                    FILL_FRAGMENT(left, weights[2 * b * KEY_FRAGMENTS + j], weights[(2 * b + 1) * KEY_FRAGMENTS + j])
                    results[b * VALUE_FRAGMENTS + w] = coopMatMulAdd(left, v, results[b * VALUE_FRAGMENTS + w]);
                }
            }
        }
        tile_key += TILE_K;
    } while (tile_key < end_key);

    // Neighbouring lanes exchange one pair each, which leaves both with four consecutive columns.
    bool odd = LANE_PART % 2 != 0;
    [[unroll]] for (uint r = 0; r < QUERY_FRAGMENTS * 2; r++) {
        uint row = own_row + r * 8 + LANE_LINE;
        float sum = total[r] + subgroupShuffleXor(total[r], 1);
        sum += subgroupShuffleXor(sum, 2);
        if (LANE_PART == 0) store_statistics(row, maximum[r] * (LATE_SCALE ? scale : 1.0), sum);
        [[unroll]] for (uint w = 0; w < VALUE_FRAGMENTS; w++) {
            vec4 own = LINE_OF(results[r / 2 * VALUE_FRAGMENTS + w], r % 2);
            vec2 other = subgroupShuffleXor(odd ? own.xy : own.zw, 1);
            finish_quad(row, w * 16 + LANE_PART % 2 * 8 + LANE_PART / 2 * 4,
                odd ? vec4(other, own.zw) : vec4(own.xy, other), sum);
        }
    }
}

/* variants
[attention_coopmat_regs]
defines = { COOPMAT = 1, INPUTS = 7 }
axes.size = { small = { STEPS = 4 }, large = { STEPS = 16 } }
*/
