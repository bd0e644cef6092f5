#version 450
// Runs a fused elementwise program on floats and booleans. With no ops it is a copy.
//
// Layout: each operand and the output is a view of `total` elements.
// Work: one invocation for each quad, normally in order. In a transpose, the elements are seen as [outer, lines,
//       line_size], and one operand is consecutive in memory from one line to the next. Threads then cover tiles of
//       TILE_LINES x TILE_QUADS, so that both reads and writes use whole cache sectors.

#include "common/prelude.glsl"

const uint TILE_LINES = 16, TILE_QUADS = 4;

layout(binding = 0) uniform Params {
    uint total, lines, line_size;  // `lines` is zero if nothing is transposed
    uvec4 tiles_across, tiles_down;  // divisors
    COMMON_PARAMS;
};

#define OWN_INPUTS 0
#include "common/buffers.glsl"
#include "common/epilogue.glsl"

// Returns the index of a thread's quad in a transpose, or `total` if the quad is outside the tensor.
uint index_in_tiles(uint thread) {
    uint tile = thread / (TILE_LINES * TILE_QUADS);
    uint column = (divide(tile, tiles_across) * TILE_QUADS + thread % TILE_QUADS) * 4;
    uint line = divide(tile, tiles_down) * TILE_LINES + thread / TILE_QUADS % TILE_LINES;
    return column < line_size && line < lines ? (tile * lines + line) * line_size + column : total;
}

void main() {
    uint thread = group_index() * THREADS + THREAD;
    uint index = lines == 0 ? thread * 4 : index_in_tiles(thread);
    if (index >= total) return;
    uint count = min(total - index, 4);
    store_with_epilogue(index, count, vec4(0), fetch_operands(index, count));
}

/* variants
[map]
axes.size = { small = { INPUTS = 3, STEPS = 4 }, large = { INPUTS = 7, STEPS = 16 } }
*/
