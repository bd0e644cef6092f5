#version 450
// Finds the minimum and the maximum of a float tensor and zero, for dynamic quantisation.
//
// Layout: `total` floats (slot 0) -> [groups, 2], a maximum and a minimum for each workgroup. The kernel that needs the
//         range reduces those pairs itself.
// Work: `groups` workgroups read quads in a grid-stride loop.

#include "common/prelude.glsl"

layout(binding = 0) uniform Params { uint total, groups; COMMON_PARAMS; };

#include "common/buffers.glsl"
#define FETCH_RANGED fetch0
#include "int8/min_max.glsl"

void main() {
    uint group = group_index();
    vec2 found = workgroup_min_max((group * THREADS + THREAD) * 4, groups * THREADS * 4, total);
    if (THREAD < 2) output_words[address(OUTPUT_VIEW, group * 2 + THREAD)] = floatBitsToUint(found[THREAD]);
}

/* variants
[min_max]
defines = { INPUTS = 3 }
axes.team = { subgroups = { SUBGROUPS = 1 }, shared = {} }
*/
