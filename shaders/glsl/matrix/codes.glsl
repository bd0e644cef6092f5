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

// Four codes less the middle one, from number 4 * quad on. Converting integers is slow. So a code stays where it is,
// as part of the significand of a float whose exponent makes its lowest bit worth one.
vec4 centred_codes(uvec4 words, uint quad) {
    vec4 codes;
    [[unroll]] for (uint lane = 0; lane < 4; lane++) {
        uint bit = (quad * 4 + lane) * BITS, shift = bit % 16, power = (150 - shift) << 23;
        uint field = (words[bit / 32] >> (bit & 16)) & (((1u << BITS) - 1) << shift);
        precise float code = uintBitsToFloat(field | power) - (uintBitsToFloat(power) + float((1u << BITS) / 2));
        codes[lane] = code;
    }
    return codes;
}

vec4 dequantised(uvec4 words, uint quad, vec2 scale) {
    vec4 codes = centred_codes(words, quad);
    return (ZEROS ? codes - scale.y : codes) * scale.x;
}
