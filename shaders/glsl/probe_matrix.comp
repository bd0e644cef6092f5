// The self-check of cooperative matrices: one matmul, which the host compares with the known result.
//
// Layout: row-major float16 [M, K] times [K, N] -> float32 [M, N].
// Work: one subgroup.
#version 450
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require

layout(constant_id = 0) const uint WIDTH = 32;  // The subgroup size.
layout(constant_id = 1) const uint M = 16;
layout(constant_id = 2) const uint N = 16;
layout(constant_id = 3) const uint K = 16;
layout(local_size_x_id = 0) in;

layout(binding = 1) writeonly buffer Product { float product[]; };
layout(binding = 2) readonly buffer Left { float16_t left[]; };
layout(binding = 3) readonly buffer Right { float16_t right[]; };

#define Accumulator coopmat<float, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>

void main() {
    coopmat<float16_t, gl_ScopeSubgroup, M, K, gl_MatrixUseA> a;
    coopmat<float16_t, gl_ScopeSubgroup, K, N, gl_MatrixUseB> b;
    coopMatLoad(a, left, 0, K, gl_CooperativeMatrixLayoutRowMajor);
    coopMatLoad(b, right, 0, N, gl_CooperativeMatrixLayoutRowMajor);
    Accumulator sums = coopMatMulAdd(a, b, Accumulator(0.0));
    coopMatStore(sums, product, 0, N, gl_CooperativeMatrixLayoutRowMajor);
}

/* variants
[probe_matrix]
*/
