#version 450
// Depthwise convolution of 8-bit codes. See operands.glsl for the layout: here there is one batch, whose columns are
// the channels. B is [taps, whole quads of channels], before its notes.
//
// One invocation makes four channels of PIXELS neighbours in a line, which share the loads and their quantisation.

#include "common/prelude.glsl"
#define NOTES_AT_THE_END
#include "int8/operands.glsl"

layout(constant_id = 10) const uint PIXELS = 1;
layout(constant_id = 11) const uint WIDTH = 3;   // of the window, as are the next four
layout(constant_id = 12) const uint HEIGHT = 3;
layout(constant_id = 13) const uint LINES = 3;   // its height times its depth
layout(constant_id = 14) const uint STRIDE = 1;  // along a line
layout(constant_id = 15) const uint SPACING = 1; // its dilation along a line, which is 1 for several pixels

const uint SPAN = (PIXELS - 1) * STRIDE + WIDTH, LOADS = LINES * SPAN;
const bool EARLY = DYNAMIC && LOADS <= 32;  // the loads are on their way while the range is found

// The words of a quad. Outside the input they stand for zeros.
uvec4 load_tap(Row row, uint line, uint along, uint count) {
    uvec3 tap = uvec3(along * SPACING, uvec2(line % HEIGHT, line / HEIGHT) * dilations.yz);
    bool inside = all(lessThan(row.corner + tap, space.xyz));
    uint at = mix(0u, row.start + offset_of(tap), inside);
    uvec4 four;
    [[unroll]] for (uint e = 0; e < 4; e++) {
        if (PIECE == 1) four[e] = bits0(at + min(e, count - 1) * a_pitch).x;
    }
    return mix(uvec4(padding()), PIECE == 1 ? joined(four) : quad_words0(at), bvec4(inside));
}

ivec4 signed_bytes(uint word) { return ivec4(uvec4(word) << uvec4(24, 16, 8, 0)) >> 24; }

ivec4 centered(uvec4 four) {
    return DYNAMIC ? ivec4(rounded_steps(uintBitsToFloat(four)) - floatBitsToUint(ROUNDER))
                   : signed_bytes(signed_word(four)) - a_zero;
}

void main() {
    uint number = group_index() * THREADS + THREAD;
    uint quad = divide(number, tiles_n), first = divide(number, tiles_m) * PIXELS;
    uint pixel = number * widths.x + first, count = min(columns - quad * 4, 4);
    Row row = row_of(0, pixel);
    row.start += quad * 4 * a_pitch;
    Notes own_notes = notes_of(0, quad * 4);
    uint weights[LINES * WIDTH];
    [[unroll]] for (uint tap = 0; tap < LINES * WIDTH; tap++) {
        weights[tap] = words1[address(VIEW1, 0) / 4 + tap * tiles_n.x + quad];
    }
    uvec4 early[LOADS];
    [[unroll]] for (uint i = 0; i < LOADS; i++) {
        if (EARLY) early[i] = load_tap(row, i / SPAN, i % SPAN, count);
    }
    Place places[PIXELS];
    Operands operands[PIXELS];
    ivec4 sums[PIXELS];
    [[unroll]] for (uint p = 0; p < PIXELS; p++) {
        places[p] = place_of(0, mix(rows, pixel + p, first + p < widths.x), quad * 4);
        operands[p] = operands_at(places[p]);
        sums[p] = ivec4(0);
    }
    start_codes();

    [[unroll]] for (uint line = 0; line < LINES; line++) {
        ivec4 taps[SPAN];
        [[unroll]] for (uint i = 0; i < SPAN; i++) {
            taps[i] = centered(EARLY ? early[line * SPAN + i] : load_tap(row, line, i, count));
        }
        [[unroll]] for (uint i = 0; i < WIDTH; i++) {
            ivec4 weight = signed_bytes(weights[line * WIDTH + i]) - own_notes.zeros;
            [[unroll]] for (uint p = 0; p < PIXELS; p++) sums[p] += taps[p * STRIDE + i] * weight;
        }
    }
    [[unroll]] for (uint p = 0; p < PIXELS; p++) finish_sums(places[p], sums[p], own_notes, operands[p]);
    publish_extremes();
}

/* variants
[int8_depthwise]
axes.arithmetic = { dot = { SUBGROUPS = 1, DOT_PRODUCTS = 1 }, plain = {} }
axes.size = { small = { INPUTS = 3, STEPS = 4 }, large = { INPUTS = 7, STEPS = 16 } }
*/
