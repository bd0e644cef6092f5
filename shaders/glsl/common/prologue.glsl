// The prologue of a float kernel: fused elementwise ops that it applies to four values before its main work, such as to
// the elements of a matmul's left operand. Include this after common/epilogue.glsl.
//
// The prologue has the first PROLOGUE_STEPS steps, and the PROLOGUE_INPUTS slots after the kernel's own.

layout(constant_id = 93) const uint PROLOGUE_REGISTER = 0;  // of its result; zero if it changes nothing

#define IS_PROLOGUE_OPERAND(n) (uint(n - OWN_INPUTS) < PROLOGUE_INPUTS)

// Loads the prologue's operands for four values from `index` on. Unless `all`, those in COLUMN_OPERANDS are taken from
// `operands`, which must be those of the same columns.
EpilogueOperands fetch_prologue_operands(uint index, bool all, EpilogueOperands operands) {
#define FETCH_FOR_PROLOGUE(n) if (IS_PROLOGUE_OPERAND(n)) { \
        if (all || !BY_COLUMN(n)) operands.slots[n] = fetch##n(index, 4); \
    }
    EACH_INPUT(FETCH_FOR_PROLOGUE)
    return operands;
}

EpilogueOperands fetch_prologue_operands(uint index) {
    EpilogueOperands operands;
    return fetch_prologue_operands(index, true, operands);
}

#define TAKE_PROLOGUE_INPUT(n) if (IS_PROLOGUE_OPERAND(n)) r[FIRST_INPUT + n] = operands.slots[n][lane];

vec4 run_prologue(vec4 result, EpilogueOperands operands) {
#define RUN_IN_PROLOGUE(n) if (n < PROLOGUE_STEPS) RUN_STEP(STEP##n, r[FIRST_STEP + n])
    RUN_PROGRAM(TAKE_PROLOGUE_INPUT, RUN_IN_PROLOGUE, PROLOGUE_REGISTER)
    return result;
}
