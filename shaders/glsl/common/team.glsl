// Reduces across a team of threads of one workgroup: by subgroup shuffles as far as they reach, then through
// shared memory. Every thread of the workgroup must call it.

shared vec4 team_partials[THREADS];

// The team's `size` members are `stride` threads apart; both are powers of two. All of them get the result.
vec4 team_reduce(uint op, vec4 value, uint size, uint stride) {
    uint extent = size * stride;
#ifdef SUBGROUPS
    // Written out, since drivers fail to unroll a loop around a shuffle.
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
