// The output buffer and its view.

layout(binding = 1) buffer OutputWords { uint output_words[]; };
layout(binding = 1) writeonly buffer OutputPairs { uvec2 output_pairs[]; };
layout(binding = 1) writeonly buffer OutputQuads { uvec4 output_quads[]; };

const uint OUTPUT_DTYPE = view_dtype(OUTPUT_VIEW), OUTPUT_BYTES = dtype_bytes(OUTPUT_DTYPE);

// Stores one element. One that is narrower than a word shares it with other invocations, hence the atomics.
void store_bits(uint at, uvec2 bits) {
    if (OUTPUT_BYTES == 8) {
        output_pairs[at] = bits;
    } else if (OUTPUT_BYTES == 4) {
        output_words[at] = bits.x;
    } else {
        uint per_word = 4 / OUTPUT_BYTES;
        uint shift = at % per_word * OUTPUT_BYTES * 8;
        uint mask = (OUTPUT_BYTES == 2 ? 0xffffu : 0xffu) << shift;
        atomicAnd(output_words[at / per_word], ~mask);
        atomicOr(output_words[at / per_word], (bits.x << shift) & mask);
    }
}

// Stores the view's `count` elements from `index` on. `high` matters only for 64-bit types.
void store_quad_bits(uint index, uint count, uvec4 low, uvec4 high) {
    if (view_mode(OUTPUT_VIEW) != CONTIGUOUS || OUTPUT_BYTES == 8) {
        [[unroll]] for (uint lane = 0; lane < 4; lane++) {
            if (lane < count) store_bits(address(OUTPUT_VIEW, index + lane), uvec2(low[lane], high[lane]));
        }
        return;
    }
    uint at = address(OUTPUT_VIEW, index) / 4;
    if (OUTPUT_BYTES == 4) {
        output_quads[at] = low;
    } else if (OUTPUT_BYTES == 2) {
        output_pairs[at] = (low.xz & 0xffffu) | (low.yw << 16);
    } else {
        uvec4 placed = (low & 0xffu) << uvec4(0, 8, 16, 24);
        output_words[at] = placed.x | placed.y | placed.z | placed.w;
    }
}

const uvec2 NO_REACH = uvec2(0, 0x80000000u);

// The bits of the greatest and of the least of `count` floats and zero. Both grow with their distance from zero.
uvec2 reach_bits(vec4 values, uint count) {
    ivec4 bits = floatBitsToInt(mix(vec4(0), values, lessThan(uvec4(0, 1, 2, 3), uvec4(count))));
    int high = max(max(max(bits.x, bits.y), max(bits.z, bits.w)), 0);
    return uvec2(high, max(max(max(uint(bits.x), uint(bits.y)), max(uint(bits.z), uint(bits.w))), NO_REACH.y));
}

// Raises one of the pairs of extremes that follow the output. See vkinfer/compiler/codegen/min_max.py.
void note_reach(uint pair, uvec2 reach) {
    uint at = table[view_start(OUTPUT_VIEW)].z + pair % 256;
    atomicMax(output_words[at], reach.x);
    if (reach.y != NO_REACH.y) atomicMax(output_words[at + 256], reach.y);
}

#ifdef NOTES_AT_THE_END
uvec2 own_reach = NO_REACH;
#define NOTE(pair, reach) own_reach = max(own_reach, reach)
#else
#define NOTE note_reach
#endif

// The device's own rounding to float16 saves the 15 instructions of half_bits. It serves on matrix units, and where
// the results stand for float32. (glslang makes invalid SPIR-V of `&&` in such a constant.)
#ifdef MATRIX_UNITS
const bool NATIVE_HALVES = view_mode(OUTPUT_VIEW) == CONTIGUOUS ? OUTPUT_DTYPE == FLOAT16 : false;
#else
const bool NATIVE_HALVES = view_mode(OUTPUT_VIEW) == CONTIGUOUS ? view_is_narrowed(OUTPUT_VIEW) : false;
#endif

vec4 noted_and_watched(uint index, uint count, vec4 values) {
    if (view_notes_extremes(OUTPUT_VIEW)) NOTE(index / 4, reach_bits(values, count));
    return view_is_narrowed(OUTPUT_VIEW) ? watch_range(values, count, IN_STORE) : values;
}

void store_floats(uint index, uint count, vec4 values) {
    values = noted_and_watched(index, count, values);
    if (NATIVE_HALVES) {
        output_pairs[address(OUTPUT_VIEW, index) / 4] = pack_halves(values);
        return;
    }
    uvec4 bits = floatBitsToUint(values);
    if (OUTPUT_DTYPE != FLOAT32) {
        [[unroll]] for (uint lane = 0; lane < 4; lane++) bits[lane] = encode_float(OUTPUT_DTYPE, values[lane]);
    }
    store_quad_bits(index, count, bits, uvec4(0));
}

// Stores two quads that make an aligned run of NATIVE_HALVES.
void store_chunk(uint index, vec4 low, vec4 high) {
    uvec2 first = pack_halves(noted_and_watched(index, 4, low));
    uvec2 second = pack_halves(noted_and_watched(index + 4, 4, high));
    output_quads[address(OUTPUT_VIEW, index) / 8] = uvec4(first, second);
}
