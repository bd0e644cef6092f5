#version 450
// Splits B [K, columns] (slot 0) into the blocks of float16 pieces that common/half_pieces.glsl describes, for
// f16x3.comp. B has whole chunks along its columns. A subgroup takes one block, and its lanes hold the elements that
// they do in bf16x6.glsl.

#include "common/prelude.glsl"

layout(binding = 0) uniform Params { uvec4 column_blocks; uint k_blocks, size_k, columns, k_pitch; COMMON_PARAMS; };

#include "common/buffers.glsl"
#include "common/fragment_layout.glsl"
#include "common/half_pieces.glsl"

// Returns one step of 16 along K, as four elements of each of four columns.
mat4 load_step(uint k0, uint column) {
    mat4 rows;
    [[unroll]] for (uint i = 0; i < 4; i++) {
        uint k = k0 + i / 2 * 8 + 2 * LANE_PART + i % 2;
        vec4 row = vec4(0);
        if (all(lessThan(uvec2(k, column), uvec2(size_k, columns))))
            row = quad0(address(VIEW0, 0) + k * k_pitch + column);
        rows[i] = mix(vec4(0), row, lessThan(column + uvec4(0, 1, 2, 3), uvec4(columns)));
    }
    return transpose(rows);
}

void main() {
    uint k_block = group_index() * (THREADS / 32) + gl_SubgroupID, column_block = divide(k_block, column_blocks);
    if (k_block >= k_blocks) return;
    uint column = column_block * 32 + LANE_LINE * 4;
    mat4 steps[2] = {load_step(k_block * 32, column), load_step(k_block * 32 + 16, column)};

    uvec4 pieces[8];
    vec4 inverses;
    uint misfits = 0;
    [[unroll]] for (uint i = 0; i < 4; i++) {
        uint summary = merge_summaries(summary_of(steps[0][i]), summary_of(steps[1][i]));
        summary = merge_summaries(summary, subgroupShuffleXor(summary, 1));
        summary = merge_summaries(summary, subgroupShuffleXor(summary, 2));
        if (summary == 0) summary = ORDINARY;
        float scale = scale_for(summary, 14);
        Extremes seen = NO_EXTREMES;
        [[unroll]] for (uint step = 0; step < 2; step++)
            pieces[2 * i + step] = half_pieces(steps[step][i], scale, seen);
        inverses[i] = inverse_power(scale);
        misfits |= uint(!all(bvec2(may_split(summary), all_fit(seen, scale))));
    }
    [[unroll]] for (uint lane = 1; lane < 32; lane *= 2) misfits |= subgroupShuffleXor(misfits, lane);

    uint start = address(OUTPUT_VIEW, 0) / 4 + (column_block * k_blocks + k_block) * BLOCK_QUADS;
    [[unroll]] for (uint i = 0; i < 4; i++) {
        uvec4 upper = pieces[i / 2 * 4 + i % 2], lower = pieces[i / 2 * 4 + 2 + i % 2];
        output_quads[start + 2 * i * 32 + gl_SubgroupInvocationID] = uvec4(upper.xy, lower.xy);
        output_quads[start + (2 * i + 1) * 32 + gl_SubgroupInvocationID] = uvec4(upper.zw, lower.zw);
    }
    if (LANE_PART == 0)
        output_quads[start + BLOCK_PIECES + LANE_LINE] = misfits == 0 ? floatBitsToUint(inverses) : uvec4(0);
}

/* variants
[split_b]
defines = { COOPMAT = 1, INPUTS = 3 }
*/
