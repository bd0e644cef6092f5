// A chunk is CHUNK consecutive elements on their way to shared memory: 8 for matrix units, and else 4.

#if CHUNK == 8
uvec4 narrowed_chunk(vec4 low, vec4 high) {
    return uvec4(pack_halves(watch_range(low, 4, IN_LOAD)), pack_halves(watch_range(high, 4, IN_LOAD)));
}

// Eight float16, whatever the buffer holds.
#define CHUNK_NUMBER(slot, n) (view_dtype(VIEW##slot) == FLOAT16 ? quads##slot[n] : \
    narrowed_chunk(uintBitsToFloat(quads##slot[(n) * 2]), uintBitsToFloat(quads##slot[(n) * 2 + 1])))

uvec4 assemble(uint view, float x[CHUNK]) {
    vec4 low = vec4(x[0], x[1], x[2], x[3]), high = vec4(x[4], x[5], x[6], x[7]);
    if (view_dtype(view) == FLOAT16) return uvec4(pack_halves(low), pack_halves(high));
    return narrowed_chunk(low, high);
}
#else
// A quad stays encoded until `chunk_values`: decoding it at once would wait for the load.
#define CHUNK_NUMBER(slot, n) (view_dtype(VIEW##slot) == FLOAT32 ? quads##slot[n] : uvec4(pairs##slot[n], 0, 0))

uvec4 assemble(uint view, float x[CHUNK]) { return floatBitsToUint(vec4(x[0], x[1], x[2], x[3])); }

vec4 chunk_values(uint view, uvec4 chunk) {
    return decode_quad(view_mode(view) == CONTIGUOUS ? view_dtype(view) : FLOAT32, chunk);
}
#endif
