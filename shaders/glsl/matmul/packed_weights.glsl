// Decodes block-quantised weights. Slot 1 holds unsigned values of BITS bits, packed along K from the lowest bits up.
// Slot 2 holds a scale for each BLOCK values of a column and, with ZERO_POINTS, an offset after each scale. A weight is
// (value - 2^(BITS - 1) - offset) * scale. See PackedMatMul in vkinfer/ops/packed.py.
//
// With a SUPERBLOCK the scales are quantised. ZERO_POINTS then stands for minima: a weight is value * scale - minimum.

layout(constant_id = 20) const uint BITS = 0;  // zero if the weights are floats
layout(constant_id = 21) const uint BLOCK = 0;  // zero if a column is one block
layout(constant_id = 22) const bool ZERO_POINTS = false;
layout(constant_id = 23) const uint SUPERBLOCK = 0;  // zero if the scales are floats

const bool PACKED = BITS != 0, MINIMA = SUPERBLOCK != 0 && ZERO_POINTS;
const uint MIDDLE = MINIMA ? 0 : (1u << BITS) / 2;  // what is subtracted from every value

#include "matmul/packed_fields.glsl"

// Loads 4, 8 or 16 values that straddle words, from element `k` on, of the column that starts at word `start`.
uvec4 load_stream(uint start, uint k, uint count) {
    uvec3 at = start + stream_places(k, count);
    return aligned_stream(uvec3(words1[at.x], words1[at.y], count > 8 ? words1[at.z] : 0), k, count);
}

// The offset, within a column's scales, of the scale for element `k`.
uint scale_offset(uint k) { return BLOCK == 0 ? 0 : k / (BLOCK == 0 ? 1 : BLOCK) * (ZERO_POINTS ? 2 : 1); }

// Loads a scale but leaves it encoded, because decoding it at once would stall on the load.
uvec2 scale_words(uint at) {
    if (BYTES2 == 4) return ZERO_POINTS ? pairs2[at / 2] : uvec2(words2[at], 0);
    return uvec2(words2[at / 2], ZERO_POINTS ? 0 : at % 2 * 16);
}

// Loads the scale for element `k` of the column whose scales begin at `start`.
uvec2 load_scale(uint start, uint k) {
    if (SUPERBLOCK == 0) return scale_words(start + scale_offset(k));
    uvec3 places = superblock_places(k);
    return uvec2(words2[start + places.x], words2[start + places.y] >> places.z);
}

// Decodes the scale, and then the minimum or the offset of the zero point from 2^(BITS - 1).
vec2 scale_and_offset(uvec2 words) {
    if (SUPERBLOCK != 0) return superblock_scale(words);
    if (BYTES2 == 4) return uintBitsToFloat(words);
    if (ZERO_POINTS) return vec2(decode_float(DTYPE2, words.x), decode_float(DTYPE2, words.x >> 16));
    return vec2(decode_float(DTYPE2, words.x >> words.y), 0);
}

// Returns `bits` plus a zero from the parameters, which the driver cannot fold, so that the value stays in a register.
// An instruction has room for only one literal, so (word & mask) | bits is one instruction only in that case.
uint in_register(uint bits) { return bits + table[view_start(OUTPUT_VIEW)].y; }

// Returns four quantised values, from index 4 * quad on, each minus MIDDLE. Converting integers to floats is
// slow. So each value is masked in place into the significand of a float whose exponent makes the value's lowest bit
// worth one, and that power of two is then subtracted.
vec4 centred_values(uvec4 words, uint quad) {
    vec4 centred;
    [[unroll]] for (uint lane = 0; lane < 4; lane++) {
        uint bit = (quad * 4 + lane) * BITS, shift = bit % 16, power = (150 - shift) << 23;
        uint field = (STRADDLES ? stream_window(words, bit) : words[bit / 32] >> (bit & 16))
            & (((1u << BITS) - 1) << shift);
        precise float value = uintBitsToFloat(field | in_register(power))
            - (uintBitsToFloat(power) + float(MIDDLE));
        centred[lane] = value;
    }
    return centred;
}

