#version 450
// The first stage of sorting: sorts each span of each row by a bitonic network in shared memory.
//
// Layout: uint32 keys [rows, size] (slot 0) -> [rows, kept]. See order/runs.glsl. `span` is a power of two, and
//         `spans` is the number of spans in all rows together.
// Work: a workgroup sorts BLOCK entries, which are one span or several short ones.

#include "common/prelude.glsl"

layout(constant_id = 1) const uint BLOCK = 1024;

layout(binding = 0) uniform Params { uvec4 runs; uint spans, size, span, keep, kept; COMMON_PARAMS; };

#include "common/buffers.glsl"
#include "order/runs.glsl"

shared uvec2 entries[BLOCK];

// Finds the row and the run to which `entries[slot]` belongs. Returns false if the slot is only padding.
bool find_slot(uint slot, out uint row, out uint run) {
    uint number = group_index() * (BLOCK / span) + slot / span;
    row = number;
    run = divide(row, runs);
    return number < spans && run * span + slot % span < size;
}

void main() {
    uint row, run;
    for (uint slot = THREAD; slot < BLOCK; slot += THREADS) {
        uvec2 entry = uvec2(~0u);
        if (find_slot(slot, row, run)) {
            entry.y = run * span + slot % span;
            entry.x = bits0(address(VIEW0, row * size + entry.y)).x;
        }
        entries[slot] = entry;
    }
    for (uint sorted = 1; sorted < span; sorted *= 2) {
        for (uint apart = sorted; apart > 0; apart /= 2) {
            barrier();
            for (uint pair = THREAD; pair < BLOCK / 2; pair += THREADS) {
                uint left = 2 * pair - (pair & (apart - 1));
                // The first exchange of each merge pairs mirrored slots, so that every run is sorted ascending.
                uint right = left ^ (apart == sorted ? 2 * apart - 1 : apart);
                uvec2 a = entries[left], b = entries[right];
                if (precedes(b, a)) {
                    entries[left] = b;
                    entries[right] = a;
                }
            }
        }
    }
    barrier();
    for (uint slot = THREAD; slot < BLOCK; slot += THREADS) {
        if (find_slot(slot, row, run)) store_entry(row, run, slot % span, entries[slot]);
    }
}

/* variants
[sort]
defines = { INPUTS = 3 }
*/
