// Shared by the flash attention shaders (such as fma.comp and coopmat.comp). They compute softmax(Q K' *
// scale + mask) V in one pass over the keys, with a running maximum and sum for each query.
//
// Layout: slot 0 is Q [queries, head_dim], 1 is K [keys, head_dim] and 2 is V [keys, value_dim]. options.glsl lists
// the other slots. Each view gives the start of a batch. The rows of Q, K and V are whole, aligned chunks of CHUNK
// elements. A quad is four consecutive elements.
//
// Work: a workgroup computes TILE_Q queries of one batch, TILE_K keys at a time, and prefetches the next tile of K and
// V into registers. It visits only the tiles of keys that one of its queries sees.
//
// With SPLIT, a workgroup takes only its share of those tiles, and a split may be empty. The output is then
// [splits, batches, queries, value_dim + 4]: each row's unnormalised weighted sum, then its highest score, the sum of
// its weights, and with ZERO_EMPTY_ROWS a one if it saw no key. combine_splits.comp merges those.

#include "attention/options.glsl"

layout(constant_id = 1) const uint TILE_Q = 16;
layout(constant_id = 2) const uint TILE_K = 64;
layout(constant_id = 3) const uint HEAD_DIM = 64;  // if PADDED, this or VALUE_DIM exceeds the tensors' size
layout(constant_id = 4) const uint VALUE_DIM = 64;
layout(constant_id = 6) const bool PADDED = false;
layout(constant_id = 7) const bool SPLIT = false;
// V is padded by one chunk of float16. That is filled with quarters, so that the product with V also sums the weights.
layout(constant_id = 25) const bool SPARE_COLUMNS = false;

layout(binding = 0) uniform Params {
    uvec4 tiles, batches;  // divisors
    uint groups, queries, keys, keys_per_split, head_dim, value_dim;
    uint q_pitch, k_pitch, v_pitch, mask_row_pitch, mask_pitch;
    uint visible_row_pitch, visible_pitch, splits;
    OPTION_PARAMS;
    COMMON_PARAMS;
};

#include "common/lean.glsl"
#include "common/buffers.glsl"
#include "common/epilogue.glsl"
#include "common/chunks.glsl"
#include "attention/softmax.glsl"
#include "attention/scores.glsl"

const uint K_CHUNKS = HEAD_DIM / CHUNK, V_CHUNKS = VALUE_DIM / CHUNK;
const uint Q_LOADS = (TILE_Q * K_CHUNKS + THREADS - 1) / THREADS;
const uint K_LOADS = (TILE_K * K_CHUNKS + THREADS - 1) / THREADS;
const uint V_LOADS = (TILE_K * V_CHUNKS + THREADS - 1) / THREADS;

uint first_query, first_key, end_key, first_row, q_start, k_start, v_start, mask_start, visible_start;
uvec4 q_chunks[Q_LOADS], k_chunks[K_LOADS], v_chunks[V_LOADS];
float sink;

// No query of this workgroup sees the keys from here on. They count as past the end.
uint visible_end;
#define KEY_LIMIT (BOUNDED ? visible_end : keys)

// Runs `body` for each chunk that this thread loads of a tile of `lines` x `width` chunks. `body` may use i, line and
// chunk.
#define EACH_CHUNK(loads, lines, width, body) [[unroll]] for (uint i = 0; i < loads; i++) { \
        uint line = (THREAD + i * THREADS) / width, chunk = (THREAD + i * THREADS) % width; \
        if (lines * width % THREADS == 0 || line < lines) { body; } \
    }

// Starts and pitches count chunks.
#define LOAD_CHUNK(slot, target, start, pitch, row, width) target = uvec4(0); \
    if (!PADDED || chunk * CHUNK < width) target = READ_ALIGNED_CHUNK(slot, start + (row) * pitch + chunk)

// Keys past the end read the last key, and later get a weight of zero.
uint row_to_load(uint key) { return key_row(min(key, (BOUNDED ? max(visible_end, 1) : keys) - 1)); }

void load_keys(uint tile_key) {
    EACH_CHUNK(K_LOADS, TILE_K, K_CHUNKS,
        LOAD_CHUNK(1, k_chunks[i], k_start, k_pitch, row_to_load(tile_key + line), head_dim))
    EACH_CHUNK(V_LOADS, TILE_K, V_CHUNKS,
        LOAD_CHUNK(2, v_chunks[i], v_start, v_pitch, row_to_load(tile_key + line), value_dim);
        else if (SPARE_COLUMNS) v_chunks[i] = uvec4(packHalf2x16(vec2(0.25))))
}

// A weight of zero times an infinity in the last row of V would be NaN, so the copies of that row past the end are
// cleared.
#define CLEAR_LAST_VALUES(tile_key, clear) [[dont_flatten]] if (tile_key + TILE_K > KEY_LIMIT) { \
        EACH_CHUNK(V_LOADS, TILE_K, V_CHUNKS, if (tile_key + line >= KEY_LIMIT) clear) \
    }

