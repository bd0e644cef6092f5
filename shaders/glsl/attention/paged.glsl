// Shared by paged.comp and paged_coopmat.comp, which attend from one new token of each sequence to its past in a paged
// KV cache, and to itself.
//
// Layout: the queries (slot 0), and the new keys (slot 1) and values (slot 2), are [sequences, heads, HEAD_DIM]. The
// cache (slot 3) is [2, heads, slots, HEAD_DIM]. Each of these views gives the start of a head. Slot 4 gives the start
// of a sequence's page table, which vkinfer/ops/attention/paged.py describes, and slot 5 has the sinks. With SPLIT, the
// output is the partial results that tiles.glsl describes, for combine_splits.comp.
//
// Work: a workgroup computes GROUP query heads that share a KV head and, if SPLIT, one split of the past.

layout(constant_id = 3) const uint HEAD_DIM = 64;
layout(constant_id = 4) const uint GROUP = 1;
layout(constant_id = 6) const bool SPLIT = false;
layout(constant_id = 7) const uint PAGE = 16;
layout(constant_id = 16) const bool SINKS = false;
layout(constant_id = 19) const bool CAPPED = false;

layout(binding = 0) uniform Params {
    uvec4 splits, heads, sharers;  // divisors; `sharers` query heads have the same KV head
    uint groups, rows, key_heads;
    float scale, softcap;
    COMMON_PARAMS;
};

#include "common/buffers.glsl"
#include "common/float_math.glsl"
#include "attention/softmax.glsl"

uint row, sequence, head, split, table_start, k_start, v_start, new_k, new_v;
uint first, first_key, end_key;  // the first key that the token sees, and this workgroup's range of keys

// Finds this workgroup's heads and keys. Its range starts at a multiple of `unit`.
void start(uint unit) {
    row = group_index();
    split = SPLIT ? divide(row, splits) : 0;
    row *= GROUP;
    sequence = row;
    head = divide(sequence, heads);
    uint key_head = head;
    divide(key_head, sharers);

    table_start = address(VIEW4, sequence);
    first = words4[table_start];
    first_key = first / unit * unit;
    end_key = words4[table_start + 1];
    if (SPLIT) {
        uint share = (end_key - first_key + unit - 1) / unit + splits.x - 1;
        divide(share, splits);
        first_key += split * share * unit;
        end_key = min(first_key + share * unit, end_key);
    }
    k_start = address(VIEW3, key_head);
    v_start = address(VIEW3, key_heads + key_head);
    new_k = address(VIEW1, sequence * key_heads + key_head);
    new_v = address(VIEW2, sequence * key_heads + key_head);
}

uint page_of(uint key) { return words4[table_start + 2 + key / PAGE]; }

vec4 scaled_scores(vec4 products) {
    vec4 x = products * scale;
    if (CAPPED) [[unroll]] for (uint i = 0; i < 4; i++) x[i] = softcap * hyperbolic_tangent(x[i] / softcap);
    return x;
}

// Stores a quad of the result of this workgroup's head `g`. The first also stores the statistics of a split.
void store_result(uint g, uint column, vec4 sum, float highest, float total) {
    uint at = (split * rows + row + g) * (HEAD_DIM + (SPLIT ? 4 : 0));
    if (SPLIT && column == 0) store_floats(at + HEAD_DIM, 4, vec4(highest, total, 0, 0));
    store_floats(at + column, 4, sum / (SPLIT ? 1.0 : total));
}
