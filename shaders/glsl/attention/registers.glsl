// Shared by coopmat_regs.comp and bf16x6.comp: the online softmax of flash attention on cooperative matrices
// (fragments) with the known layout of common/fragment_layout.glsl. See tiles.glsl for the operands' layout.
//
// Each subgroup computes its own QUERY_FRAGMENTS x 16 queries, so scores, weights and softmax statistics stay in its
// registers. Only Q, K and V pass through shared memory. A lane has LINES queries, and for each a quad of scores in
// each of KEY_FRAGMENTS. That may be at most 16 quads.

#include "attention/tiles.glsl"
#include "common/fragment_layout.glsl"
#include "common/repeat.glsl"

const uint QUERY_FRAGMENTS = TILE_Q / 16 / (THREADS / LANES), HEAD_FRAGMENTS = HEAD_DIM / 16,
    KEY_FRAGMENTS = TILE_K / 16, VALUE_FRAGMENTS = VALUE_DIM / 16;
const uint LINES = 2 * QUERY_FRAGMENTS, SCORE_QUADS = LINES * KEY_FRAGMENTS;

// Scores of float16 operands are far from overflow unless a mask or a fill replaces them. They then stay UNSCALED, and
// one FMA scales each, subtracts the maximum, and turns it into a power of two.
layout(constant_id = 23) const bool POSITIVE_SCALE = false;
const bool UNSCALED = uint(CHUNK != 8) + uint(MASKED) + uint(SELECTS) + uint(CAPPED) + uint(SINKS) == 0
    ? POSITIVE_SCALE : false;
const float LOG2_E = 1.44269504;

uint own_row, visible[SCORE_QUADS];
vec4 x[SCORE_QUADS];  // the masks, then the scores, and then the weights
float maximum[LINES], total[LINES], factors[LINES];
Accumulator results[QUERY_FRAGMENTS * VALUE_FRAGMENTS];

// The row of shared memory that holds a key. Keys are permuted so that a lane's two pairs of scores belong to four
// consecutive keys, which are one quad of the mask.
uint shared_row(uint key) { return (key & ~14u) | (key & 2) << 2 | (key & 12) >> 1; }

uint row_of(uint quad) { return own_row + quad / KEY_FRAGMENTS * 8 + LANE_LINE; }
uint key_of(uint quad) { return quad % KEY_FRAGMENTS * 16 + LANE_PART * 4; }

void start_queries() {
    start();
    own_row = gl_SubgroupID * QUERY_FRAGMENTS * 16;
    [[unroll]] for (uint i = 0; i < QUERY_FRAGMENTS * VALUE_FRAGMENTS; i++) results[i] = Accumulator(0.0);
    [[unroll]] for (uint r = 0; r < LINES; r++) {
        maximum[r] = sink;
        total[r] = LANE_PART == 0 ? first_weight(sink) : 0.0;
    }
}

void load_mask(uint tile_key, uint quad) {
    if (MASKED) x[quad] = mask_quad(row_of(quad), tile_key + key_of(quad));
    if (SELECTS) visible[quad] = visible_bytes(row_of(quad), tile_key + key_of(quad));
}

void load_masks(uint tile_key) {
#define LOAD_MASK(quad) load_mask(tile_key, quad)
    REPEAT_UP_TO_16(SCORE_QUADS, LOAD_MASK)
}

// Takes the dot products of one fragment of queries with one of keys.
void set_scores(uint b, uint j, Accumulator products) {
    [[unroll]] for (uint line = 0; line < 2; line++) {
        uint quad = (2 * b + line) * KEY_FRAGMENTS + j;
        vec4 scaled = LINE_OF(products, line) * (UNSCALED ? 1.0 : scale);
        if (CAPPED) scaled = capped(scaled);
        if (SELECTS) scaled = selected(scaled, visible[quad]);
        x[quad] = MASKED ? x[quad] + scaled : scaled;
    }
}

float row_maximum(vec4 quad) {
    float value = max(max(quad.x, quad.y), max(quad.z, quad.w));
    value = max(value, subgroupShuffleXor(value, 1));
    return max(value, subgroupShuffleXor(value, 2));
}

