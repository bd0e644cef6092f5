// Finds which lane holds which element of a cooperative matrix, which Vulkan leaves to the device.
//
// Layout: each input element is its own index in memory. The output is [3, lanes, MAX_ELEMENTS]: the elements that each
//         lane holds of a row-major A, a column-major B and an accumulator. Unused entries are not written.
// Work: one subgroup.
#version 450
#extension GL_EXT_control_flow_attributes : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require

#include "common/fragments.glsl"

layout(constant_id = 0) const uint WIDTH = 32;  // The subgroup size.
layout(constant_id = 1) const uint MAX_ELEMENTS = 16;
layout(local_size_x_id = 0) in;

layout(binding = 1) writeonly buffer Held { float held[]; };
layout(binding = 2) readonly buffer Halves { float16_t halves[]; };
layout(binding = 3) readonly buffer Singles { float singles[]; };

#define REPORT(number, fragment) [[unroll]] for (uint e = 0; e < min(uint(fragment.length()), MAX_ELEMENTS); e++) { \
        held[(number * WIDTH + gl_SubgroupInvocationID) * MAX_ELEMENTS + e] = float(fragment[e]); \
    }

void main() {
    FragmentA a;
    FragmentB b;
    Accumulator sums;
    coopMatLoad(a, halves, 0, COOPMAT_K, BY_ROWS);
    coopMatLoad(b, halves, 0, COOPMAT_K, BY_COLUMNS);
    coopMatLoad(sums, singles, 0, COOPMAT_N, BY_ROWS);
    REPORT(0, a) REPORT(1, b) REPORT(2, sums)
}

/* variants
[probe_fragments]
*/