vec4 dequantize_quad(uvec4 words, uint quad, vec2 scale) {
    vec4 centred = centred_values(words, quad);
    if (MINIMA) return centred * scale.x - scale.y;
    return (ZERO_POINTS ? centred - scale.y : centred) * scale.x;
}

// Loads and dequantises the four weights from element `k` on, of the column whose bytes and scales begin at these.
vec4 load_weight_quad(uint start, uint scale_start, uint k) {
    uint at = start + k * BITS / 8;
    uvec4 values = STRADDLES ? load_stream(start / 4, k, 4) : uvec4(words1[at / 4] >> at % 4 * 8);
    return dequantize_quad(values, 0, scale_and_offset(load_scale(scale_start, k)));
}

#if defined(COOPMAT) || defined(PACKED_HALVES)
// With float16 or quantised scales, eight values are dequantised two at a time, in pairs that lie 16 bits apart, or are
// moved there. That permutes them along K.
const bool HALF_SCALES = DTYPE2 == FLOAT16 || SUPERBLOCK != 0, IN_PAIRS = PACKED && HALF_SCALES;

// Applies the same permutation to eight float16 of A.
uvec4 in_pairs_order(uvec4 halves) {
    if (!IN_PAIRS) return halves;
    uvec2 first = BITS == 8 ? halves.xz : halves.xy, second = BITS == 8 ? halves.yw : halves.zw;
    return uvec4(first & 0xffffu | second << 16, first >> 16 | second & 0xffff0000u).xzyw;
}

// Returns `superblock_scale` as float16. Its bytes become floats as the values do below, which needs no conversion.
f16vec2 superblock_halves(uvec2 words) {
    uint bytes = MINIMA ? words.y & 0xffu | (words.y & 0xff00u) << 8 : (words.y & 0xffu) ^ 0x80u;
    const uint POWER = 0x64006400u;  // 1024, twice
    precise f16vec2 factors = unpackFloat2x16(bytes | POWER) - unpackFloat2x16(MINIMA ? POWER : POWER | 0x80u);
    return factors * unpackFloat2x16(words.x);
}

// Returns eight weights as float16, from the quantised values in the lowest bits of `words`.
uvec4 dequantize_halves(uvec2 words, uvec2 scale) {
    if (!IN_PAIRS) {
        vec2 wide = scale_and_offset(scale);
        return uvec4(pack_halves(dequantize_quad(words.xyxy, 0, wide)),
            pack_halves(dequantize_quad(words.xyxy, 1, wide)));
    }
    if (BITS == 2) words.x = words.x & 0xffu | (words.x & 0xff00u) << 8;
    if (STRADDLES) {  // Each word gets two values of the first four, and the same two of the last four.
        uint last = words.x >> 4 * BITS | words.y << 32 - 4 * BITS;
        words = uvec2(words.x & 0xffffu | last << 16, words.x >> 8 & 0xffffu | last << 8 & 0xffff0000u);
    }
    f16vec2 own = unpackFloat2x16(ZERO_POINTS ? scale.x : scale.x >> scale.y);
    if (SUPERBLOCK != 0) own = superblock_halves(scale);
    uvec4 halves;
    [[unroll]] for (uint pair = 0; pair < 4; pair++) {
        // A value may stay where it is, if that is within the ten bits of a significand.
        uint word = STRADDLES ? pair / 2 : pair * BITS / 16;
        uint bit = STRADDLES ? pair * BITS - word * 8 : pair * BITS % 16;
        uint shift = bit % 8 + BITS <= 10 ? bit % 8 : 0, power = (25 - shift) << 10;
        uint field = (words[word] >> bit - shift) & (((1u << BITS) - 1) * 0x10001u << shift);
        uint middle = power | MIDDLE << shift;
        precise f16vec2 centred = unpackFloat2x16(field | in_register(power * 0x10001u))
            - unpackFloat2x16(middle * 0x10001u);
        halves[pair] = packFloat2x16(
            MINIMA ? fma(centred, own.xx, -own.yy) : (ZERO_POINTS ? centred - own.y : centred) * own.x);
    }
    return halves;
}
#endif
