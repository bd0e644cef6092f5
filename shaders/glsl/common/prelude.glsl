// Opens every kernel. MATRIX_UNITS and SUBGROUPS come from the table of variants.

#extension GL_EXT_control_flow_attributes : require

#if defined(SUBGROUPS) || defined(MATRIX_UNITS)
#extension GL_KHR_shader_subgroup_shuffle : require
#endif

#ifdef MATRIX_UNITS
#pragma use_vulkan_memory_model
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#endif

layout(constant_id = 0) const uint THREADS = 64;
layout(local_size_x_id = 0) in;
layout(constant_id = 98) const bool SOFTWARE = false;  // the driver runs on the CPU

#if defined(SUBGROUPS) || defined(MATRIX_UNITS)
layout(constant_id = 99) const uint LANES = 32;  // the subgroup size, which the pipeline requires
// Unlike gl_LocalInvocationID, this numbering is sure to keep each subgroup together.
#define THREAD (gl_SubgroupID * LANES + gl_SubgroupInvocationID)
#else
const uint LANES = 1;
#define THREAD gl_LocalInvocationID.x
#endif

#define TABLE uint first_group; uvec4 table[128]
