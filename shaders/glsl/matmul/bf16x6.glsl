// Shared by bf16x6.comp and f16x3.comp: a tiled matmul in float32, on cooperative matrices (fragments) of bfloat16 with
// the known layout of common/fragment_layout.glsl. See tiles.glsl for the operands' layout, and common/pieces.glsl for
// the arithmetic. B must have whole chunks along its columns. The pieces of an infinity are NaN, so the host sets
// RECOMPUTE_NANS. The including shader defines SHARED_SIZE, which holds at least two buffers.
//
// A workgroup computes a TILE_M x TILE_N tile. Each subgroup computes all the tile's rows and 32 of its columns. A's
// pieces pass through shared memory, double-buffered. B is loaded straight into registers: a lane takes four
// consecutive columns as the lines of its two fragments, and so ends with eight consecutive columns of a row.

#define CHUNK 4
#include "matmul/tiles.glsl"
#include "common/fragment_layout.glsl"
#include "common/pieces.glsl"
#include "common/repeat.glsl"

// A row holds its first pieces, then its second and its third, and 16 bytes of padding against bank conflicts.
const uint A_PITCH = 3 * A_CHUNKS + 2, BUFFER_SIZE = TILE_M * A_PITCH;
const uint FRAGMENTS_M = TILE_M / 16, K_STEPS = TILE_K / K_SLICES / 16;

shared uvec2 tile[SHARED_SIZE];

Accumulator sums[FRAGMENTS_M * 2];
uvec4 b_prefetched[K_STEPS * 4];
uint b_start, last_k0;

#define OWN_SLICE (K_SLICES == 1 ? 0 : gl_SubgroupID / (TILE_N / 32))
#define SUBGROUP_IN_SLICE (K_SLICES == 1 ? gl_SubgroupID : gl_SubgroupID % (TILE_N / 32))

void store_shared(uint buffer_base) {
    uint at = buffer_base + a_line(0) * A_PITCH + THREAD % A_CHUNKS;
    [[unroll]] for (uint i = 0; i < A_LOADS; i++) {
        uvec2 pieces[3] = packed_pieces(pieces_of(chunk_values(VIEW0, a_chunks[i])));
        if (has_a_line(i)) {
            [[unroll]] for (uint piece = 0; piece < 3; piece++)
                tile[at + i * A_STEP * A_PITCH + piece * A_CHUNKS] = pieces[piece];
        }
    }
}

// Loads the four rows of B that this lane holds in one step of 16.
void load_b_step(uint k0, uint step) {
    [[unroll]] for (uint i = 0; i < 4; i++) {
        uint k = k0 + (OWN_SLICE * K_STEPS + step) * 16 + i / 2 * 8 + 2 * LANE_PART + i % 2;
        uvec4 chunk = uvec4(0);
        if (within_k(k)) chunk = READ_ALIGNED_CHUNK(1, b_start + k * in_chunks(b_k_pitch));
        b_prefetched[step * 4 + i] = chunk;
    }
}

// Past the end it returns the start of the last iteration, because a branch would part the loads from the arithmetic.
uint k0_after(uint k0, uint iterations) { return min(k0 + iterations * TILE_K, last_k0); }

RightPieces b[2 * K_STEPS];

void split_b() {
    [[unroll]] for (uint step = 0; step < K_STEPS; step++) {
        mat4 rows;
        [[unroll]] for (uint i = 0; i < 4; i++) rows[i] = chunk_values(VIEW1, b_prefetched[step * 4 + i]);
        mat4 lines = transpose(rows);
        b[2 * step] = right_pieces(pieces_of(lines[0]), pieces_of(lines[1]));
        b[2 * step + 1] = right_pieces(pieces_of(lines[2]), pieces_of(lines[3]));
    }
}

