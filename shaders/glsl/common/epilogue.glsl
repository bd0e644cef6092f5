// Runs a fused float program on a quad of results and stores it. The kernel defines OWN_INPUTS, the number of
// slots that it reads itself; the program's operands take the rest.

#include "common/steps.glsl"
#include "common/float_math.glsl"

struct Operands { vec4 slots[INPUTS]; };

// This is apart from `finish` so that a kernel can start the loads before it has its result.
Operands fetch_operands(uint index, uint count) {
    Operands operands;
#define FETCH(n) operands.slots[n] = n >= OWN_INPUTS && view_rank(VIEW##n) > 0 ? fetch##n(index, count) : vec4(0);
    EACH_INPUT(FETCH)
    return operands;
}

float run_step(uint step, float a, float b, float c) {
    if (step_op(step) == OP_CAST) return decode_float(step_b(step), encode_float(step_b(step), a));
    if (view_saturates(OUTPUT_VIEW)) {
        // The result is rounded to 11 bits, so the last of 24 are not worth their instructions.
        if (step_op(step) == OP_DIVIDE) return a / b;
        if (step_op(step) == OP_ERF) return rough_error_function(a);
    }
    return apply_float(step_op(step), a, b, c);
}

void finish(uint index, uint count, vec4 result, Operands operands) {
    [[unroll]] for (uint lane = 0; lane < 4; lane++) {
        float r[REGISTERS];
        r[0] = result[lane];
#define TAKE_INPUT(n) r[FIRST_INPUT + n] = operands.slots[n][lane];
#define TAKE_SCALAR(n) r[FIRST_SCALAR + n] = uintBitsToFloat(scalar_bits(n).x);
#define RUN(n) if (STEP##n != 0) \
            r[FIRST_STEP + n] = run_step(STEP##n, r[step_a(STEP##n)], r[step_b(STEP##n)], r[step_c(STEP##n)]);
        EACH_INPUT(TAKE_INPUT)
        EACH_STEP(TAKE_SCALAR)
        EACH_STEP(RUN)
        result[lane] = r[OUTPUT_REGISTER];
    }
    store_floats(index, count, result);
}
