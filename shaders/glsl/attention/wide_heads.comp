#version 450
// Flash attention for heads that are too wide for one subgroup's registers, on cooperative matrices (fragments) with
// the known layout of common/fragment_layout.glsl. See tiles.glsl for the operands' layout. With one piece, operands
// are float16. With three they are float32, and common/pieces.glsl has the arithmetic.
//
// The subgroups divide the head. Each keeps its columns of Q and of the result in registers, and loads its columns of K
// and V straight into registers. Its partial scores go to shared memory, where one thread for each quad adds them up
// and leaves the weights.

#include "common/prelude.glsl"
#if PIECES == 3
#extension GL_EXT_bfloat16 : require
#extension GL_EXT_shader_explicit_arithmetic_types_int16 : require
#define CHUNK 4
#else
#define CHUNK 8
#endif

#include "attention/tiles.glsl"
#include "common/fragment_layout.glsl"
#include "common/repeat.glsl"

// A lane's four elements of a fragment's line.
#define Packed uvec2[PIECES]

#if PIECES == 3
#include "common/pieces.glsl"
#define Left LeftPieces
#define Right RightPieces

Packed part_of(uint view, uvec4 chunk, uint part) {
    return packed_pieces(pieces_with_infinities(chunk_values(view, chunk)));
}

Packed column_of(uvec4 rows[4], uint column) {
    vec4 values;
    [[unroll]] for (uint i = 0; i < 4; i++) values[i] = chunk_values(VIEW2, rows[i])[column];
    return packed_pieces(pieces_with_infinities(values));
}

Packed pack_weights(vec4 weights) { return packed_pieces(pieces_of(weights)); }
Accumulator add_to(Left a, Right b, Accumulator sum) { return sum + add_product(a, b, Accumulator(0.0)); }
#else
#define Left FragmentA
#define Right FragmentB

Packed part_of(uint view, uvec4 chunk, uint part) { return Packed(part == 0 ? chunk.xy : chunk.zw); }

uint pair_of(uvec4 first, uvec4 second, uint column) {
    return packFloat2x16(f16vec2(unpackFloat2x16(first[column / 2])[column % 2],
        unpackFloat2x16(second[column / 2])[column % 2]));
}

Packed column_of(uvec4 rows[4], uint column) {
    return Packed(uvec2(pair_of(rows[0], rows[1], column), pair_of(rows[2], rows[3], column)));
}

Packed pack_weights(vec4 weights) { return Packed(pack_halves(weights)); }

Left left_pieces(Packed upper, Packed lower) { Left a; FILL_FRAGMENT(a, upper[0], lower[0]) return a; }
Right right_pieces(Packed upper, Packed lower) { Right b; FILL_FRAGMENT(b, upper[0], lower[0]) return b; }
Accumulator add_to(Left a, Right b, Accumulator sum) { return coopMatMulAdd(a, b, sum); }
#endif

const uint SUBGROUPS = THREADS / 32, QUERY_FRAGMENTS = TILE_Q / 16, KEY_FRAGMENTS = TILE_K / 16;
// A subgroup's head takes HEAD_STEPS loads of four chunks for each row, and its values VALUE_STEPS loads of eight.
const uint HEAD_STEPS = K_CHUNKS / SUBGROUPS / 4, VALUE_STEPS = V_CHUNKS / SUBGROUPS / 8;
const uint PARTS = CHUNK / 4, HEAD_FRAGMENTS = HEAD_STEPS * PARTS, VALUE_FRAGMENTS = VALUE_STEPS * CHUNK / 2;
const uint ROW_QUADS = TILE_K / 4, QUADS = TILE_Q * ROW_QUADS;

shared vec4 partial_scores[SUBGROUPS * QUADS];
shared uvec2 weights[PIECES * QUADS];
shared float factors[TILE_Q], totals[TILE_Q];

Left q[QUERY_FRAGMENTS * HEAD_FRAGMENTS];
Accumulator results[QUERY_FRAGMENTS * VALUE_FRAGMENTS];
float maximum, total;

// Returns where a quad of scores or weights lies in shared memory. Some rows swap their halves, against bank conflicts.
uint place_of(uint row, uint quad) { return row * ROW_QUADS + (quad ^ (row ^ row / 2) % 2 * (ROW_QUADS - 4)); }

uint head_chunk(uint step) { return (gl_SubgroupID * HEAD_STEPS + step) * 4 + LANE_PART; }

void load_queries() {
    [[unroll]] for (uint i = 0; i < Q_LOADS; i++) {
        uint chunk = head_chunk(i / 2 % HEAD_STEPS), row = i / 2 / HEAD_STEPS * 16 + i % 2 * 8 + LANE_LINE;
        LOAD_CHUNK(0, q_chunks[i], q_start, q_pitch, min(first_query + row, queries - 1), head_dim);
    }
}

