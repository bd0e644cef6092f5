#version 450
// A fused elementwise program on any dtypes, with every function. One invocation makes one quad.

#include "common/prelude.glsl"

layout(binding = 0) uniform Params { uint total; TABLE; };

#include "common/buffers.glsl"
#include "common/steps.glsl"
#include "common/wide.glsl"
#include "common/casts.glsl"

uvec2 run_step(uint step, uvec2 a, uvec2 b, uvec2 c) {
    uint op = step_op(step), dtype = step_dtype(step);
    if (op == OP_WHERE) return a.x != 0 ? b : c;
    if (op > OP_BITCAST && !is_integer(dtype)) return apply_floating(op, dtype, a, b);
    uvec2 bits = op == OP_CAST ? convert(dtype, step_b(step), a)
               : op == OP_BITCAST ? encode(dtype, a) : apply_integer(op, dtype, a, b);
    return decode(op <= OP_BITCAST ? step_b(step) : is_predicate(op) ? BOOL : dtype, bits);
}

// Drivers that inline before they fold constants take time in proportion to the steps that a program could have.
#ifdef ONE_STEP
#define EACH_RUN_STEP(DO) DO(0)
#else
#define EACH_RUN_STEP EACH_STEP
#endif

// Four copies of a rare function would take long to compile and gain little.
#ifdef RARE_FUNCTIONS
#define LANE_LOOP [[dont_unroll]]
#else
#define LANE_LOOP [[unroll]]
#endif

void main() {
    uint index = (group_index() * THREADS + THREAD) * 4;
    if (index >= total) return;
    uint count = min(total - index, 4);
    uvec4 low = uvec4(0), high = uvec4(0);
    LANE_LOOP for (uint lane = 0; lane < 4; lane++) {
        uint element = index + min(lane, count - 1);
        uvec2 r[REGISTERS];
#define TAKE_INPUT(n) if (view_rank(VIEW##n) > 0) r[FIRST_INPUT + n] = LOAD(n, address(VIEW##n, element));
#define TAKE_SCALAR(n) r[FIRST_SCALAR + n] = scalar_bits(n);
#define RUN(n) if (STEP##n != 0) \
            r[FIRST_STEP + n] = run_step(STEP##n, r[step_a(STEP##n)], r[step_b(STEP##n)], r[step_c(STEP##n)]);
        EACH_INPUT(TAKE_INPUT)
        EACH_STEP(TAKE_SCALAR)
        EACH_RUN_STEP(RUN)
        uvec2 bits = encode_output(r[OUTPUT_REGISTER]);
        low = uvec4(low.yzw, bits.x);
        high = uvec4(high.yzw, bits.y);
    }
    store_quad_bits(index, count, low, high);
}
