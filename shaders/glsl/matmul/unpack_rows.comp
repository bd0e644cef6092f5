#version 450
// Dequantises rows of weights.
//
// Layout: the quantised values (slot 1) and the scales (slot 2) of packed_weights.glsl. Each view gives the start of a
//         row. -> [rows, K].
// Work: one invocation for each quad.

#include "common/prelude.glsl"

layout(binding = 0) uniform Params { uvec4 quads; uint total; COMMON_PARAMS; };

#include "common/buffers.glsl"
#include "matmul/packed_weights.glsl"

void main() {
    uint quad = group_index() * THREADS + THREAD, row = quad;
    if (quad >= total) return;
    uint k = divide(row, quads) * 4;
    store_floats(quad * 4, 4, load_weight_quad(address(VIEW1, row), address(VIEW2, row), k));
}

/* variants
[unpack_rows]
defines = { INPUTS = 3 }
*/
