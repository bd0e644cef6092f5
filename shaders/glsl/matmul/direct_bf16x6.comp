#version 450
// Direct convolution in float32; see direct.glsl, and common/pieces.glsl for the arithmetic. A pixel is split into its
// pieces once, on its way to shared memory. DEPTH is 1.
//
// The weights are the matrix [taps * channels, filters] of an implicit GEMM, with whole chunks along its filters. They
// are loaded straight into registers: a lane takes four consecutive filters as the lines of its two fragments.

#include "common/prelude.glsl"
#extension GL_EXT_bfloat16 : require
#extension GL_EXT_shader_explicit_arithmetic_types_int16 : require

#define CHUNK 4
#define PIECES 3
#include "matmul/direct.glsl"
#include "common/pieces.glsl"
#include "common/repeat.glsl"

uint own_weights;
uvec4 weights[4];
LeftPieces left[2];

void store_patch() {
    uint at = THREAD % CHUNKS / 4 * PLANE + THREAD / CHUNKS * 4 + THREAD % 4;
    [[unroll]] for (uint i = 0; i < LOADS; i++) {
        uvec2 pieces[3] = packed_pieces(pieces_with_infinities(chunk_values(VIEW0, pixel_chunks[i])));
        if (past_patch(i)) continue;
        [[unroll]] for (uint piece = 0; piece < 3; piece++)
            tile[at + i * LOAD_STEP * 4 + piece * PIECE_PITCH] = pieces[piece];
    }
}

// Loads this lane's four filters of one tap, for four channels from `channel` on.
void load_weights(uint tap, uint channel) {
    uint at = own_weights + (tap * channels + channel) * weight_pitch;
    [[unroll]] for (uint i = 0; i < 4; i++) {
        uvec4 chunk = uvec4(0);
        if (channel < channels) chunk = READ_ALIGNED_CHUNK(1, at + i * weight_pitch);
        weights[i] = chunk;
    }
}

void split_weights() {
    mat4 by_channel;
    [[unroll]] for (uint i = 0; i < 4; i++) by_channel[i] = chunk_values(VIEW1, weights[i]);
    mat4 lines = transpose(by_channel);
    [[unroll]] for (uint i = 0; i < 2; i++)
        left[i] = left_pieces(pieces_with_infinities(lines[2 * i]), pieces_with_infinities(lines[2 * i + 1]));
}

PieceB pixel_piece(uint at) {
    PieceB piece;
    uvec2 upper = tile[at], lower = tile[at + ROWS * PATCH_WIDTH * 4];
    FILL_PACKED_PIECE(piece, upper, lower)
    return piece;
}

void multiply(uint at, uint row) {
    at += row * PATCH_WIDTH * 4;
    RightPieces pixels = RightPieces(pixel_piece(at), pixel_piece(at + PIECE_PITCH), pixel_piece(at + 2 * PIECE_PITCH));
    [[unroll]] for (uint i = 0; i < 2; i++) sums[2 * row + i] += add_product(left[i], pixels, Accumulator(0.0));
}

// Multiplies by the weights that have been loaded, and loads the next. After the last tap, `channel` moves on.
void add_tap(uint strip, uint x, uint y, inout uint channel) {
    bool is_last = all(bvec2(x + 1 == WINDOW_WIDTH, y + 1 == WINDOW_HEIGHT));
    split_weights();
    channel += is_last ? 16 * K_SLICES : 0;
    load_weights(is_last ? 0 : y * WINDOW_WIDTH + x + 1, channel);
#define MULTIPLY(row) multiply(strip + (y * PATCH_WIDTH + x) * 4, row)
    REPEAT_UP_TO_8(ROWS, MULTIPLY)
}

void main() {
    if (group_index() >= groups) return;
    Work work = find_work();
    uint iteration = work.iteration, channel = (iteration * K_SLICES + work.slice) * 16 + LANE_PART * 4;
    locate_patch(work);
    load_patch(iteration, work.end);

    // Filters past the end read the first ones, and their results are dropped.
    uint first_filter = work.filter_set * 32 + LANE_LINE * 4;
    own_weights = (address(VIEW1, 0) + (first_filter < filters ? first_filter : 0)) / CHUNK;
    load_weights(0, channel);
    [[unroll]] for (uint i = 0; i < 2 * ROWS; i++) sums[i] = Accumulator(0.0);

    uint strip = strip_start(work.slice);
    [[dont_unroll]] do {
        barrier();
        store_patch();
        barrier();
        load_patch(++iteration, work.end);
        [[dont_unroll]] for (uint y = 0; y < WINDOW_HEIGHT; y++) {
#define ADD_TAP(x) add_tap(strip, x, y, channel)
            REPEAT_UP_TO_4(WINDOW_WIDTH, ADD_TAP)
        }
    } while (iteration < work.end);
    store_results(work);
}

/* variants
[matmul_direct_bf16x6]
defines = { COOPMAT = 1 }
axes.size = { small = { INPUTS = 3, STEPS = 4 }, large = { INPUTS = 7, STEPS = 16 } }
*/
