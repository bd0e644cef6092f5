#version 450
// Large matrix product and convolution on matrix units whose fragments lie as common/lines.glsl says.
// See tiles.glsl for the layout. B's chunks are whole and run along its depth, and TILE_K is 64.
//
// Shared memory's bandwidth is what bounds units.comp. Here only A passes through it, in two buffers with one barrier
// a step. Each subgroup takes all the tile's rows and 32 of its columns, which it loads straight into registers, and
// the results leave from registers too. The columns are dealt out so that a lane ends with two whole quads of a row.

#include "common/prelude.glsl"

#define CHUNK 8
#include "matmul/tiles.glsl"
#include "common/lines.glsl"

// The output's elements lie in aligned runs of eight. In float16, a lane's quads are then neighbours and share a store.
layout(constant_id = 8) const bool OUTPUT_CHUNKS = false;
const bool PAIRED = OUTPUT_CHUNKS ? NATIVE_HALVES : false;
const uint LANE_PITCH = PAIRED ? 8 : 4, QUAD_PITCH = PAIRED ? 4 : 16;

// A step has two slabs, its even chunks and its odd ones, so that the first load of a column brings in a whole cache
// line. A slab gives a chunk to each of the four lanes that share a line. A turn is a band of 16 rows in one slab.
const uint BANDS = TILE_M / 16, TURNS = 2 * BANDS;
const uint A_PITCH = A_CHUNKS + 1, BUFFER_SIZE = TILE_M * A_PITCH;

// How far reads of A and loads of B run ahead, and the turns at which A is stashed and loaded again. They were chosen
// by timing. The driver's schedule is touchy: a neighbouring turn can cost a fifth, and a rewording of the loop 5%.
const uint TURNS_AHEAD = 2, SLABS_AHEAD = TILE_N == 256 ? 2 : 1;
const uint BARRIER_TURN = TURNS - TURNS_AHEAD, LAST_TURN = TURNS - 1;
#define BY_TILE(of_128_rows, of_64_by_256, others) \
    (TILE_M == 128 ? (of_128_rows) : TILE_M != 64 ? (others) : TILE_N == 256 ? (of_64_by_256) : (others))
const uint STASH_TURN = PACKED ? BY_TILE(1, BARRIER_TURN, BARRIER_TURN) : BY_TILE(0, BARRIER_TURN, 1);
const uint LOAD_TURN = PACKED ? BY_TILE(1, LAST_TURN, LAST_TURN) : BY_TILE(0, BARRIER_TURN, LAST_TURN);

shared uvec4 tile[2 * BUFFER_SIZE];

Sums sums[BANDS * 2];
FragmentA a_ahead[TURNS_AHEAD * 2];
uvec4 b_ahead[SLABS_AHEAD * 4];
uint own_column, b_columns[4], last_step;

// Spreads a chunk's words, so that coopMatLoad gives them all to the lane that holds the same chunk of B.
void stash(uint buffer_base) {
    uint chunk = THREAD % A_CHUNKS, at = buffer_base + a_line(0) * A_PITCH + chunk % 2 * 4;
    [[unroll]] for (uint i = 0; i < A_LOADS; i++) {
        uvec4 words = in_pairs_order(a_chunks[i]);
        if (has_a_line(i)) {
            [[unroll]] for (uint w = 0; w < 4; w++) tile[at + i * A_STEP * A_PITCH + w][chunk / 2] = words[w];
        }
    }
}

void read_turn(uint buffer_base, uint turn) {
    uint at = buffer_base + turn % BANDS * 16 * A_PITCH + turn / BANDS * 4;
    coopMatLoad(a_ahead[turn % TURNS_AHEAD * 2], tile, at, A_PITCH, BY_ROWS);
    coopMatLoad(a_ahead[turn % TURNS_AHEAD * 2 + 1], tile, at + 2, A_PITCH, BY_ROWS);
}

// Loads past the last step repeat it, since a branch would keep a driver from spreading them among the products.
uint step_after(uint tile_k, uint steps) { return min(tile_k + steps * TILE_K, last_step); }

void load_slab(uint tile_k, uint slab) {
    uint offset = tile_k / CHUNK + slab;
    [[unroll]] for (uint i = 0; i < 4; i++) {
        uvec4 chunk = uvec4(0);
        if (within_depth(tile_k + (2 * LANE_PART + slab) * CHUNK)) chunk = CHUNK_NUMBER(1, b_columns[i] + offset);
        b_ahead[slab % SLABS_AHEAD * 4 + i] = chunk;
    }
}

// A lane's codes for both slabs lie together, in one block. They take few registers, and are loaded a step ahead.
uvec4 codes[4], next_codes[4];
uvec2 scales[4], next_scales[4];
uint scale_columns[4];

void load_step_of_codes(uint tile_k) {
    uint k = tile_k + 2 * LANE_PART * CHUNK;
    [[unroll]] for (uint i = 0; i < 4; i++) {
        uint at = b_columns[i] + tile_k / (2 * CHUNK);
        next_codes[i] = uvec4(0);
        next_scales[i] = uvec2(0);
        if (!within_depth(k)) continue;
        next_codes[i] = BITS == 8 ? quads1[at] : BITS == 4 ? pairs1[at].xyxy : uvec4(words1[at]);
        next_scales[i] = scale_words(scale_columns[i] + scale_offset(k));
    }
}

uvec4 b_halves(uint slab, uint i) {
    if (!PACKED) return b_ahead[slab % SLABS_AHEAD * 4 + i];
    uvec2 second = BITS == 8 ? codes[i].zw : BITS == 4 ? codes[i].yy : codes[i].xx >> 16;
    return dequantised_halves(slab == 0 ? codes[i].xy : second, scales[i]);
}

