#version 450
// Merges the sorted runs, each of `sorted` entries, within every span of rows of entries (slot 0). One invocation
// places one entry: its rank is the number of entries before it in all of those runs.

#include "common/prelude.glsl"

layout(binding = 0) uniform Params { uvec4 size; uint total, sorted, span, keep, kept; TABLE; };

#include "common/buffers.glsl"
#include "order/runs.glsl"

void main() {
    uint index = group_index() * THREADS + THREAD;
    if (index >= total) return;
    uvec2 entry = bits0(address(VIEW0, index));
    uint row = index;
    uint place = divide(row, size);
    uint run = place / span, rank = place % sorted;
    uint own = place - rank, end = min((run + 1) * span, size.x);
    for (uint start = run * span; start < end && rank < keep; start += sorted) {
        uint low = start, high = start == own ? start : min(start + sorted, end);
        while (low < high) {
            uint middle = (low + high) / 2;
            if (precedes(bits0(address(VIEW0, row * size.x + middle)), entry)) low = middle + 1;
            else high = middle;
        }
        rank += low - start;
    }
    store_entry(row, run, rank, entry);
}

/* variants
[merge]
defines = { INPUTS = 3 }
*/
