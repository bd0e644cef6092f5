#version 450
// A merge stage of sorting: merges the sorted runs, each `sorted` entries long, within each span of a row.
//
// Layout: entries [rows, size] (slot 0) -> [rows, kept]. See order/runs.glsl.
// Work: one invocation for each entry. Its rank in the merged run is the number of entries that precede it, which it
//       counts by a binary search in each of the other runs of its span.

#include "common/prelude.glsl"

layout(binding = 0) uniform Params { uvec4 size; uint total, sorted, span, keep, kept; COMMON_PARAMS; };

#include "common/buffers.glsl"
#include "order/runs.glsl"

void main() {
    uint index = group_index() * THREADS + THREAD;
    if (index >= total) return;
    uvec2 entry = bits0(address(VIEW0, index));
    uint row = index;
    uint position = divide(row, size);
    uint run = position / span, rank = position % sorted;
    uint own = position - rank, end = min((run + 1) * span, size.x);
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
