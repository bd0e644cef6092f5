#version 450
// Weighted gather, as in interpolation: each result row combines `taps` rows of a table, each times a weight, by the
// reduction OP. A tap whose index is outside the table is skipped.
//
// Layout: float table [outer, size, inner] (slot 0), int32 indices (slot 1) and weights (slot 2), both [made, taps]
//         -> [outer, made, inner].
// Work: one invocation for each quad of the result.

#include "common/prelude.glsl"

layout(constant_id = 1) const bool WHOLE_QUADS = false;  // `inner` is a multiple of four: a quad shares its taps
layout(constant_id = 2) const uint OP = 0;
layout(constant_id = 3) const uint FEW_TAPS = 0;  // the number of taps if the loop is to be unrolled, or zero

layout(binding = 0) uniform Params { uvec4 inner, made; uint size, taps, total; COMMON_PARAMS; };

#define OWN_INPUTS 3
#include "common/buffers.glsl"
#include "common/epilogue.glsl"

// Computes the result's element number `index`, or with WHOLE_QUADS the four elements from there on.
vec4 gather(uint index) {
    uint tap_count = FEW_TAPS > 0 ? FEW_TAPS : taps;
    uint column = divide(index, inner);
    uint first = divide(index, made) * tap_count;
    vec4 result = identity_element(OP);
    for (uint tap = 0; tap < tap_count; tap++) {
        uint row = bits1(address(VIEW1, first + tap)).x;
        // Long lists of taps are mostly padding, which is worth a branch. Short ones load from a clamped row
        // instead, so that all their loads can overlap.
        if (FEW_TAPS == 0 && row >= size) continue;
        uint source = (index * size + min(row, size - 1)) * inner.x + column;
        vec4 values = WHOLE_QUADS ? fetch0(source, 4) : vec4(element0(address(VIEW0, source)));
        vec4 combined = combine(OP, result, values * element2(address(VIEW2, first + tap)));
        result = row < size ? combined : result;
    }
    return result;
}

void main() {
    uint index = (group_index() * THREADS + THREAD) * 4;
    if (index >= total) return;
    uint count = min(total - index, 4);
    vec4 values;
    if (WHOLE_QUADS) {
        values = gather(index);
    } else {
        [[unroll]] for (uint lane = 0; lane < 4; lane++) values[lane] = gather(index + min(lane, count - 1)).x;
    }
    store_with_epilogue(index, count, values, fetch_operands(index, count));
}

/* variants
[weighted_gather]
axes.size = { small = { INPUTS = 3, STEPS = 4 }, large = { INPUTS = 7, STEPS = 16 } }
*/
