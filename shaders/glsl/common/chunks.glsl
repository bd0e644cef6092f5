// Loads for the tiled kernels. A chunk is CHUNK consecutive elements that a thread copies to shared memory at once:
// 8 float16 values for cooperative matrices, and 4 values otherwise.
//
//   READ_ALIGNED_CHUNK(slot, n)   loads the n-th aligned chunk of an input buffer
//   assemble(view, x)       builds a chunk from elements that were loaded one by one

#if CHUNK == 8
uvec4 float16_chunk(vec4 low, vec4 high) {
    return uvec4(pack_halves(track_overflow(low, 4, IN_LOAD)), pack_halves(track_overflow(high, 4, IN_LOAD)));
}

// Gives eight float16 values. A float32 buffer is converted, with a check for overflow.
#define READ_ALIGNED_CHUNK(slot, n) (view_dtype(VIEW##slot) == FLOAT16 ? quads##slot[n] : \
    float16_chunk(uintBitsToFloat(quads##slot[(n) * 2]), uintBitsToFloat(quads##slot[(n) * 2 + 1])))

uvec4 pack_chunk(uint view, float x[CHUNK]) {
    vec4 low = vec4(x[0], x[1], x[2], x[3]), high = vec4(x[4], x[5], x[6], x[7]);
    if (view_dtype(view) == FLOAT16) return uvec4(pack_halves(low), pack_halves(high));
    return float16_chunk(low, high);
}
#else
// The chunk keeps its stored bits until `chunk_values` is called, because decoding it here would stall on the load.
#define READ_ALIGNED_CHUNK(slot, n) (view_dtype(VIEW##slot) == FLOAT32 ? quads##slot[n] : uvec4(pairs##slot[n], 0, 0))

uvec4 pack_chunk(uint view, float x[CHUNK]) { return floatBitsToUint(vec4(x[0], x[1], x[2], x[3])); }

vec4 chunk_values(uint view, uvec4 chunk) {
    return decode_quad(view_mode(view) == CONTIGUOUS ? view_dtype(view) : FLOAT32, chunk);
}
#endif
