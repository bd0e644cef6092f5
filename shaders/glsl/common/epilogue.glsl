// The epilogue of a float kernel: applies the fused elementwise ops to four results, and stores them.
//
// The kernel defines OWN_INPUTS, the number of input slots that it reads itself. The later slots hold the epilogue's
// operands, such as a bias. For each quad of results, the kernel calls `fetch_operands` and then `store_with_epilogue`.

#include "common/program.glsl"
#include "common/float_math.glsl"

// The first steps and the first of those slots may belong to a prologue; see common/prologue.glsl.
layout(constant_id = 94) const uint PROLOGUE_STEPS = 0;
layout(constant_id = 95) const uint PROLOGUE_INPUTS = 0;

#define IS_OPERAND(n) (n >= OWN_INPUTS + PROLOGUE_INPUTS && view_rank(VIEW##n) > 0)

// A kernel that has two results for each of the output's defines this, and passes the second as the operand in slot 0.
#ifndef SECOND_RESULT
#define SECOND_RESULT false
#endif

struct EpilogueOperands { vec4 slots[INPUTS]; };

// Loads the epilogue's operands for `count` results from `index` on. This is separate from `store_with_epilogue` so
// that a kernel can start the loads before it has computed those results.
EpilogueOperands fetch_operands(uint index, uint count) {
    EpilogueOperands operands;
#define FETCH(n) if (IS_OPERAND(n)) operands.slots[n] = fetch##n(index, count);
    EACH_INPUT(FETCH)
    return operands;
}

// A bit for each slot whose operand is the same in all rows of the result, such as a bias. A kernel that sets this
// fetches those operands once, at any index in its column, and the others for each row.
layout(constant_id = 96) const uint COLUMN_OPERANDS = 0;
#define BY_COLUMN(n) ((COLUMN_OPERANDS >> n & 1) != 0)

EpilogueOperands fetch_column_operands(uint index, uint count) {
    EpilogueOperands operands;
#define FETCH_FOR_COLUMN(n) if (IS_OPERAND(n)) { if (BY_COLUMN(n)) operands.slots[n] = fetch##n(index, count); }
    EACH_INPUT(FETCH_FOR_COLUMN)
    return operands;
}

EpilogueOperands fetch_row_operands(uint index, uint count, EpilogueOperands operands) {
#define FETCH_FOR_ROW(n) if (IS_OPERAND(n)) { if (!BY_COLUMN(n)) operands.slots[n] = fetch##n(index, count); }
    EACH_INPUT(FETCH_FOR_ROW)
    return operands;
}

// A result that is stored as float16 keeps 11 bits, so division and erf may use cheaper, less accurate forms.
const bool FAST_MATH = view_is_narrowed(OUTPUT_VIEW);

#define RUN_STEP(step, result) { \
        float a = r[step_a(step)], b = r[step_b(step)]; \
        if (step_op(step) == OP_ADD) result = a + b; \
        else if (step_op(step) == OP_MULTIPLY) result = a * b; \
        else if (step_op(step) == OP_MAXIMUM) result = max_with_nan(a, b); \
        else if (step_op(step) == OP_CAST) result = decode_float(step_b(step), encode_float(step_b(step), a)); \
        else if (step_op(step) >= OP_QUANTIZE) result = quantize_float(step_op(step), a, b, r[step_c(step)]); \
        else if (step_op(step) == OP_DIVIDE && FAST_MATH) result = a / opaque(b); \
        else if (step_op(step) == OP_ERF && FAST_MATH) result = fast_error_function(a); \
        else result = apply_float(step_op(step), a, b, r[step_c(step)]); \
    }

// Replaces `result` by register `last`, after the inputs and the steps that the two macros choose.
#define TAKE_SCALAR(n) r[FIRST_SCALAR + n] = uintBitsToFloat(scalar_bits(n).x);
#define RUN_PROGRAM(TAKE, RUN, last) [[unroll]] for (uint lane = 0; lane < 4; lane++) { \
        float r[REGISTERS]; \
        r[0] = result[lane]; \
        EACH_INPUT(TAKE) \
        EACH_STEP(TAKE_SCALAR) \
        EACH_STEP(RUN) \
        result[lane] = r[last]; \
    }

vec4 run_epilogue(vec4 result, EpilogueOperands operands) {
#define TAKE_INPUT(n) if (n == 0 ? SECOND_RESULT : false) r[FIRST_INPUT] = operands.slots[0][lane]; \
        if (IS_OPERAND(n)) r[FIRST_INPUT + n] = operands.slots[n][lane];
#define RUN_IN_EPILOGUE(n) if ((n < PROLOGUE_STEPS ? 0 : STEP##n) != 0) RUN_STEP(STEP##n, r[FIRST_STEP + n])
    RUN_PROGRAM(TAKE_INPUT, RUN_IN_EPILOGUE, OUTPUT_REGISTER)
    return result;
}

void store_with_epilogue(uint index, uint count, vec4 result, EpilogueOperands operands) {
    store_floats(index, count, run_epilogue(result, operands));
}
