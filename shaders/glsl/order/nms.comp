#version 450
// Greedy non-maximum suppression. Candidates are decided in blocks of BLOCK, one block for each launch, so that no
// invocation runs for long.
//
// Layout: boxes [batches, size, 5] (slot 0), each four coordinates and the IoU threshold, and candidates [lists, size]
//         (slot 1), which are box numbers in order of priority. There is one list for each batch and class.
//         RESOLVE and SWEEP update a state in their output. For each list it holds the number of boxes chosen, that
//         number before the latest block, `limit` chosen boxes, and a flag for each candidate that is suppressed.
// Work, by PHASE:
//   RESOLVE  One workgroup for each list chooses among the block of candidates from `first` on.
//   SWEEP    One invocation for each candidate from `first` on tests it against the latest block's chosen boxes.
//   EMIT     One invocation for each element of the result copies it from the state (here slot 0), or pads with -1.

#include "common/prelude.glsl"

const uint RESOLVE = 0, SWEEP = 1, EMIT = 2;
layout(constant_id = 1) const uint PHASE = 0;
layout(constant_id = 2) const uint BLOCK = 1024;

// `width` is the number of invocations for each list in SWEEP and EMIT.
layout(binding = 0) uniform Params { uvec4 classes, width; uint lists, size, limit, first; COMMON_PARAMS; };

#include "common/buffers.glsl"
#include "common/float_math.glsl"

const uint NONE = ~0u, COUNT = 0, EARLIER = 1, CHOSEN = 2, SHARE = BLOCK / THREADS;

shared uint alive[BLOCK];

uint state_index(uint list, uint field) { return list * (CHOSEN + limit + size) + field; }
#define STATE(list, field) output_words[address(OUTPUT_VIEW, state_index(list, field))]
#define SUPPRESSED(list, position) STATE(list, CHOSEN + limit + (position))

uint candidate(uint list, uint position) {
    uint box = position < size ? bits1(address(VIEW1, list * size + position)).x : NONE;
    return box < size ? box : NONE;
}

float box_field(uint list, uint box, uint field) {
    divide(list, classes);
    return element0(address(VIEW0, (list * size + min(box, size - 1)) * 5 + field));
}

vec4 corners(uint list, uint box) {
    return vec4(box_field(list, box, 0), box_field(list, box, 1), box_field(list, box, 2), box_field(list, box, 3));
}

// An IoU that ties with the threshold must compare as in plain float32 arithmetic, so `precise` forbids fused ops.
bool overlaps(vec4 a, vec4 b, float threshold) {
    precise vec2 sides = max(min(a.zw, b.zw) - max(a.xy, b.xy), 0.0);
    precise float both = sides.x * sides.y;
    precise float either = (a.z - a.x) * (a.w - a.y) + (b.z - b.x) * (b.w - b.y) - both;
    return both > 0.0 && quotient(both, either) > threshold;
}

void resolve(uint list) {
    uint earlier = first == 0 ? 0 : STATE(list, COUNT), count = earlier;
    uint steps = count < limit && candidate(list, first) != NONE ? min(BLOCK, size - first) : 0;
    vec4 own[SHARE];
    [[unroll]] for (uint part = 0; part < SHARE; part++) {
        uint position = part * THREADS + THREAD;
        uint box = position < steps ? candidate(list, first + position) : NONE;
        if (box != NONE && first > 0 && SUPPRESSED(list, first + position) != 0) box = NONE;
        alive[position] = box;
        own[part] = corners(list, box);
    }
    // Every thread must have read the count before the first one writes it.
    memoryBarrierBuffer();
    barrier();
    for (uint step = 0; step < steps && count < limit; step++) {
        uint box = alive[step];
        if (box != NONE) {
            if (THREAD == 0) STATE(list, CHOSEN + count) = box;
            count++;
            vec4 chosen = corners(list, box);
            float threshold = box_field(list, box, 4);
            [[unroll]] for (uint part = 0; part < SHARE; part++) {
                uint position = part * THREADS + THREAD;
                if (position > step && overlaps(chosen, own[part], threshold)) alive[position] = NONE;
            }
            barrier();
        }
    }
    if (THREAD == 0) {
        STATE(list, EARLIER) = earlier;
        STATE(list, COUNT) = count;
    }
}

void sweep(uint list, uint position) {
    uint box = candidate(list, position), count = STATE(list, COUNT);
    if (box == NONE || count == limit) return;
    bool suppressed = first > BLOCK && SUPPRESSED(list, position) != 0;
    vec4 own = corners(list, box);
    for (uint rank = STATE(list, EARLIER); rank < count && !suppressed; rank++) {
        uint chosen = STATE(list, CHOSEN + rank);
        suppressed = overlaps(corners(list, chosen), own, box_field(list, chosen, 4));
    }
    SUPPRESSED(list, position) = uint(suppressed);
}

void main() {
    if (PHASE == RESOLVE) {
        if (group_index() < lists) resolve(group_index());
        return;
    }
    uint index = group_index() * THREADS + THREAD, list = index;
    if (index >= lists * width.x) return;
    uint position = divide(list, width);
    if (PHASE == SWEEP) {
        sweep(list, first + position);
    } else {
        bool filled = position < bits0(address(VIEW0, state_index(list, COUNT))).x;
        store_bits(address(OUTPUT_VIEW, index),
                   filled ? bits0(address(VIEW0, state_index(list, CHOSEN + position))) : uvec2(NONE));
    }
}

/* variants
[nms]
defines = { INPUTS = 3 }
*/
