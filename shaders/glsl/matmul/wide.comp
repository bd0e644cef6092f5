#version 450
// Matmul of any dtype, exact for integers: A [rows, K] (slot 0) times B [K, columns] (slot 1), for each batch.
//
// Each slot's view gives the start of a batch, and the pitches give the rest. The output is [splits, batches, rows,
// columns]. One invocation sums one split, `k_per_split` elements of K, for four adjacent columns of one row.

#include "common/prelude.glsl"

layout(binding = 0) uniform Params {
    uvec4 quads, rows, batches;  // divisors
    uint total, columns, size_k, k_per_split;
    uint a_row_pitch, a_k_pitch, b_k_pitch, b_column_pitch;
    COMMON_PARAMS;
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
    for (uint k = rest * k_per_split; k < min((rest + 1) * k_per_split, size_k); k++) {
        uvec2 a = LOAD(0, a_start + k * a_k_pitch);
        [[unroll]] for (uint lane = 0; lane < 4; lane++) {
            uvec2 product = combine_wide(OP_MULTIPLY, dtype, a, LOAD(1, b_starts[lane] + k * b_k_pitch));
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