void multiply(uint tile_k, uint current, uint next) {
    FragmentB b[4];
    if (PACKED) {
        codes = next_codes;
        scales = next_scales;
        load_step_of_codes(step_after(tile_k, 1));
    }
    [[unroll]] for (uint turn = 0; turn < TURNS; turn++) {
        uint slab = turn / BANDS, band = turn % BANDS;
        if (band == 0) {
            [[unroll]] for (uint j = 0; j < 2; j++) {
                uvec4 upper = b_halves(slab, 2 * j), lower = b_halves(slab, 2 * j + 1);
                FragmentB first, second;
                FILL(first, upper.xy, lower.xy)
                FILL(second, upper.zw, lower.zw)
                b[j] = first;
                b[2 + j] = second;
            }
        }
        uint later_slab = slab + SLABS_AHEAD;
        if (!PACKED && band == BANDS - 1) load_slab(step_after(tile_k, later_slab / 2), later_slab % 2);
        if (turn == STASH_TURN) stash(next);
        if (turn == LOAD_TURN) load_a(step_after(tile_k, 2));
        FragmentA first = a_ahead[turn % TURNS_AHEAD * 2], second = a_ahead[turn % TURNS_AHEAD * 2 + 1];
        [[unroll]] for (uint j = 0; j < 2; j++) sums[2 * band + j] = coopMatMulAdd(first, b[j], sums[2 * band + j]);
        [[unroll]] for (uint j = 0; j < 2; j++) sums[2 * band + j] = coopMatMulAdd(second, b[2 + j], sums[2 * band + j]);
        if (turn == BARRIER_TURN) barrier();
        read_turn(turn + TURNS_AHEAD < TURNS ? current : next, (turn + TURNS_AHEAD) % TURNS);
    }
}

// Finishes two bands. An index that a driver cannot fold would send the sums to memory, so the next move to the front.
// Where all the quads exist, they need no branches between them.
void finish_bands(uint row, bool whole) {
    Place places[8];
    Operands operands[8];
    [[unroll]] for (uint i = 0; i < 8; i++) {
        uint own_row = row + i / 2 * 8 + LANE_LINE, column = own_column + i % 2 * QUAD_PITCH;
        places[i] = whole ? place_inside(own_row, column) : place_of(own_row, column);
        operands[i] = operands_at(places[i]);
    }
    [[unroll]] for (uint i = 0; i < 8; i += 2) {
        vec4 left = run_program(repaired(places[i], LINE_OF(sums[i / 4 * 2], i / 2 % 2)), operands[i]);
        vec4 right = run_program(repaired(places[i + 1], LINE_OF(sums[i / 4 * 2 + 1], i / 2 % 2)), operands[i + 1]);
        if (!whole && places[i].count == 0) continue;
        if (PAIRED) {
            store_chunk(places[i].index, left, right);
        } else {
            store_floats(places[i].index, places[i].count, left);
            if (whole || places[i + 1].count > 0) store_floats(places[i + 1].index, places[i + 1].count, right);
        }
    }
    [[unroll]] for (uint j = 4; j < BANDS * 2; j++) sums[j - 4] = sums[j];
}

void main() {
    if (group_index() >= groups) return;
    uint batch = choose_tile();
    last_step = first_k + (last_k - first_k - 1) / TILE_K * TILE_K;
    own_column = gl_SubgroupID * 32 + LANE_PART * LANE_PITCH;
    start_a(batch);
    load_a(first_k);
    [[unroll]] for (uint i = 0; i < 4; i++) {
        uint dealt = LANE_LINE / 2 * LANE_PITCH + i / 2 * QUAD_PITCH + i % 2 * 2 + LANE_LINE % 2;
        uint column = min(first_column + gl_SubgroupID * 32 + dealt, columns - 1);
        uint start = address(VIEW1, batch) + column * b_column_pitch;
        b_columns[i] = PACKED ? start / max(2 * BITS, 1) + LANE_PART : in_chunks(start) + 2 * LANE_PART;
        if (PACKED) scale_columns[i] = address(VIEW2, 0) + column * scale_pitch;
    }
    if (PACKED) load_step_of_codes(first_k);
    else [[unroll]] for (uint slab = 0; slab < SLABS_AHEAD; slab++) load_slab(first_k, slab);
    [[unroll]] for (uint i = 0; i < BANDS * 2; i++) sums[i] = Sums(0.0);
    stash(0);
    load_a(step_after(first_k, 1));
    barrier();
    [[unroll]] for (uint turn = 0; turn < TURNS_AHEAD; turn++) read_turn(0, turn);

    uint tile_k = first_k, current = 0;
    [[dont_unroll]] do {
        multiply(tile_k, current, BUFFER_SIZE - current);
        current = BUFFER_SIZE - current;
        tile_k += TILE_K;
    } while (tile_k < last_k);

    if (first_column + own_column >= columns) return;
    uint row = 0, own_rows = min(rows - first_row, TILE_M);
    uint whole_rows = PAIRED || first_column + own_column + QUAD_PITCH < columns ? own_rows : 0;
    [[dont_unroll]] for (; row + 32 <= whole_rows; row += 32) finish_bands(row, true);
    [[dont_unroll]] for (; row < own_rows; row += 32) finish_bands(row, false);
}

/* variants
[matmul_coopmat_regs]
defines = { MATRIX_UNITS = 1 }
axes.size = { small = { INPUTS = 3, STEPS = 4 }, large = { INPUTS = 7, STEPS = 16 } }
*/
