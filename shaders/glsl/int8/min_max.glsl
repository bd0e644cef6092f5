// Reduces floats to their range within a workgroup. The kernel defines FETCH_RANGED as the `fetch` function of the slot
// that holds the floats. common/output.glsl describes how a range is held in two words.

shared uvec2 subgroup_ranges[THREADS / LANES];

uvec2 subgroup_range(uvec2 range) {
#ifdef SUBGROUPS
    // Unrolled by hand, because drivers fail to unroll a loop around a shuffle.
#define WIDEN(apart) if (apart < LANES) range = max(range, subgroupShuffleXor(range, apart));
    WIDEN(1) WIDEN(2) WIDEN(4) WIDEN(8) WIDEN(16) WIDEN(32) WIDEN(64)
#endif
    return range;
}

// Returns the maximum and the minimum of zero and of all that the workgroup reads. Each thread reads the quads from
// `first` up to `end`, `step` apart. A NaN in the input makes one of the two results NaN.
vec2 workgroup_min_max(uint first, uint step, uint end) {
    uvec2 range = ZERO_RANGE;
    for (uint index = first; index < end; index += step) {
        uint count = min(end - index, 4);
        range = max(range, range_bits(FETCH_RANGED(index, count), count));
    }
    range = subgroup_range(range);
    if (THREAD % LANES == 0) subgroup_ranges[THREAD / LANES] = range;
    barrier();
    for (uint other = 0; other < THREADS / LANES; other++) range = max(range, subgroup_ranges[other]);
    return uintBitsToFloat(range);
}

#ifdef DEFER_MIN_MAX
// Records the range of the results that this subgroup has stored. Every thread must call it after its last store.
void flush_min_max() {
    if (!view_records_range(OUTPUT_VIEW)) return;
    uvec2 range = subgroup_range(thread_range);
    // The factor of 33 sends the atomics of neighbouring subgroups to different cache lines.
    if (THREAD % LANES == 0) record_range((group_index() * THREADS + THREAD) / LANES * 33, range);
}
#endif
