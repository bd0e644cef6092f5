// Reduces a value across a team: a group of threads in one workgroup that share a result. It uses subgroup shuffles
// within a subgroup, and shared memory between subgroups. Every thread of the workgroup must make the call.

shared vec4 team_partials[THREADS];

// A team has `size` threads that are `stride` apart; both are powers of two. Every member receives the result.
vec4 team_reduce(uint op, vec4 value, uint size, uint stride) {
    uint extent = size * stride;
#ifdef SUBGROUPS
    // Unrolled by hand, because drivers fail to unroll a loop around a shuffle.
#define SHUFFLE(apart) if (apart >= stride && apart < min(extent, LANES)) \
        value = combine(op, value, subgroupShuffleXor(value, apart));
    SHUFFLE(1) SHUFFLE(2) SHUFFLE(4) SHUFFLE(8) SHUFFLE(16) SHUFFLE(32) SHUFFLE(64)
#endif
    uint step = max(stride, LANES);
    if (extent <= step) return value;
    barrier();
    team_partials[THREAD] = value;
    barrier();
    uint first = THREAD / extent * extent + THREAD % stride;
    value = team_partials[first];
    for (uint other = step; other < extent; other += step) value = combine(op, value, team_partials[first + other]);
    return value;
}
