#version 450
// Matrix product of any dtype, exact for integers. Both slots' views give the start of a batch.
// One invocation sums `split_depth` products for four neighbours in a row, into [splits, batches, rows, columns].

#include "common/prelude.glsl"

layout(binding = 0) uniform Params {
    uvec4 quads, rows, batches;  // divisors
    uint total, columns, depth, split_depth;
    uint a_row_pitch, a_pitch, b_depth_pitch, b_column_pitch;
    TABLE;
};

#include "common/buffers.glsl"
#include "common/wide.glsl"

void main() {
    uint rest = group_index() * THREADS + THREAD;
    if (rest >= total) return;
    uint column = divide(rest, quads) * 4, count = min(columns - column, 4);
    uint index = rest * columns + column;
    uint row = divide(rest, rows), batch = divide(rest, batches);
    uint a_start = address(VIEW0, batch) + row * a_row_pitch;
    uvec4 b_starts = address(VIEW1, batch) + min(column + uvec4(0, 1, 2, 3), columns - 1) * b_column_pitch;

    uint dtype = view_dtype(OUTPUT_VIEW);
    uvec2 sums[4] = uvec2[](uvec2(0), uvec2(0), uvec2(0), uvec2(0));
    for (uint k = rest * split_depth; k < min((rest + 1) * split_depth, depth); k++) {
        uvec2 a = LOAD(0, a_start + k * a_pitch);
        [[unroll]] for (uint lane = 0; lane < 4; lane++) {
            uvec2 product = combine_wide(OP_MULTIPLY, dtype, a, LOAD(1, b_starts[lane] + k * b_depth_pitch));
            sums[lane] = combine_wide(OP_ADD, dtype, sums[lane], product);
        }
    }
    for (uint lane = 0; lane < count; lane++) store_wide(index + lane, sums[lane]);
}

/* variants
[matmul_wide]
defines = { INPUTS = 3 }
axes.precision = { single = {}, double = { DOUBLES = 1 } }
*/
