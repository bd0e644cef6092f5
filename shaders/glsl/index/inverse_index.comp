#version 450
// For each number below `size`, finds the last position at which a vector of int32 (slot 0) holds it, or -1.
// The result already holds -1. One invocation for each position claims its number.

#include "common/prelude.glsl"

layout(binding = 0) uniform Params { uint size, total; TABLE; };

#include "common/buffers.glsl"

layout(binding = 1) buffer OutputPositions { int output_positions[]; };

void main() {
    uint index = group_index() * THREADS + THREAD;
    if (index >= total) return;
    uint target = bits0(address(VIEW0, index)).x;
    if (target < size) atomicMax(output_positions[address(OUTPUT_VIEW, target)], int(index));
}

/* variants
[invert]
defines = { INPUTS = 3 }
*/
