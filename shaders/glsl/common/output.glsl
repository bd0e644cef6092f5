// Declares the output buffer, and the functions that store to it through OUTPUT_VIEW.

layout(binding = 1) buffer OutputWords { uint output_words[]; };
layout(binding = 1) writeonly buffer OutputPairs { uvec2 output_pairs[]; };
layout(binding = 1) writeonly buffer OutputQuads { uvec4 output_quads[]; };

const uint OUTPUT_DTYPE = view_dtype(OUTPUT_VIEW), OUTPUT_BYTES = dtype_bytes(OUTPUT_DTYPE);

// Stores one element at address `at`. An element narrower than 32 bits shares its word with elements that other
// invocations store, so it is written with atomics.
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

// Stores `count` elements of the view, from `index` on. `high` holds the upper words of 64-bit types.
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
        uvec4 shifted = (low & 0xffu) << uvec4(0, 8, 16, 24);
        output_words[at] = shifted.x | shifted.y | shifted.z | shifted.w;
    }
}

// A kernel can record the minimum and maximum of its output, for dynamic quantisation. A range is two words: the bits
// of the maximum, which is at least +0, and the bits of the minimum, which is at most -0. As unsigned integers both
// grow with the magnitude, so an integer `max` merges two ranges.
const uvec2 ZERO_RANGE = uvec2(0, 0x80000000u);

// Returns the range of the first `count` values and zero.
uvec2 range_bits(vec4 values, uint count) {
    ivec4 bits = floatBitsToInt(mix(vec4(0), values, lessThan(uvec4(0, 1, 2, 3), uvec4(count))));
    int high = max(max(max(bits.x, bits.y), max(bits.z, bits.w)), 0);
    return uvec2(high, max(max(max(uint(bits.x), uint(bits.y)), max(uint(bits.z), uint(bits.w))), ZERO_RANGE.y));
}

// Merges a range into one of the 256 that are stored after the output, as 256 maxima and then 256 minima.
// vkinfer/compiler/codegen/min_max.py reserves and clears them.
void record_range(uint pair, uvec2 range) {
    uint at = table[view_start(OUTPUT_VIEW)].z + pair % 256;
    atomicMax(output_words[at], range.x);
    if (range.y != ZERO_RANGE.y) atomicMax(output_words[at + 256], range.y);
}

// With DEFER_MIN_MAX, a thread keeps its range in a register, and `flush_min_max` in int8/min_max.glsl records it.
#ifdef DEFER_MIN_MAX
uvec2 thread_range = ZERO_RANGE;
#define RECORD_RANGE(pair, range) thread_range = max(thread_range, range)
#else
#define RECORD_RANGE record_range
#endif

// Whether float16 results are rounded by the device's own conversion, which saves the 15 instructions of half_bits.
// That is done in cooperative matrix kernels, and for float32 tensors that are only stored as float16.
// (glslang makes invalid SPIR-V of `&&` in such a constant, hence `?:`.)
#ifdef COOPMAT
const bool NATIVE_HALVES = view_mode(OUTPUT_VIEW) == CONTIGUOUS ? OUTPUT_DTYPE == FLOAT16 : false;
#else
const bool NATIVE_HALVES = view_mode(OUTPUT_VIEW) == CONTIGUOUS ? view_is_narrowed(OUTPUT_VIEW) : false;
#endif

// Records the range of values that are about to be stored, and checks them for float16 overflow, if the view asks.
vec4 track_results(uint index, uint count, vec4 values) {
    if (view_records_range(OUTPUT_VIEW)) RECORD_RANGE(index / 4, range_bits(values, count));
    return view_is_narrowed(OUTPUT_VIEW) ? track_overflow(values, count, IN_STORE) : values;
}

// Converts `count` floats to the output's dtype, and stores them in the view from `index` on.
void store_floats(uint index, uint count, vec4 values) {
    values = track_results(index, count, values);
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

// Stores eight float16 results at once. They must be consecutive and aligned, and NATIVE_HALVES must be true.
void store_chunk(uint index, vec4 low, vec4 high) {
    uvec2 first = pack_halves(track_results(index, 4, low));
    uvec2 second = pack_halves(track_results(index + 4, 4, high));
    output_quads[address(OUTPUT_VIEW, index) / 8] = uvec4(first, second);
}
