#version 450
// Checks indices, and converts them to int32 positions below `size`. An out-of-range index is reported to the host,
// and gives -1.
//
// Layout: `total` indices of any integer type (slot 0) -> as many positions. Slot 1 is the fault record.
// Work: one invocation for each index.

#include "common/prelude.glsl"

layout(constant_id = 1) const bool WRAPS = true;  // negative indices count from the end

layout(binding = 0) uniform Params { uint size, total; COMMON_PARAMS; };

#define FAULT_SLOT 1
#include "common/buffers.glsl"
#include "common/opcodes.glsl"
#include "common/integers.glsl"
#include "common/indices.glsl"
#include "common/faults.glsl"

void main() {
    uint element = group_index() * THREADS + THREAD;
    if (element >= total) return;
    uvec2 index = wrap(view_dtype(VIEW0), bits0(address(VIEW0, element)));
    uint position = position_of(index, size);
    if (position >= size || (!WRAPS && is_negative64(index))) {
        report_out_of_range(index, WRAPS ? -int(size) : 0, int(size) - 1);
        position = ~0u;
    }
    store_bits(address(OUTPUT_VIEW, element), uvec2(position, 0));
}

/* variants
[checked_indices]
defines = { INPUTS = 3 }
*/
