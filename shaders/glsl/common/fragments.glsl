// The cooperative matrix types (fragments) of a float16 matmul with float32 accumulation. One multiply-add of a
// subgroup is UNIT_M x UNIT_K times UNIT_K x UNIT_N, and the host sets those to a shape that the device supports.

layout(constant_id = 10) const uint UNIT_M = 16;
layout(constant_id = 11) const uint UNIT_N = 16;
layout(constant_id = 12) const uint UNIT_K = 16;

#define FragmentA coopmat<float16_t, gl_ScopeSubgroup, UNIT_M, UNIT_K, gl_MatrixUseA>
#define FragmentB coopmat<float16_t, gl_ScopeSubgroup, UNIT_K, UNIT_N, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, UNIT_M, UNIT_N, gl_MatrixUseAccumulator>

#define BY_ROWS gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMNS gl_CooperativeMatrixLayoutColumnMajor