// Finds this workgroup's batch, queries and range of keys.
void find_work() {
    uint batch = group_index(), query_tile = divide(batch, tiles), split = 0;
    // Under a causal mask the last queries take longest, so they start first.
    first_query = (BANDED ? tiles.x - 1 - query_tile : query_tile) * TILE_Q;
    first_row = batch * queries + first_query;
    first_key = 0;
    end_key = keys;
    if (SPLIT) {
        split = batch;
        batch = divide(split, batches);
        first_key = split * keys_per_split;
        end_key = min(first_key + keys_per_split, keys);
    }
    if (BOUNDED) {
        read_span(batch);
        uvec2 range = visible_keys(first_query, min(first_query + TILE_Q, queries) - 1);
        first_key = range.x / TILE_K * TILE_K;
        end_key = visible_end = range.y;
        if (SPLIT) {
            uint share = (end_key - min(first_key, end_key) + splits * TILE_K - 1) / (splits * TILE_K) * TILE_K;
            first_key += split * share;
            end_key = min(first_key + share, end_key);
        }
    }
    sink = first_score(batch, split);
    q_start = address(VIEW0, batch) / CHUNK;
    k_start = address(VIEW1, batch) / CHUNK;
    v_start = address(VIEW2, batch) / CHUNK;
    if (MASKED) mask_start = address(VIEW3, batch);
    if (SELECTS) visible_start = MASKED ? address(VIEW4, batch) : address(VIEW3, batch);
}

// Does that, and issues the loads of Q and of the first K and V.
void start() {
    find_work();
    EACH_CHUNK(Q_LOADS, TILE_Q, K_CHUNKS,
        LOAD_CHUNK(0, q_chunks[i], q_start, q_pitch, min(first_query + line, queries - 1), head_dim))
    load_keys(first_key);
}

uint mask_at(uint row, uint key) {
    return mask_start + min(first_query + row, queries - 1) * mask_row_pitch + key * mask_pitch;
}

float mask_element(uint row, uint key) {
    key = min(key, keys - 1);
    return !MASKED ? 0.0 : GRID_WIDTH != 0 ? grid_mask(mask_at(row, 0), key) : element3(mask_at(row, key));
}

vec4 mask_quad(uint row, uint key) {
    uint first = key < keys ? key : 0;
    if (!MASKED) {
        return vec4(0);
    } else if (view_mode(VIEW3) != CONTIGUOUS) {
        return vec4(mask_element(row, key), mask_element(row, key + 1), mask_element(row, key + 2),
            mask_element(row, key + 3));
    } else if (GRID_WIDTH != 0) {  // The four keys lie in one row of the grid.
        return quad3(mask_at(row, first % GRID_DIVISOR)) + grid_row_term(mask_at(row, 0), first);
    } else {
        return quad3(mask_at(row, first));
    }
}

uint visible_at(uint row, uint key) {
    return visible_start + min(first_query + row, queries - 1) * visible_row_pitch + key * visible_pitch;
}

uint visible_byte(uint row, uint key) {
    uint at = visible_at(row, min(key, keys - 1));
    return MASKED ? bits4(at).x : bits3(at).x;
}

// The booleans of four keys, one in each byte.
uint visible_bytes(uint row, uint key) {
    if (view_mode(MASKED ? VIEW4 : VIEW3) == CONTIGUOUS) {
        uint word = visible_at(row, key < keys ? key : 0) / 4;
        return MASKED ? words4[word] : words3[word];
    }
    return visible_byte(row, key) | visible_byte(row, key + 1) << 8 | visible_byte(row, key + 2) << 16
        | visible_byte(row, key + 3) << 24;
}

// Replaces the scores of hidden keys by `fill`.
vec4 selected(vec4 scores, uint bytes) {
    return mix(vec4(fill), scores, notEqual(bytes & uvec4(0xffu, 0xff00u, 0xff0000u, 0xff000000u), uvec4(0)));
}

// Whether the band hides any key of a tile from any query of this workgroup.
bool crosses_band(uint tile_key) {
    int nearest = int(tile_key) - int(first_query);
    return BANDED && (nearest + int(TILE_K - 1) > band_high || nearest - int(TILE_Q - 1) < band_low);
}

// Replaces scores by -inf where `distances`, a key's position minus its query's row in the tile, leave the band.
vec4 within_band(vec4 scores, ivec4 distances) {
    uvec4 above_low = uvec4(distances - (band_low + int(first_query)));
    return mix(vec4(-INF), scores, lessThanEqual(above_low, uvec4(band_high - band_low)));
}

// The same for the scores of one query and four consecutive keys.
vec4 within_band(vec4 scores, uint row, uint key) {
    return within_band(scores, int(key) - int(row) + ivec4(0, 1, 2, 3));
}

bool row_sees_nothing(uint row, float total) {
    if (!ZERO_EMPTY_ROWS) return false;
    uvec2 own = BOUNDED ? visible_keys(first_query + row, first_query + row) : uvec2(0, keys);
    return sees_nothing(total, mask_at(row, 0), max(own.x, first_key), min(own.y, end_key));
}

// The result of a guarded row whose weights all count as zero: zero, or NaN where V is not finite.
vec4 sum_with_zero_weights(uint column) {
    vec4 sum = vec4(0);
    [[dont_unroll]] for (uint key = first_key; key < end_key; key++)
        sum += times_zero(quad2((v_start + key_row(key) * v_pitch) * CHUNK + column));
    return sum;
}

// Normalises a quad of the result, unless the keys are split, runs the epilogue and stores it.
void finish_quad(uint row, uint column, vec4 sum, float total) {
    if (first_query + row >= queries || column >= value_dim) return;
    uint index = (first_row + row) * (value_dim + (SPLIT ? 4 : 0)) + column;
    [[dont_flatten]] if (GUARDED && is_not_finite(total)) sum = sum_with_zero_weights(column);
    if (!SPLIT) sum = row_sees_nothing(row, total) ? vec4(0) : normalize_sum(sum, total);
    store_with_epilogue(index, 4, sum, fetch_operands(index, 4));
}

void store_statistics(uint row, float maximum, float total) {
    if (SPLIT && first_query + row < queries) {
        vec4 statistics = vec4(maximum, total, row_sees_nothing(row, total), 0);
        store_floats((first_row + row) * (value_dim + 4) + value_dim, 4, statistics);
    }
}