void weigh_line(uint r) {
    vec4 highest = x[r * KEY_FRAGMENTS];
    [[unroll]] for (uint j = 1; j < KEY_FRAGMENTS; j++) highest = max(highest, x[r * KEY_FRAGMENTS + j]);
    float previous = maximum[r];
    maximum[r] = max(previous, row_maximum(highest));
    float shift = softmax_shift(maximum[r]), rate = scale * LOG2_E;
    // The FMA does not round its product, so the maximum's own exponent is the rounding error of `shift * rate`. Where
    // that could overflow, the scores' own errors are as large, and a power of two, which is exact, does as well.
    if (UNSCALED && abs(shift * rate) > 16777216.0) rate = uintBitsToFloat(floatBitsToUint(rate) & 0x7f800000u);
    factors[r] = UNSCALED ? exp2((previous - shift) * rate) : exp(previous - shift);
    [[unroll]] for (uint j = 0; j < KEY_FRAGMENTS; j++) {
        vec4 scores = x[r * KEY_FRAGMENTS + j];
        x[r * KEY_FRAGMENTS + j] = UNSCALED ? exp2(fma(scores, vec4(rate), vec4(-shift * rate))) : exp(scores - shift);
    }
}

// Whether all queries see all keys of a tile, and another tile follows.
bool is_inner(uint tile_key) { return tile_key + TILE_K < end_key && !crosses_band(tile_key); }

// Sets the scores to -inf of the keys that lie past the end or outside the band.
void hide_keys(uint tile_key) {
    [[dont_flatten]] if (tile_key + TILE_K > KEY_LIMIT) {
        [[unroll]] for (uint i = 0; i < SCORE_QUADS; i++)
            x[i] = keep_lanes(x[i], KEY_LIMIT - min(tile_key + key_of(i), KEY_LIMIT), vec4(-INF));
    }
    [[dont_flatten]] if (BANDED && crosses_band(tile_key)) {
        [[unroll]] for (uint i = 0; i < SCORE_QUADS; i++) x[i] = within_band(x[i], row_of(i), tile_key + key_of(i));
    }
}

// Turns the scores into weights, and finds the factors by which the earlier results shrink. The caller adds the
// weights to `total`, of which each of a line's four lanes holds a part.
void weigh() { REPEAT_UP_TO_4(LINES, weigh_line) }

Accumulator row_factors(uint b) {
    Accumulator each = Accumulator(0.0);
    [[unroll]] for (uint e = 0; e < 8; e++) each[e] = factors[2 * b + e / 4];
    return each;
}

void add_totals(uint r) {
    total[r] += subgroupShuffleXor(total[r], 1);
    total[r] += subgroupShuffleXor(total[r], 2);
    if (LANE_PART == 0)
        store_statistics(own_row + r * 8 + LANE_LINE, UNSCALED ? maximum[r] * scale : maximum[r], total[r]);
}

// Neighbouring lanes exchange one pair each, which leaves both with four consecutive columns.
void finish_first_fragment(uint r, uint first_column) {
    bool odd = LANE_PART % 2 != 0;
    vec4 own = LINE_OF(results[r / 2 * VALUE_FRAGMENTS], r % 2);
    vec2 other = subgroupShuffleXor(odd ? own.xy : own.zw, 1);
    uint row = own_row + r * 8 + LANE_LINE, column = first_column + LANE_PART % 2 * 8 + LANE_PART / 2 * 4;
    finish_quad(row, column, odd ? vec4(other, own.zw) : vec4(own.xy, other), total[r]);
}

// Code that runs once costs the time to fetch it, so this loop stays rolled. A dynamic index would spill `results` to
// memory, so each round finishes the first fragments and shifts the rest down.
void finish_queries() {
    REPEAT_UP_TO_4(LINES, add_totals)
    [[dont_unroll]] for (uint column = 0; column < value_dim; column += 16) {
#define FINISH_LINE(r) finish_first_fragment(r, column)
        REPEAT_UP_TO_4(LINES, FINISH_LINE)
        [[unroll]] for (uint i = 1; i < QUERY_FRAGMENTS * VALUE_FRAGMENTS; i++) {
            if (i % VALUE_FRAGMENTS != 0) results[i - 1] = results[i];
        }
    }
}
