// Weights as codes of a few bits (slot 1), packed along the depth from the lowest bits up. Each BLOCK of a column has
// a scale (slot 2), and with ZEROS an offset after it. See PackedMatMul in vkinfer/ops/packed.py.

layout(constant_id = 20) const uint BITS = 0;   // zero if the weights are floats
layout(constant_id = 21) const uint BLOCK = 0;  // zero if a column is one block
layout(constant_id = 22) const bool ZEROS = false;

const bool PACKED = BITS != 0;

// Where in its column the scale for depth `k` lies.
uint scale_offset(uint k) { return BLOCK == 0 ? 0 : k / (BLOCK == 0 ? 1 : BLOCK) * (ZEROS ? 2 : 1); }

// A scale stays encoded until it is used: decoding it at once would wait for the load.
uvec2 scale_words(uint at) {
    if (BYTES2 == 4) return ZEROS ? pairs2[at / 2] : uvec2(words2[at], 0);
    return uvec2(words2[at / 2], ZEROS ? 0 : at % 2 * 16);
}

// The scale, and the offset of the zero point from the middle code.
vec2 scale_and_offset(uvec2 words) {
    if (BYTES2 == 4) return uintBitsToFloat(words);
    if (ZEROS) return vec2(decode_float(DTYPE2, words.x), decode_float(DTYPE2, words.x >> 16));
    return vec2(decode_float(DTYPE2, words.x >> words.y), 0);
}

// A constant that no driver knows. An instruction has room for one literal, so masking a word and setting bits in it
// take a single one only if those bits come from a register.
uint in_register(uint bits) { return bits + table[view_start(OUTPUT_VIEW)].y; }

// Four codes less the middle one, from number 4 * quad on. Converting integers is slow. So a code stays where it is,
// as part of the significand of a float whose exponent makes its lowest bit worth one.
vec4 centred_codes(uvec4 words, uint quad) {
    vec4 codes;
    [[unroll]] for (uint lane = 0; lane < 4; lane++) {
        uint bit = (quad * 4 + lane) * BITS, shift = bit % 16, power = (150 - shift) << 23;
        uint field = (words[bit / 32] >> (bit & 16)) & (((1u << BITS) - 1) << shift);
        precise float code = uintBitsToFloat(field | in_register(power)) - (uintBitsToFloat(power) + float((1u << BITS) / 2));
        codes[lane] = code;
    }
    return codes;
}

vec4 dequantised(uvec4 words, uint quad, vec2 scale) {
    vec4 codes = centred_codes(words, quad);
    return (ZEROS ? codes - scale.y : codes) * scale.x;
}

#ifdef MATRIX_UNITS
// With float16 scales, eight codes are dequantised two at a time, in pairs that lie 16 bits apart. That shuffles them.
const bool IN_PAIRS = PACKED && DTYPE2 == FLOAT16;

// Gives eight float16 of the other operand the same order.
uvec4 in_pairs_order(uvec4 halves) {
    if (!IN_PAIRS) return halves;
    uvec2 first = BITS == 8 ? halves.xz : halves.xy, second = BITS == 8 ? halves.yw : halves.zw;
    return uvec4(first & 0xffffu | second << 16, first >> 16 | second & 0xffff0000u).xzyw;
}

// Eight weights as float16, from the codes that open `words`.
uvec4 dequantised_halves(uvec2 words, uvec2 scale) {
    if (!IN_PAIRS) {
        vec2 wide = scale_and_offset(scale);
        return uvec4(pack_halves(dequantised(words.xyxy, 0, wide)), pack_halves(dequantised(words.xyxy, 1, wide)));
    }
    if (BITS == 2) words.x = words.x & 0xffu | (words.x & 0xff00u) << 8;
    f16vec2 own = unpackFloat2x16(ZEROS ? scale.x : scale.x >> scale.y);
    uvec4 halves;
    [[unroll]] for (uint pair = 0; pair < 4; pair++) {
        uint bit = pair * BITS % 16, shift = bit % 8, power = (25 - shift) << 10;
        uint field = (words[pair * BITS / 16] >> (bit & 8)) & (((1u << BITS) - 1) * 0x10001u << shift);
        uint middle = power | (1u << BITS) / 2 << shift;
        precise f16vec2 codes = unpackFloat2x16(field | in_register(power * 0x10001u)) - unpackFloat2x16(middle * 0x10001u);
        halves[pair] = packFloat2x16((ZEROS ? codes - own.y : codes) * own.x);
    }
    return halves;
}
#endif
