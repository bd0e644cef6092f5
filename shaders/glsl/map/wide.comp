#version 450
// A fused elementwise program on any dtypes, with every function. One invocation makes one quad.

#include "common/prelude.glsl"

layout(binding = 0) uniform Params { uint total; TABLE; };

#include "common/buffers.glsl"
#include "common/steps.glsl"
#include "common/wide.glsl"

uvec2 run_step(uint step, uvec2 a, uvec2 b, uvec2 c) {
    uint op = step_op(step), dtype = step_dtype(step);
    if (op == OP_WHERE) return a.x != 0 ? b : c;
    if (op == OP_CAST) return convert(dtype, step_b(step), a);
    if (op == OP_BITCAST) return decode(step_b(step), encode(dtype, a));
    return apply_wide(op, dtype, a, b);
}

void main() {
    uint index = (group_index() * THREADS + THREAD) * 4;
    if (index >= total) return;
    uint count = min(total - index, 4);
    uvec4 low, high;
    [[unroll]] for (uint lane = 0; lane < 4; lane++) {
        uint element = index + min(lane, count - 1);
        uvec2 r[REGISTERS];
#define TAKE_INPUT(n) if (view_rank(VIEW##n) > 0) r[FIRST_INPUT + n] = LOAD(n, address(VIEW##n, element));
#define TAKE_SCALAR(n) r[FIRST_SCALAR + n] = scalar_bits(n);
#define RUN(n) if (STEP##n != 0) \
            r[FIRST_STEP + n] = run_step(STEP##n, r[step_a(STEP##n)], r[step_b(STEP##n)], r[step_c(STEP##n)]);
        EACH_INPUT(TAKE_INPUT)
        EACH_STEP(TAKE_SCALAR)
        EACH_STEP(RUN)
        uvec2 bits = encode_output(r[OUTPUT_REGISTER]);
        low[lane] = bits.x;
        high[lane] = bits.y;
    }
    store_quad_bits(index, count, low, high);
}
