// How far floats reach above and below zero. The kernel defines FETCH_RANGED as the `fetch` of their slot.
// A reach is two words, which `max` combines: see `reach_bits` in common/output.glsl.

shared uvec2 reaches[THREADS / LANES];

uvec2 across_subgroup(uvec2 reach) {
#ifdef SUBGROUPS
    // Written out, since drivers fail to unroll a loop around a shuffle.
#define WIDEN(apart) if (apart < LANES) reach = max(reach, subgroupShuffleXor(reach, apart));
    WIDEN(1) WIDEN(2) WIDEN(4) WIDEN(8) WIDEN(16) WIDEN(32) WIDEN(64)
#endif
    return reach;
}

// Returns the greatest and the least over the workgroup, each of whose threads takes the quads `step` apart from
// `first` to `end`. A NaN shows in one of the two.
vec2 extremes_of(uint first, uint step, uint end) {
    uvec2 reach = NO_REACH;
    for (uint index = first; index < end; index += step) {
        uint count = min(end - index, 4);
        reach = max(reach, reach_bits(FETCH_RANGED(index, count), count));
    }
    reach = across_subgroup(reach);
    if (THREAD % LANES == 0) reaches[THREAD / LANES] = reach;
    barrier();
    for (uint other = 0; other < THREADS / LANES; other++) reach = max(reach, reaches[other]);
    return uintBitsToFloat(reach);
}

#ifdef NOTES_AT_THE_END
// Every thread must call this after its last store.
void publish_extremes() {
    if (!view_notes_extremes(OUTPUT_VIEW)) return;
    uvec2 reach = across_subgroup(own_reach);
    // Neighbouring subgroups meet in different cache lines.
    if (THREAD % LANES == 0) note_reach((group_index() * THREADS + THREAD) / LANES * 33, reach);
}
#endif
