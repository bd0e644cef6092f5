#version 450
// Inverts a list of indices: for each number below `size`, finds the last position at which the list holds it.
//
// Layout: int32 [total] (slot 0) -> int32 [size], which an earlier launch has filled with -1.
// Work: one invocation for each position, which it writes to its target with atomicMax.

#include "common/prelude.glsl"

layout(binding = 0) uniform Params { uint size, total; COMMON_PARAMS; };

#include "common/buffers.glsl"

layout(binding = 1) buffer OutputPositions { int output_positions[]; };

void main() {
    uint index = group_index() * THREADS + THREAD;
    if (index >= total) return;
    uint target = bits0(address(VIEW0, index)).x;
    if (target < size) atomicMax(output_positions[address(OUTPUT_VIEW, target)], int(index));
}

/* variants
[inverse_index]
defines = { INPUTS = 3 }
*/