// Keys are permuted among the lines, so that a lane's two pairs of scores belong to four consecutive keys.
void load_own_keys(uint tile_key, uint j) {
    [[unroll]] for (uint i = 0; i < 2 * HEAD_STEPS; i++) {
        uint chunk = head_chunk(i / 2), key = tile_key + j * 16 + LANE_LINE / 2 * 4 + i % 2 * 2 + LANE_LINE % 2;
        LOAD_CHUNK(1, k_chunks[j * 2 * HEAD_STEPS + i], k_start, k_pitch, row_to_load(key), head_dim);
    }
}

// A weight of zero times an infinity would be NaN, so values past the end are zero.
void load_own_values(uint tile_key, uint j) {
    [[unroll]] for (uint i = 0; i < 4 * VALUE_STEPS; i++) {
        uint chunk = (gl_SubgroupID * VALUE_STEPS + i / 4) * 8 + LANE_LINE;
        uint key = tile_key + j * 16 + LANE_PART * 4 + i % 4;
        uvec4 loaded = uvec4(0);
        if (all(bvec2(key < KEY_LIMIT, !PADDED || chunk * CHUNK < value_dim)))
            loaded = READ_ALIGNED_CHUNK(2, v_start + key_row(key) * v_pitch + chunk);
        v_chunks[j * 4 * VALUE_STEPS + i] = loaded;
    }
}

// The two lines of the fragment of Q or K that has this number among all of the thread's.
#define LINES_OF(view, chunks, i) part_of(view, chunks[(i) / PARTS * 2], (i) % PARTS), \
    part_of(view, chunks[(i) / PARTS * 2 + 1], (i) % PARTS)

void fill_queries(uint i) { q[i] = left_pieces(LINES_OF(VIEW0, q_chunks, i)); }

void share_scores(uint j) {
    Accumulator scores[QUERY_FRAGMENTS];
    [[unroll]] for (uint b = 0; b < QUERY_FRAGMENTS; b++) scores[b] = Accumulator(0.0);
#define ADD_HEAD(d) { Right k = right_pieces(LINES_OF(VIEW1, k_chunks, j * HEAD_FRAGMENTS + d)); \
        [[unroll]] for (uint b = 0; b < QUERY_FRAGMENTS; b++) \
            scores[b] = add_to(q[b * HEAD_FRAGMENTS + d], k, scores[b]); }
    REPEAT_UP_TO_4(HEAD_FRAGMENTS, ADD_HEAD)
    [[unroll]] for (uint r = 0; r < 2 * QUERY_FRAGMENTS; r++) {
        uint place = place_of(r * 8 + LANE_LINE, j * 4 + LANE_PART);
        partial_scores[gl_SubgroupID * QUADS + place] = LINE_OF(scores[r / 2], r % 2);
    }
}

// Turns this thread's quad of scores into weights.
void weigh(uint tile_key) {
    uint row = THREAD / ROW_QUADS, key = tile_key + THREAD % ROW_QUADS * 4, place = place_of(row, THREAD % ROW_QUADS);
    vec4 x = vec4(0);
    [[unroll]] for (uint i = 0; i < SUBGROUPS; i++) x += partial_scores[i * QUADS + place];
    x *= scale;
    if (CAPPED) x = capped(x);
    if (SELECTS) x = selected(x, visible_bytes(row, key));
    if (MASKED) x += mask_quad(row, key);
    x = keep_lanes(x, KEY_LIMIT - min(key, KEY_LIMIT), vec4(-INF));
    if (BANDED) x = within_band(x, row, key);

    float previous = maximum;
    maximum = max(max(max(x.x, x.y), max(x.z, x.w)), previous);
    [[unroll]] for (uint lane = 1; lane < ROW_QUADS; lane *= 2)
        maximum = max(maximum, subgroupShuffleXor(maximum, lane));
    float shift = softmax_shift(maximum), factor = exp(previous - shift);
    x = exp(x - shift);
    Packed pieces = pack_weights(x);
    [[unroll]] for (uint piece = 0; piece < PIECES; piece++) weights[piece * QUADS + place] = pieces[piece];
    total = total * factor + (x.x + x.y) + (x.z + x.w);
    if (THREAD % ROW_QUADS == 0) factors[row] = factor;
}

Packed weights_at(uint row, uint j) {
    Packed pieces;
    [[unroll]] for (uint piece = 0; piece < PIECES; piece++)
        pieces[piece] = weights[piece * QUADS + place_of(row, j * 4 + LANE_PART)];
    return pieces;
}

