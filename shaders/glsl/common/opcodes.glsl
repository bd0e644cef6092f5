// The opcodes of the elementwise functions. The numbers match OPCODES in vkinfer/kernels/base/encoding.py.

const uint OP_NONE = 0, OP_CAST = 1, OP_BITCAST = 2, OP_COPY = 3, OP_ADD = 4, OP_SUBTRACT = 5, OP_MULTIPLY = 6;
const uint OP_DIVIDE = 7, OP_MINIMUM = 8, OP_MAXIMUM = 9, OP_NEGATIVE = 10, OP_ABSOLUTE = 11, OP_SQRT = 12;
const uint OP_EXP = 13, OP_TANH = 14, OP_SIGMOID = 15, OP_ERF = 16, OP_EQUAL = 17, OP_LESS = 18, OP_LESS_EQUAL = 19;
const uint OP_WHERE = 20, OP_POWER = 21, OP_REMAINDER = 22, OP_FMOD = 23, OP_SIGN = 24, OP_FLOOR = 25, OP_CEIL = 26;
const uint OP_ROUND = 27, OP_LOG = 28, OP_LOG1P = 29, OP_EXPM1 = 30, OP_SIN = 31, OP_COS = 32, OP_TAN = 33;
const uint OP_ASIN = 34, OP_ACOS = 35, OP_ATAN = 36, OP_SINH = 37, OP_COSH = 38, OP_ASINH = 39, OP_ACOSH = 40;
const uint OP_ATANH = 41, OP_ISNAN = 42, OP_ISINF = 43, OP_AND = 44, OP_OR = 45, OP_XOR = 46, OP_NOT = 47;
const uint OP_SHIFT_LEFT = 48, OP_SHIFT_RIGHT = 49, OP_QUANTIZE = 50, OP_SNAP = 51;
