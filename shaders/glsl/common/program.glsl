// The encoding of a fused elementwise program. It has up to STEPS (4 or 16) steps. A step is one elementwise op, packed
// into a specialisation constant as an opcode, a dtype and three operand registers. Macros unroll the steps, and the
// driver folds the constants into straight-line code. vkinfer/kernels/base/encoding.py writes them.
//
// Registers:
//   0          the kernel's own result
//   1 to 7     the input slots
//   8 to 23    the results of the steps
//   24 to 39   scalar operands, which are stored at the start of `table`, two in each entry

const uint FIRST_INPUT = 1, FIRST_STEP = 8, FIRST_SCALAR = 24, REGISTERS = 40;

#define step_op(step) ((step) & 255u)
#define step_dtype(step) (((step) >> 8) & 31u)  // of the operands
#define step_a(step) (((step) >> 13) & 63u)
#define step_b(step) (((step) >> 19) & 63u)  // a cast keeps its target dtype here
#define step_c(step) (((step) >> 25) & 63u)

#define scalar_bits(n) uvec2(table[n / 2][n % 2 * 2], table[n / 2][n % 2 * 2 + 1])

#if STEPS == 4
#define EACH_STEP(DO) DO(0) DO(1) DO(2) DO(3)
#else
#define EACH_STEP(DO) DO(0) DO(1) DO(2) DO(3) DO(4) DO(5) DO(6) DO(7) \
                      DO(8) DO(9) DO(10) DO(11) DO(12) DO(13) DO(14) DO(15)
#endif

layout(constant_id = 110) const uint OUTPUT_REGISTER = 0;
#define DECLARE_STEP(n) layout(constant_id = 120 + n) const uint STEP##n = 0;
EACH_STEP(DECLARE_STEP)
