// The cooperative matrix types (fragments) of a float16 matmul with float32 accumulation. One multiply-add of a
// subgroup is COOPMAT_M x COOPMAT_K times COOPMAT_K x COOPMAT_N, and the host sets those to a shape that the device
// supports.

layout(constant_id = 10) const uint COOPMAT_M = 16;
layout(constant_id = 11) const uint COOPMAT_N = 16;
layout(constant_id = 12) const uint COOPMAT_K = 16;

#define FragmentA coopmat<float16_t, gl_ScopeSubgroup, COOPMAT_M, COOPMAT_K, gl_MatrixUseA>
#define FragmentB coopmat<float16_t, gl_ScopeSubgroup, COOPMAT_K, COOPMAT_N, gl_MatrixUseB>
#define Accumulator coopmat<float, gl_ScopeSubgroup, COOPMAT_M, COOPMAT_N, gl_MatrixUseAccumulator>

#define BY_ROWS gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMNS gl_CooperativeMatrixLayoutColumnMajor
