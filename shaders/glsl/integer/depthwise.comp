#version 450
// Depthwise convolution of 8-bit codes. See operands.glsl for the layout: here there is one batch, whose columns are
// the channels, and a line of B holds the TAPS weights of one of them.
//
// One invocation makes four channels of one pixel. It transposes four taps at a time, to have a word of each channel.

#include "common/prelude.glsl"
#include "integer/operands.glsl"

layout(constant_id = 10) const uint TAPS = 9;

uvec4 load_tap(Row row, uint tap, uint count) {
    if (PIECE > 1) return load_four(row, tap);
    uint at;
    uvec4 four = uvec4(padding());
    if (locate(row, tap, at)) {
        [[unroll]] for (uint e = 0; e < 4; e++) four[e] = bits0(at + min(e, count - 1) * a_pitch).x;
    }
    return joined(four);
}

void main() {
    start_codes();
    uint pixel = group_index() * THREADS + THREAD;
    uint column = divide(pixel, tiles_n) * 4;
    if (pixel >= rows) return;
    Row row = row_of(0, pixel);
    row.start += column * a_pitch;
    Notes own_notes = notes_of(0, column);
    Place place = place_of(0, pixel, column);
    Operands operands = operands_at(place);

    ivec4 sums = ivec4(0), row_sums = ivec4(0);
    uvec4 weights[4];
    [[unroll]] for (uint first = 0; first < TAPS; first += 4) {
        uvec4 taps = uvec4(0);
        [[unroll]] for (uint i = 0; i < 4; i++) {
            if (first % 16 == 0) weights[i] = b_chunk(line_of(0, column + i) * chunks + first / 16);
            if (first + i < TAPS) taps[i] = signed_word(load_tap(row, first + i, place.count));
        }
        [[unroll]] for (uint i = 0; i < 4; i++) {
            uvec4 placed = (taps >> 8 * i & 0xffu) << uvec4(0, 8, 16, 24);
            uint word = placed.x | placed.y | placed.z | placed.w;
            sums[i] += dot_bytes(word, weights[i][first / 4 % 4]);
            if (ASYMMETRIC) row_sums[i] += dot_bytes(word, ONES);
        }
    }
    finish_sums(place, sums, row_sums, TAPS, own_notes, operands);
}
