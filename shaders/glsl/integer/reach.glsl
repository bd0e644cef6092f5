// How far floats reach above and below zero. The kernel defines FETCH_RANGED as the `fetch` of their slot.

#include "common/float_math.glsl"
#include "common/team.glsl"

// Over the workgroup, each of whose threads takes the quads `step` apart from `first` to `end`. A NaN gives NaN above.
vec2 reach_of(uint first, uint step, uint end) {
    vec4 high = vec4(0), low = vec4(0);
    for (uint index = first; index < end; index += step) {
        uint count = min(end - index, 4);
        vec4 values = keep_lanes(FETCH_RANGED(index, count), count, vec4(0));
        high = combine(OP_MAXIMUM, high, values);
        low = min(low, values);
    }
    vec4 reach = combine(OP_MAXIMUM, vec4(high.xy, -low.xy), vec4(high.zw, -low.zw));
    return team_reduce(OP_MAXIMUM, combine(OP_MAXIMUM, reach.xzxz, reach.ywyw), THREADS, 1).xy;
}
