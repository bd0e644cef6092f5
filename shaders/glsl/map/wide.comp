#version 450
// Runs a fused elementwise program on any dtypes. Unlike map/float.comp, it supports every function.
//
// Layout: each operand and the output is a view of `total` elements.
// Work: one invocation for each quad.

#include "common/prelude.glsl"

layout(binding = 0) uniform Params { uint total; COMMON_PARAMS; };

#include "common/buffers.glsl"
#include "common/program.glsl"
#include "common/wide.glsl"
#include "common/casts.glsl"

// Drivers inline a function before they fold its constants. So the ops of a float program bypass `run_step`, and each
// step has only the call that its constant chooses.
#define IS_FLOAT_STEP(step) (step_dtype(step) <= BFLOAT16 ? step_op(step) - OP_ADD <= OP_LESS_EQUAL - OP_ADD : false)

uvec2 run_float_step(uint op, uvec2 a, uvec2 b) {
    float result = apply_float(op, uintBitsToFloat(a.x), uintBitsToFloat(b.x), 0.0);
    return is_predicate(op) ? wide_bool(result != 0.0) : wide_float(result);
}

uvec2 run_step(uint step, uvec2 a, uvec2 b, uvec2 c) {
    uint op = step_op(step), dtype = step_dtype(step);
    if (op >= OP_QUANTIZE) {
        vec3 operands = uintBitsToFloat(uvec3(a.x, b.x, c.x));
        return uvec2(floatBitsToUint(quantize_float(op, operands.x, operands.y, operands.z)), 0);
    }
    if (op > OP_BITCAST && !is_integer(dtype)) return apply_floating(op, dtype, a, b);
    uvec2 bits = op == OP_CAST ? convert(dtype, step_b(step), a)
               : op == OP_BITCAST ? encode(dtype, a) : apply_integer(op, dtype, a, b);
    return decode(op <= OP_BITCAST ? step_b(step) : is_predicate(op) ? BOOL : dtype, bits);
}

// Unrolling would make four copies of a long function, which would compile slowly and gain little.
#ifdef RARE_FUNCTIONS
#define LANE_LOOP [[dont_unroll]]
#else
#define LANE_LOOP [[unroll]]
#endif

// The stored bits of four elements of an input. They are read with one load if they are contiguous.
struct Quad { uvec4 low, high; };

#define DEFINE_FETCH(n) \
    Quad fetch_bits##n(uint index, uint count) { \
        Quad quad = Quad(uvec4(0), uvec4(0)); \
        uint bytes = dtype_bytes(view_dtype(VIEW##n)), lanes = view_mode(VIEW##n) == REPEATED ? 1 : 4; \
        if (view_mode(VIEW##n) == CONTIGUOUS && bytes < 8) { \
            quad.low = split_words(bytes, quad_words##n(address(VIEW##n, index))); \
        } else { \
            [[unroll]] for (uint lane = 0; lane < lanes; lane++) { \
                uvec2 bits = bits##n(address(VIEW##n, index + min(lane, count - 1))); \
                quad.low[lane] = bits.x; \
                quad.high[lane] = bits.y; \
            } \
        } \
        return lanes == 1 ? Quad(quad.low.xxxx, quad.high.xxxx) : quad; \
    }

uvec4 split_words(uint bytes, uvec4 words) {
    if (bytes == 2) words = words.xxyy >> uvec4(0, 16, 0, 16) & 0xffffu;
    if (bytes == 1) words = words.xxxx >> uvec4(0, 8, 16, 24) & 0xffu;
    return words;
}

EACH_INPUT(DEFINE_FETCH)

void main() {
    uint index = (group_index() * THREADS + THREAD) * 4;
    if (index >= total) return;
    uint count = min(total - index, 4);
    Quad inputs[INPUTS];
#define FETCH(n) if (view_rank(VIEW##n) > 0) inputs[n] = fetch_bits##n(index, count);
    EACH_INPUT(FETCH)
    uvec4 low = uvec4(0), high = uvec4(0);
    LANE_LOOP for (uint lane = 0; lane < 4; lane++) {
        uvec2 r[REGISTERS];
#define TAKE_INPUT(n) if (view_rank(VIEW##n) > 0) \
            r[FIRST_INPUT + n] = decode(view_dtype(VIEW##n), uvec2(inputs[n].low[lane], inputs[n].high[lane]));
#define TAKE_SCALAR(n) r[FIRST_SCALAR + n] = scalar_bits(n);
#define RUN(n) if (STEP##n != 0) { \
            uvec2 a = r[step_a(STEP##n)], b = r[step_b(STEP##n)], c = r[step_c(STEP##n)]; \
            if (step_op(STEP##n) == OP_WHERE) r[FIRST_STEP + n] = a.x != 0 ? b : c; \
            else if (IS_FLOAT_STEP(STEP##n)) r[FIRST_STEP + n] = run_float_step(step_op(STEP##n), a, b); \
            else r[FIRST_STEP + n] = run_step(STEP##n, a, b, c); \
        }
        EACH_INPUT(TAKE_INPUT)
        EACH_STEP(TAKE_SCALAR)
        EACH_STEP(RUN)
        uvec2 bits = encode_output(r[OUTPUT_REGISTER]);
        low = uvec4(low.yzw, bits.x);
        high = uvec4(high.yzw, bits.y);
    }
    store_quad_bits(index, count, low, high);
}

/* variants
[map_wide]
axes.library = { common = {}, casts = { ALL_CASTS = 1 }, rare = { ALL_CASTS = 1, RARE_FUNCTIONS = 1 } }
axes.size = { small = { INPUTS = 3, STEPS = 4 }, large = { INPUTS = 7, STEPS = 16 } }
axes.precision = { single = {}, double = { DOUBLES = 1 } }
*/
