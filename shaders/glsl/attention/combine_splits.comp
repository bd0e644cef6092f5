#version 450
// Combines the partial results of an attention whose keys were split, rescaling each to the highest score of all.
//
// Slot 0 is [splits, rows, value_dim + 4], as tiles.glsl describes, and the output is [rows, value_dim]. One invocation
// computes four consecutive elements of a row.

#include "common/prelude.glsl"

layout(constant_id = 1) const uint AT_ONCE = 1;  // the splits whose loads are in flight together; it divides them

layout(binding = 0) uniform Params {
    uvec4 quads;  // a divisor
    uint total, splits, split_pitch;
    COMMON_PARAMS;
};

#define OWN_INPUTS 1
#include "common/buffers.glsl"
#include "common/epilogue.glsl"
#include "attention/softmax.glsl"

void main() {
    uint quad = group_index() * THREADS + THREAD, row = quad;
    if (quad >= total) return;
    uint column = divide(row, quads) * 4, start = address(VIEW0, 0) + row * (quads.x + 1) * 4;
    EpilogueOperands operands = fetch_operands(quad * 4, 4);
    float maximum = -INF, sum = 0.0;
    vec4 result = vec4(0);
    bool is_empty = ZERO_EMPTY_ROWS;
    for (uint first = 0; first < splits; first += AT_ONCE) {
        vec4 split_sums[AT_ONCE], statistics[AT_ONCE];
        float highest = maximum;
        [[unroll]] for (uint i = 0; i < AT_ONCE; i++) {
            split_sums[i] = quad0(start + (first + i) * split_pitch + column);
            statistics[i] = quad0(start + (first + i) * split_pitch + quads.x * 4);
            highest = max(highest, statistics[i].x);
        }
        float shift = softmax_shift(highest), earlier = exp(maximum - shift);
        result *= earlier;
        sum *= earlier;
        maximum = highest;
        [[unroll]] for (uint i = 0; i < AT_ONCE; i++) {
            float own = exp(statistics[i].x - shift);
            result += split_sums[i] * own;
            sum += statistics[i].y * own;
            is_empty = is_empty && statistics[i].z != 0.0;
        }
    }
    [[dont_flatten]] if (GUARDED && is_not_finite(sum)) {
        result = vec4(0);
        for (uint split = 0; split < splits; split++) result += times_zero(quad0(start + split * split_pitch + column));
    }
    store_with_epilogue(quad * 4, 4, is_empty ? vec4(0) : normalize_sum(result, sum), operands);
}

/* variants
[attention_combine_splits]
axes.size = { small = { INPUTS = 3, STEPS = 4 }, large = { INPUTS = 7, STEPS = 16 } }
*/
