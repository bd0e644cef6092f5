// What the attention kernels share: softmax(Q K' * scale + mask) V in one pass over the keys, with a running
// maximum and sum for each query.
//
// Slot 0 is Q [queries, HEAD], 1 is K [keys, HEAD], 2 is V [keys, VALUES] and, if MASKED, 3 is the mask
// [queries, keys]. If SELECTS, the next has booleans [queries, keys], and where one is false, `fill` replaces the
// scaled score before the mask is added.
//
// The views give the start of a batch. Rows of Q, K and V are whole, aligned chunks.
// A workgroup takes TILE_Q queries, and TILE_K keys at a time; the next keys wait in registers.
//
// With SPLIT, it takes only a part of the keys, and the output is [splits, batches, queries, values + 4]: each row's
// weighted sum, and then its highest score and the sum of its weights. join.comp makes the result of those.
// A part may be empty.

layout(constant_id = 1) const uint TILE_Q = 16;
layout(constant_id = 2) const uint TILE_K = 64;
layout(constant_id = 3) const uint HEAD = 64;  // if PADDED, one of these is more than the tensors have
layout(constant_id = 4) const uint VALUES = 64;
layout(constant_id = 5) const bool MASKED = false;
layout(constant_id = 6) const bool PADDED = false;
layout(constant_id = 7) const bool SPLIT = false;
layout(constant_id = 9) const bool SELECTS = false;

layout(binding = 0) uniform Params {
    uvec4 tiles, batches;  // divisors
    uint groups, queries, keys, split_keys, head, values;
    uint q_pitch, k_pitch, v_pitch, mask_row_pitch, mask_pitch;
    float scale, fill;
    uint visible_row_pitch, visible_pitch;
    TABLE;
};

#define OWN_INPUTS (3 + int(MASKED) + int(SELECTS))
#include "common/buffers.glsl"
#include "common/epilogue.glsl"
#include "common/chunks.glsl"
#include "attention/softmax.glsl"

const uint K_CHUNKS = HEAD / CHUNK, V_CHUNKS = VALUES / CHUNK;
const uint Q_LOADS = (TILE_Q * K_CHUNKS + THREADS - 1) / THREADS;
const uint K_LOADS = (TILE_K * K_CHUNKS + THREADS - 1) / THREADS;
const uint V_LOADS = (TILE_K * V_CHUNKS + THREADS - 1) / THREADS;

uint first_query, first_key, last_key, first_row, k_start, v_start, mask_start, visible_start;
uvec4 q_chunks[Q_LOADS], k_chunks[K_LOADS], v_chunks[V_LOADS];

// Runs `body` for each chunk that this thread moves of a tile of `lines` x `width` chunks.
#define EACH_CHUNK(loads, lines, width, body) [[unroll]] for (uint i = 0; i < loads; i++) { \
        uint line = (THREAD + i * THREADS) / width, chunk = (THREAD + i * THREADS) % width; \
        if (lines * width % THREADS == 0 || line < lines) { body; } \
    }

// Rows past the end repeat the last one, and get no weight. Starts and pitches count chunks.
#define LOAD_CHUNK(slot, target, start, pitch, row, rows, width) target = uvec4(0); \
    if (!PADDED || chunk * CHUNK < width) target = CHUNK_NUMBER(slot, start + min(row, rows - 1) * pitch + chunk)

void load_keys(uint first) {
    EACH_CHUNK(K_LOADS, TILE_K, K_CHUNKS, LOAD_CHUNK(1, k_chunks[i], k_start, k_pitch, first + line, keys, head))
    EACH_CHUNK(V_LOADS, TILE_K, V_CHUNKS, LOAD_CHUNK(2, v_chunks[i], v_start, v_pitch, first + line, keys, values))
}

// A weight of zero would turn an infinity in the last row of V into NaN, so the rows that repeat it are cleared.
#define CLEAR_LAST_VALUES(first, clear) [[dont_flatten]] if (first + TILE_K > keys) { \
        EACH_CHUNK(V_LOADS, TILE_K, V_CHUNKS, if (first + line >= keys) clear) \
    }

void start() {
    uint batch = group_index();
    first_query = divide(batch, tiles) * TILE_Q;
    first_row = batch * queries + first_query;
    first_key = 0;
    last_key = keys;
    if (SPLIT) {
        uint split = batch;
        batch = divide(split, batches);
        first_key = split * split_keys;
        last_key = min(first_key + split_keys, keys);
    }
    uint q_start = address(VIEW0, batch) / CHUNK;
    k_start = address(VIEW1, batch) / CHUNK;
    v_start = address(VIEW2, batch) / CHUNK;
    if (MASKED) mask_start = address(VIEW3, batch);
    if (SELECTS) visible_start = MASKED ? address(VIEW4, batch) : address(VIEW3, batch);
    EACH_CHUNK(Q_LOADS, TILE_Q, K_CHUNKS, LOAD_CHUNK(0, q_chunks[i], q_start, q_pitch, first_query + line, queries, head))
    load_keys(first_key);
}

uint mask_at(uint row, uint key) {
    return mask_start + min(first_query + row, queries - 1) * mask_row_pitch + key * mask_pitch;
}

float mask_element(uint row, uint key) { return MASKED ? element3(mask_at(row, min(key, keys - 1))) : 0.0; }

vec4 mask_quad(uint row, uint key) {
    if (MASKED && view_mode(VIEW3) == CONTIGUOUS) return quad3(mask_at(row, key < keys ? key : 0));
    return vec4(mask_element(row, key), mask_element(row, key + 1), mask_element(row, key + 2), mask_element(row, key + 3));
}

uint visible_at(uint row, uint key) {
    return visible_start + min(first_query + row, queries - 1) * visible_row_pitch + key * visible_pitch;
}

uint visible_byte(uint row, uint key) {
    uint at = visible_at(row, min(key, keys - 1));
    return MASKED ? bits4(at).x : bits3(at).x;
}

// The booleans of four keys, a byte each.
uint visible_bytes(uint row, uint key) {
    if (view_mode(MASKED ? VIEW4 : VIEW3) == CONTIGUOUS) {
        uint word = visible_at(row, key < keys ? key : 0) / 4;
        return MASKED ? words4[word] : words3[word];
    }
    return visible_byte(row, key) | visible_byte(row, key + 1) << 8 | visible_byte(row, key + 2) << 16 | visible_byte(row, key + 3) << 24;
}

vec4 selected(vec4 scores, uint bytes) {
    return mix(vec4(fill), scores, notEqual(bytes & uvec4(0xffu, 0xff00u, 0xff0000u, 0xff000000u), uvec4(0)));
}

vec4 sum_with_zero_weights(uint column) {
    vec4 sum = vec4(0);
    [[dont_unroll]] for (uint key = first_key; key < last_key; key++) sum += times_zero(quad2((v_start + key * v_pitch) * CHUNK + column));
    return sum;
}

void finish_quad(uint row, uint column, vec4 sum, float total) {
    if (first_query + row >= queries || column >= values) return;
    uint index = (first_row + row) * (values + (SPLIT ? 4 : 0)) + column;
    [[dont_flatten]] if (GUARDED && spoilt(total)) sum = sum_with_zero_weights(column);
    finish(index, 4, SPLIT ? sum : weighted_mean(sum, total), fetch_operands(index, 4));
}

void finish_statistics(uint row, float maximum, float total) {
    if (SPLIT && first_query + row < queries) store_floats((first_row + row) * (values + 4) + values, 4, vec4(maximum, total, 0, 0));
}
