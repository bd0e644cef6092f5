#version 450
// Each workgroup finds the least and the greatest of zero and of its share of the floats, and writes the pair.

#include "common/prelude.glsl"

layout(binding = 0) uniform Params { uint total, groups; TABLE; };

#include "common/buffers.glsl"
#define FETCH_RANGED fetch0
#include "int8/reach.glsl"

void main() {
    uint group = group_index();
    vec2 found = extremes_of((group * THREADS + THREAD) * 4, groups * THREADS * 4, total);
    if (THREAD < 2) output_words[address(OUTPUT_VIEW, group * 2 + THREAD)] = floatBitsToUint(found[THREAD]);
}

/* variants
[extremes]
defines = { INPUTS = 3 }
axes.team = { subgroups = { SUBGROUPS = 1 }, shared = {} }
*/
