// Shared by gemv.comp and gemv_coopmat.comp. A GEMV is a matmul with few rows, as in decoding, whose time goes into
// reading the weights. They compute A [rows, K] (slot 0) times B [K, columns] (slot 1). An optional prologue normalises
// A's rows, multiplies them by factors, and adds shifts.
//
// Layout: B holds floats, or the quantised values of packed_weights.glsl. The factors are in the slot after B and its
// scales, and the shifts lie `shift_offset` after them.
//
// Work: with ROW_BLOCKS, neighbouring workgroups compute the same columns for successive blocks of ROWS rows.

const uint RMS_NORM = 1, LAYER_NORM = 2;
layout(constant_id = 1) const uint ROWS = 1;
layout(constant_id = 3) const uint THREADS_K = 32;
layout(constant_id = 8) const uint NORM = 0;
layout(constant_id = 9) const uint FACTORS = 0;  // 1: multiply A by factors; 2: also add shifts
layout(constant_id = 13) const bool ROW_BLOCKS = false;  // there may be more than ROWS rows

layout(binding = 0) uniform Params {
    uint groups, rows, columns, size_k, a_row_pitch, b_pitch, scale_pitch, factor_pitch, shift_offset;
    float epsilon;
    COMMON_PARAMS;
};

#include "common/buffers.glsl"
#include "matmul/packed_weights.glsl"
#define OWN_INPUTS (2 + (PACKED ? 1 : 0) + (FACTORS != 0 ? 1 : 0))
#include "common/epilogue.glsl"
#include "common/team.glsl"

#if INPUTS == 3
#define OF_FACTORS(name, arguments) name##2 arguments
uint factors_start() { return address(VIEW2, 0); }
#else
#define OF_FACTORS(name, arguments) (PACKED ? name##3 arguments : name##2 arguments)
uint factors_start() { return address(PACKED ? VIEW3 : VIEW2, 0); }
#endif

uint block_row;

// Finds this workgroup's block of rows, and returns the number of its set of columns.
uint choose_columns() {
    uint blocks = ROW_BLOCKS ? (rows + ROWS - 1) / ROWS : 1;
    block_row = ROW_BLOCKS ? group_index() % blocks * ROWS : 0;
    return ROW_BLOCKS ? group_index() / blocks : group_index();
}

// Rows and columns past the end read earlier ones, and their results are dropped.
uint row_of(uint r) { return ROW_BLOCKS ? min(block_row + r, rows - 1) : r == 0 ? 0 : min(r, rows - 1); }
uint a_start(uint r) { return address(VIEW0, 0) + row_of(r) * a_row_pitch; }