// Multiplies one row of fragments.
void multiply(uint buffer_base, uint i) {
    LeftPieces a[K_STEPS];
    [[unroll]] for (uint step = 0; step < K_STEPS; step++) {
        uint at = buffer_base + i * 16 * A_PITCH + (OWN_SLICE * K_STEPS + step) * 4;
        coopMatLoad(a[step].first, tile, at, A_PITCH, BY_ROWS);
        coopMatLoad(a[step].second, tile, at + A_CHUNKS, A_PITCH, BY_ROWS);
        coopMatLoad(a[step].third, tile, at + 2 * A_CHUNKS, A_PITCH, BY_ROWS);
    }
    [[unroll]] for (uint j = 0; j < 2; j++) {
        Accumulator sum = Accumulator(0.0);
        [[unroll]] for (uint step = 0; step < K_STEPS; step++) sum = add_small_products(a[step], b[2 * step + j], sum);
        [[unroll]] for (uint step = 0; step < K_STEPS; step++) sum = add_large_product(a[step], b[2 * step + j], sum);
        sums[2 * i + j] += sum;
    }
}

void start_sums() {
    uint batch = choose_tile(), column = first_column + SUBGROUP_IN_SLICE * 32 + LANE_LINE * 4;
    last_k0 = first_k + (end_k - first_k - 1) / TILE_K * TILE_K;
    start_a(batch);
    b_start = in_chunks(address(VIEW1, batch) + (column < columns ? column : 0));
    [[unroll]] for (uint i = 0; i < FRAGMENTS_M * 2; i++) sums[i] = Accumulator(0.0);
}

// Adds the tiles that start from `k0` up to `end`, and returns the start of the next.
uint add_six_products(uint k0, uint end) {
    load_a(k0);
    [[unroll]] for (uint step = 0; step < K_STEPS; step++) load_b_step(k0, step);
    store_shared(0);
    load_a(k0_after(k0, 1));
    uint current = 0;
    [[dont_unroll]] do {
        barrier();
        split_b();
        [[unroll]] for (uint step = 0; step < K_STEPS; step++) load_b_step(k0_after(k0, 1), step);
        store_shared(BUFFER_SIZE - current);
        load_a(k0_after(k0, 2));
#define MULTIPLY(i) multiply(current, i)
        REPEAT_UP_TO_8(FRAGMENTS_M, MULTIPLY)
        current = BUFFER_SIZE - current;
        k0 += TILE_K;
    } while (k0 < end);
    return k0;
}

// Runs the epilogue on 16 rows, and stores them. A dynamic index would spill `sums` to memory, so it finishes the first
// entries and shifts the rest down.
void finish_rows(uint row, uint column) {
    OutputQuad out_quads[4];
    EpilogueOperands operands[4];
    [[unroll]] for (uint i = 0; i < 4; i++) {
        out_quads[i] = locate_quad(row + i / 2 * 8 + LANE_LINE, column + i % 2 * 4);
        operands[i] = operands_at(out_quads[i]);
    }
    vec4 quads[4];
    bool has_nans = false;
    [[unroll]] for (uint i = 0; i < 4; i++) {
        quads[i] = QUAD_OF(sums[0], sums[1], i);
        has_nans = any(bvec2(has_nans, any(isnan(quads[i]))));
    }
    [[dont_flatten]] if (has_nans) [[dont_unroll]] for (uint i = 0; i < 4; i++) {
        vec4 own = recompute_nans(locate_quad(row + i / 2 * 8 + LANE_LINE, column + i % 2 * 4), quads[0]);
        quads = vec4[4](quads[1], quads[2], quads[3], own);
    }
#define FINISH(i) { vec4 result = run_epilogue(quads[i], operands[i]); \
        if (out_quads[i].count > 0) store_floats(out_quads[i].index, out_quads[i].count, result); }
    REPEAT_UP_TO_4(4, FINISH)
    [[unroll]] for (uint j = 2; j < FRAGMENTS_M * 2; j++) sums[j - 2] = sums[j];
}

void finish() {
    uint own_rows = min(rows - first_row, TILE_M);
    [[dont_unroll]] for (uint row = 0; row < own_rows; row += 16)
        finish_rows(row, SUBGROUP_IN_SLICE * 32 + LANE_PART * 8);
}
