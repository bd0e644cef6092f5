#version 450
// A fused elementwise program on floats and booleans, or a plain copy. One invocation makes one quad.

#include "common/prelude.glsl"

layout(binding = 0) uniform Params { uint total; TABLE; };

#define OWN_INPUTS 0
#include "common/buffers.glsl"
#include "common/epilogue.glsl"

void main() {
    uint index = (group_index() * THREADS + THREAD) * 4;
    if (index >= total) return;
    uint count = min(total - index, 4);
    finish(index, count, vec4(0), fetch_operands(index, count));
}
