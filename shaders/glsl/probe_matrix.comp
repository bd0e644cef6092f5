#version 450
// The self-check of cooperative matrices: A0 B0 + A1 B1, with operands and results that pass through shared memory as
// in the kernels, in padded lines of an array of uvec4. The float variants then load the sums again, and square them.
//
// Layout: the rows of A0, the columns of B0, the rows of A1 and then B1, in lines of PITCH chunks. B1 is in columns
//         for int8, and in rows of B_PITCH chunks for floats. -> [COOPMAT_M, COOPMAT_N] float32 or int32.
// Work: one subgroup.

#include "common/prelude.glsl"
#ifdef INTEGERS
#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require
#elif defined(BFLOAT16)
#extension GL_EXT_bfloat16 : require
#endif
#include "common/fragments.glsl"

layout(constant_id = 1) const uint PITCH = 3;
layout(constant_id = 2) const uint B_PITCH = 3;
layout(constant_id = 3) const uint OPERAND_SIZE = 192;

layout(binding = 1) writeonly buffer Results { uvec4 results[]; };
layout(binding = 2) readonly buffer Operands { uvec4 operands[]; };

#ifdef INTEGERS
#define Left coopmat<int8_t, gl_ScopeSubgroup, COOPMAT_M, COOPMAT_K, gl_MatrixUseA>
#define Right coopmat<int8_t, gl_ScopeSubgroup, COOPMAT_K, COOPMAT_N, gl_MatrixUseB>
#define Sums coopmat<int, gl_ScopeSubgroup, COOPMAT_M, COOPMAT_N, gl_MatrixUseAccumulator>
#define B1_LAYOUT BY_COLUMNS
#else
#define Left coopmat<OPERAND, gl_ScopeSubgroup, COOPMAT_M, COOPMAT_K, gl_MatrixUseA>
#define Right coopmat<OPERAND, gl_ScopeSubgroup, COOPMAT_K, COOPMAT_N, gl_MatrixUseB>
#define Sums Accumulator
#define B1_LAYOUT BY_ROWS
#endif

const uint ROW_QUADS = COOPMAT_N / 4, SUM_PITCH = ROW_QUADS + 1, SUM_SIZE = (COOPMAT_M + 1) * SUM_PITCH;
shared uvec4 tile[OPERAND_SIZE > SUM_SIZE ? OPERAND_SIZE : SUM_SIZE];

void main() {
    for (uint i = THREAD; i < OPERAND_SIZE; i += THREADS) tile[i] = operands[i];
    barrier();
    Left a;
    Right b;
    coopMatLoad(a, tile, 0, PITCH, BY_ROWS);
    coopMatLoad(b, tile, COOPMAT_M * PITCH, PITCH, BY_COLUMNS);
    Sums sums = coopMatMulAdd(a, b, Sums(0));
    coopMatLoad(a, tile, (COOPMAT_M + COOPMAT_N) * PITCH, PITCH, BY_ROWS);
    coopMatLoad(b, tile, (2 * COOPMAT_M + COOPMAT_N) * PITCH, B_PITCH, B1_LAYOUT);
    sums = coopMatMulAdd(a, b, sums);
    barrier();
    coopMatStore(sums, tile, SUM_PITCH, SUM_PITCH, BY_ROWS);
    barrier();
#ifndef INTEGERS
    Sums factors;
    coopMatLoad(factors, tile, SUM_PITCH, SUM_PITCH, BY_ROWS);
    barrier();
    coopMatStore(sums * factors, tile, SUM_PITCH, SUM_PITCH, BY_ROWS);
    barrier();
#endif
    for (uint i = THREAD; i < COOPMAT_M * ROW_QUADS; i += THREADS) {
        results[i] = tile[(i / ROW_QUADS + 1) * SUM_PITCH + i % ROW_QUADS];
    }
}

/* variants
[probe_matrix]
defines = { COOPMAT = 1 }
axes.operands.float16 = { OPERAND = "float16_t" }
axes.operands.bfloat16 = { OPERAND = "bfloat16_t", BFLOAT16 = 1 }
axes.operands.int8 = { INTEGERS = 1 }
*/
