#version 450
// One level of a scan along the middle axis of [outer, size, inner] (slot 0), of any dtype. One invocation walks
// one `chunk` of that axis. With TOTALS it stores only its last result, into [outer, chunks, inner]. Without, it
// stores every result, starting from the scanned totals (slot 2) if there are any.
//
// With LABELLED, ascending labels (slot 1) restart the scan. An element of this level stands for `span` of the
// `label_count` positions, and has the label of the last of them.

#include "common/prelude.glsl"

layout(constant_id = 1) const uint OP = 0;  // as for combine_wide; with RARE_FUNCTIONS, the scan is of logaddexp
layout(constant_id = 2) const bool TOTALS = false;
layout(constant_id = 3) const bool LABELLED = false;

layout(binding = 0) uniform Params { uvec4 inner, chunks; uint total, size, chunk, span, label_count; TABLE; };

#include "common/buffers.glsl"
#include "common/wide.glsl"

uint label(uint row) {
    return LABELLED ? bits1(address(VIEW1, min((row + 1) * span, label_count) - 1)).x : 0;
}

uvec2 accumulate(uint dtype, uvec2 a, uvec2 b) {
#ifdef RARE_FUNCTIONS
    real x = to_real(dtype, a), y = to_real(dtype, b), high = max(x, y);
    real excess = apply_logarithm(OP_LOG1P, apply_exponential(OP_EXP, -abs(x - y)));
    if (max(rank_of(x), rank_of(y)) > INFINITE) return from_real(dtype, REAL_NAN);
    return from_real(dtype, rank_of(high) == INFINITE ? high : high + excess);
#else
    return combine_wide(OP, dtype, a, b);
#endif
}

void main() {
    uint walker = group_index() * THREADS + THREAD;
    if (walker >= total) return;
    uint outer = walker;
    uint column = divide(outer, inner);
    uint start = divide(outer, chunks) * chunk, end = min(start + chunk, size);

    bool started = view_rank(VIEW2) > 0 && start > 0;
    uvec2 running = started ? LOAD(2, address(VIEW2, walker - inner.x)) : uvec2(0);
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
    if (TOTALS) store_wide(walker, running);
}

/* variants
[scan]
defines = { INPUTS = 3 }
axes.library = { common = {}, rare = { RARE_FUNCTIONS = 1 } }
axes.precision = { single = {}, double = { DOUBLES = 1 } }
*/
