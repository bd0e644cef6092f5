#version 450
// One level of an inclusive scan (such as a cumulative sum) of any dtype.
//
// Layout: [outer, size, inner] (slot 0) is scanned along `size`, in chunks of length `chunk`. With TOTALS, only each
//         chunk's last result is stored, into [outer, chunks, inner]. Otherwise every result is stored, and each chunk
//         starts from the scanned totals (slot 2), if there are any.
// Work: one invocation scans one chunk of one column, serially.
//
// With LABELLED, the scan is segmented: it restarts wherever the ascending labels (slot 1) change. An element of this
// level covers `span` of the `label_count` original positions, and has the label of the last of them.

#include "common/prelude.glsl"

layout(constant_id = 1) const uint OP = 0;  // as for combine_wide; with RARE_FUNCTIONS, the scan is of logaddexp
layout(constant_id = 2) const bool TOTALS = false;
layout(constant_id = 3) const bool LABELLED = false;

layout(binding = 0) uniform Params { uvec4 inner, chunks; uint total, size, chunk, span, label_count; COMMON_PARAMS; };

#include "common/buffers.glsl"
#include "common/wide.glsl"

uint label(uint row) {
    return LABELLED ? bits1(address(VIEW1, min((row + 1) * span, label_count) - 1)).x : 0;
}

uvec2 accumulate(uint dtype, uvec2 a, uvec2 b) {
#ifdef RARE_FUNCTIONS
    real x = to_real(dtype, a), y = to_real(dtype, b), high = max(x, y);
    real excess = apply_logarithm(OP_LOG1P, apply_exponential(OP_EXP, -abs(x - y)));
    if (max(magnitude_key(x), magnitude_key(y)) > INFINITE) return from_real(dtype, REAL_NAN);
    return from_real(dtype, magnitude_key(high) == INFINITE ? high : high + excess);
#else
    return combine_wide(OP, dtype, a, b);
#endif
}

void main() {
    uint thread = group_index() * THREADS + THREAD;
    if (thread >= total) return;
    uint outer = thread;
    uint column = divide(outer, inner);
    uint start = divide(outer, chunks) * chunk, end = min(start + chunk, size);

    bool started = view_rank(VIEW2) > 0 && start > 0;
    uvec2 running = started ? LOAD(2, address(VIEW2, thread - inner.x)) : uvec2(0);
    uint previous = started ? label(start - 1) : 0;
    for (uint row = start; row < end; row++) {
        uint index = (outer * size + row) * inner.x + column;
        uvec2 value = LOAD(0, address(VIEW0, index));
        uint current = label(row);
        running = started && current == previous ? accumulate(view_dtype(VIEW0), running, value) : value;
        started = true;
        previous = current;
        if (!TOTALS) store_wide(index, running);
    }
    if (TOTALS) store_wide(thread, running);
}

/* variants
[scan]
defines = { INPUTS = 3 }
axes.library = { common = {}, rare = { RARE_FUNCTIONS = 1 } }
axes.precision = { single = {}, double = { DOUBLES = 1 } }
*/
