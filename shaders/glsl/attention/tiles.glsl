// What the attention kernels share: softmax(Q K' * scale + mask) V in one pass over the keys, with a running
// maximum and sum for each query.
//
// Slot 0 is Q [queries, HEAD], 1 is K [keys, HEAD], 2 is V [keys, VALUES] and, if MASKED, 3 is the mask
// [queries, keys]. Their views give the start of a batch. Rows of Q, K and V are whole, aligned chunks.
// A workgroup takes TILE_Q queries, and TILE_K keys at a time; the next keys wait in registers.

layout(constant_id = 1) const uint TILE_Q = 16;
layout(constant_id = 2) const uint TILE_K = 64;
layout(constant_id = 3) const uint HEAD = 64;  // if PADDED, one of these is more than the tensors have
layout(constant_id = 4) const uint VALUES = 64;
layout(constant_id = 5) const bool MASKED = false;
layout(constant_id = 6) const bool PADDED = false;

layout(binding = 0) uniform Params {
    uvec4 tiles;  // a divisor
    uint groups, queries, keys, head, values;
    uint q_pitch, k_pitch, v_pitch, mask_row_pitch, mask_pitch;
    float scale;
    TABLE;
};

#define OWN_INPUTS (MASKED ? 4 : 3)
#include "common/buffers.glsl"
#include "common/epilogue.glsl"
#include "common/chunks.glsl"

const uint K_CHUNKS = HEAD / CHUNK, V_CHUNKS = VALUES / CHUNK;
const uint Q_LOADS = (TILE_Q * K_CHUNKS + THREADS - 1) / THREADS;
const uint K_LOADS = (TILE_K * K_CHUNKS + THREADS - 1) / THREADS;
const uint V_LOADS = (TILE_K * V_CHUNKS + THREADS - 1) / THREADS;

uint batch, first_query, k_start, v_start, mask_start;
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

void start() {
    batch = group_index();
    first_query = divide(batch, tiles) * TILE_Q;
    uint q_start = address(VIEW0, batch) / CHUNK;
    k_start = address(VIEW1, batch) / CHUNK;
    v_start = address(VIEW2, batch) / CHUNK;
    if (MASKED) mask_start = address(VIEW3, batch);
    EACH_CHUNK(Q_LOADS, TILE_Q, K_CHUNKS, LOAD_CHUNK(0, q_chunks[i], q_start, q_pitch, first_query + line, queries, head))
    load_keys(0);
}

uint mask_at(uint row, uint key) {
    return mask_start + min(first_query + row, queries - 1) * mask_row_pitch + key * mask_pitch;
}

float mask_element(uint row, uint key) { return MASKED ? element3(mask_at(row, min(key, keys - 1))) : 0.0; }

// What scores are measured from. While a row has met only -inf, that must not be its maximum.
vec4 origin(vec4 maximum) { return mix(maximum, vec4(0), equal(maximum, vec4(-INF))); }

void finish_quad(uint row, uint column, vec4 result) {
    if (first_query + row >= queries || column >= values) return;
    uint index = (batch * queries + first_query + row) * values + column;
    finish(index, 4, result, fetch_operands(index, 4));
}