// A lane takes a chunk's columns as the lines of consecutive fragments.
Right value_fragment(uint j, uint w) {
    uvec4 rows[4];
    [[unroll]] for (uint i = 0; i < 4; i++) rows[i] = v_chunks[(j * VALUE_STEPS + 2 * w / CHUNK) * 4 + i];
    return right_pieces(column_of(rows, 2 * w % CHUNK), column_of(rows, 2 * w % CHUNK + 1));
}

void add_values(uint j) {
    Left own[QUERY_FRAGMENTS];
    [[unroll]] for (uint b = 0; b < QUERY_FRAGMENTS; b++)
        own[b] = left_pieces(weights_at(b * 16 + LANE_LINE, j), weights_at(b * 16 + 8 + LANE_LINE, j));
#define ADD_COLUMNS(w) { Right v = value_fragment(j, w); [[unroll]] for (uint b = 0; b < QUERY_FRAGMENTS; b++) \
        results[b * VALUE_FRAGMENTS + w] = add_to(own[b], v, results[b * VALUE_FRAGMENTS + w]); }
    REPEAT_UP_TO_4(VALUE_FRAGMENTS, ADD_COLUMNS)
}

void shrink_results() {
    [[unroll]] for (uint b = 0; b < QUERY_FRAGMENTS; b++) {
        Accumulator each = Accumulator(0.0);
        [[unroll]] for (uint e = 0; e < 8; e++) each[e] = factors[b * 16 + e / 4 * 8 + LANE_LINE];
        [[unroll]] for (uint w = 0; w < VALUE_FRAGMENTS; w++)
            results[b * VALUE_FRAGMENTS + w] = results[b * VALUE_FRAGMENTS + w] * each;
    }
}

// Two fragments give a lane one quad of each of two neighbouring chunks, in two rows. A dynamic index would spill
// `results` to memory, so each round finishes the first two and shifts the rest down.
void finish_queries() {
    if (THREAD < QUADS) {
        [[unroll]] for (uint lane = 1; lane < ROW_QUADS; lane *= 2) total += subgroupShuffleXor(total, lane);
        if (THREAD % ROW_QUADS == 0) {
            totals[THREAD / ROW_QUADS] = total;
            store_statistics(THREAD / ROW_QUADS, maximum, total);
        }
    }
    barrier();
    [[dont_unroll]] for (uint first = 0; first < QUERY_FRAGMENTS * VALUE_FRAGMENTS; first += 2) {
        uint row = first / VALUE_FRAGMENTS * 16 + LANE_LINE, line = first % VALUE_FRAGMENTS * 2;
        uint column = ((gl_SubgroupID * VALUE_STEPS + line / CHUNK) * 8 + 2 * LANE_PART) * CHUNK + line % CHUNK;
#define FINISH(i) finish_quad(row + i / 2 * 8, column + i % 2 * CHUNK, QUAD_OF(results[0], results[1], i), \
        totals[row + i / 2 * 8])
        REPEAT_UP_TO_4(4, FINISH)
        [[unroll]] for (uint i = 2; i < QUERY_FRAGMENTS * VALUE_FRAGMENTS; i++) results[i - 2] = results[i];
    }
}

void main() {
    if (group_index() >= groups) return;
    find_work();
    load_queries();
#define LOAD_FIRST(j) load_own_keys(first_key, j); load_own_values(first_key, j)
    REPEAT_UP_TO_4(KEY_FRAGMENTS, LOAD_FIRST)
    REPEAT_UP_TO_8(QUERY_FRAGMENTS * HEAD_FRAGMENTS, fill_queries)
    [[unroll]] for (uint i = 0; i < QUERY_FRAGMENTS * VALUE_FRAGMENTS; i++) results[i] = Accumulator(0.0);
    maximum = sink;
    total = THREAD % ROW_QUADS == 0 ? first_weight(sink) : 0.0;

    uint tile_key = first_key;
    [[dont_unroll]] do {
#define SCORE(j) share_scores(j); load_own_keys(tile_key + TILE_K, j)
        REPEAT_UP_TO_4(KEY_FRAGMENTS, SCORE)
        barrier();
        if (QUADS == THREADS || THREAD < QUADS) weigh(tile_key);
        barrier();
        shrink_results();
        tile_key += TILE_K;
#define ADD_VALUES(j) add_values(j); load_own_values(tile_key, j)
        REPEAT_UP_TO_4(KEY_FRAGMENTS, ADD_VALUES)
    } while (tile_key < end_key);

    finish_queries();
}

/* variants
[attention_wide_heads]
defines = { COOPMAT = 1, INPUTS = 7, PIECES = 1 }
axes.size = { small = { STEPS = 4 }, large = { STEPS = 16 } }

[attention_wide_heads_bf16x6]
defines = { COOPMAT = 1, INPUTS = 7, PIECES = 3 }
axes.size = { small = { STEPS = 4 }, large = { STEPS = 16 } }
*/
