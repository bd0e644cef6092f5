// Declares one input buffer, its view, and the functions that read it. common/buffers.glsl includes this once for each
// SLOT, and the slot's number ends every name: slot 0 has VIEW0, words0, bits0, element0, fetch0 and so on.
// A parameter named `at` is an element's address in the buffer, and one named `index` is its index in the view.

layout(constant_id = 101 + SLOT) const uint NAMED(VIEW) = 0;
layout(binding = 2 + SLOT) restrict readonly buffer NAMED(Words) { uint NAMED(words)[]; };
layout(binding = 2 + SLOT) restrict readonly buffer NAMED(Pairs) { uvec2 NAMED(pairs)[]; };
layout(binding = 2 + SLOT) restrict readonly buffer NAMED(Quads) { uvec4 NAMED(quads)[]; };

const uint NAMED(DTYPE) = view_dtype(NAMED(VIEW)), NAMED(BYTES) = dtype_bytes(NAMED(DTYPE));

// Returns the stored bits of one element, zero-extended.
uvec2 NAMED(bits)(uint at) {
    if (NAMED(BYTES) == 8) return NAMED(pairs)[at];
    if (NAMED(BYTES) == 4) return uvec2(NAMED(words)[at], 0);
    uint per_word = 4 / NAMED(BYTES), width = NAMED(BYTES) * 8;
    return uvec2(bitfieldExtract(NAMED(words)[at / per_word], int(at % per_word * width), int(width)), 0);
}

// Returns one element as a float.
float NAMED(element)(uint at) {
    if (NAMED(DTYPE) == FLOAT32) return uintBitsToFloat(NAMED(words)[at]);
    return decode_float(NAMED(DTYPE), NAMED(bits)(at).x);
}

// Returns the words that hold the four elements from `at` on. `at` must be a multiple of four.
uvec4 NAMED(quad_words)(uint at) {
    if (NAMED(BYTES) == 4) return NAMED(quads)[at / 4];
    if (NAMED(BYTES) == 2) return uvec4(NAMED(pairs)[at / 4], 0, 0);
    return uvec4(NAMED(words)[at / 4], 0, 0, 0);
}

vec4 NAMED(quad)(uint at) {
    if (NAMED(DTYPE) == FLOAT32) return uintBitsToFloat(NAMED(quads)[at / 4]);
    return decode_quad(NAMED(DTYPE), NAMED(quad_words)(at));
}

// Returns `count` elements of the view, from `index` on, as floats. The components past `count` are undefined.
vec4 NAMED(fetch)(uint index, uint count) {
    if (view_mode(NAMED(VIEW)) == CONTIGUOUS) return NAMED(quad)(address(NAMED(VIEW), index));
    if (view_mode(NAMED(VIEW)) == REPEATED) return vec4(NAMED(element)(address(NAMED(VIEW), index)));
    vec4 values;
    [[unroll]] for (uint lane = 0; lane < 4; lane++) {
        values[lane] = NAMED(element)(address(NAMED(VIEW), index + min(lane, count - 1)));
    }
    return values;
}

#undef SLOT
