#version 450
// Depthwise convolution of 8-bit quantised values.
//
// Layout: see int8/operands.glsl. Here there is one batch, whose columns are the channels. B is [taps, channels], with
//         the channels padded to a multiple of four, followed by its column data.
// Work: one invocation computes four channels of PIXELS neighbouring pixels along the width. Those pixels share their
//       input loads, and the quantisation of what is loaded.

#include "common/prelude.glsl"
#define DEFER_MIN_MAX
#include "int8/operands.glsl"

layout(constant_id = 10) const uint PIXELS = 1;
layout(constant_id = 11) const uint WIDTH = 3;   // the window's width
layout(constant_id = 12) const uint HEIGHT = 3;  // the window's height
layout(constant_id = 13) const uint LINES = 3;   // the window's height times its depth
layout(constant_id = 14) const uint STRIDE = 1;  // the stride along the width
layout(constant_id = 15) const uint SPACING = 1; // the dilation along the width, which is 1 if PIXELS > 1

const uint SPAN = (PIXELS - 1) * STRIDE + WIDTH, LOADS = LINES * SPAN;
const bool PREFETCH = DYNAMIC && LOADS <= 32;  // issue the loads before computing A's range, so that the two overlap

// Loads four channels of one input pixel. Outside the input, it returns the stored form of zero.
uvec4 load_tap(Row row, uint line, uint along, uint count) {
    uvec3 tap = uvec3(along * SPACING, uvec2(line % HEIGHT, line / HEIGHT) * dilations.yz);
    bool inside = all(lessThan(row.corner + tap, space.xyz));
    uint at = mix(0u, row.start + offset_of(tap), inside);
    uvec4 four;
    [[unroll]] for (uint e = 0; e < 4; e++) {
        if (PIECE == 1) four[e] = bits0(at + min(e, count - 1) * a_pitch).x;
    }
    return mix(uvec4(zero_word()), PIECE == 1 ? pack_four(four) : quad_words0(at), bvec4(inside));
}

ivec4 signed_bytes(uint word) { return ivec4(uvec4(word) << uvec4(24, 16, 8, 0)) >> 24; }

// Returns four quantised values minus their zero point.
ivec4 centered(uvec4 four) {
    return DYNAMIC ? ivec4(quantize_rounded(uintBitsToFloat(four)) - floatBitsToUint(ROUNDING_BIAS))
                   : signed_bytes(signed_word(four)) - a_zero;
}

void main() {
    uint number = group_index() * THREADS + THREAD;
    uint quad = divide(number, tiles_n), first = divide(number, tiles_m) * PIXELS;
    uint pixel = number * widths.x + first, count = min(columns - quad * 4, 4);
    Row row = row_of(0, pixel);
    row.start += quad * 4 * a_pitch;
    ColumnData column_data = load_column_data(0, quad * 4);
    uint weights[LINES * WIDTH];
    [[unroll]] for (uint tap = 0; tap < LINES * WIDTH; tap++) {
        weights[tap] = words1[address(VIEW1, 0) / 4 + tap * tiles_n.x + quad];
    }
    uvec4 prefetched[LOADS];
    [[unroll]] for (uint i = 0; i < LOADS; i++) {
        if (PREFETCH) prefetched[i] = load_tap(row, i / SPAN, i % SPAN, count);
    }
    OutputQuad targets[PIXELS];
    EpilogueOperands operands[PIXELS];
    ivec4 sums[PIXELS];
    [[unroll]] for (uint p = 0; p < PIXELS; p++) {
        targets[p] = output_quad(0, mix(rows, pixel + p, first + p < widths.x), quad * 4);
        operands[p] = operands_at(targets[p]);
        sums[p] = ivec4(0);
    }
    init_quantization();

    [[unroll]] for (uint line = 0; line < LINES; line++) {
        ivec4 taps[SPAN];
        [[unroll]] for (uint i = 0; i < SPAN; i++) {
            taps[i] = centered(PREFETCH ? prefetched[line * SPAN + i] : load_tap(row, line, i, count));
        }
        [[unroll]] for (uint i = 0; i < WIDTH; i++) {
            ivec4 weight = signed_bytes(weights[line * WIDTH + i]) - column_data.zeros;
            [[unroll]] for (uint p = 0; p < PIXELS; p++) sums[p] += taps[p * STRIDE + i] * weight;
        }
    }
    [[unroll]] for (uint p = 0; p < PIXELS; p++) finish_sums(targets[p], sums[p], column_data, operands[p]);
    flush_min_max();
}

/* variants
[int8_depthwise]
axes.arithmetic = { dot = { SUBGROUPS = 1, DOT_PRODUCTS = 1 }, plain = {} }
axes.size = { small = { INPUTS = 3, STEPS = 4 }, large = { INPUTS = 7, STEPS = 16 } }
*/
