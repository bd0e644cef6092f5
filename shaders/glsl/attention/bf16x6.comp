#version 450
// Flash attention in float32, on cooperative matrices of bfloat16. See registers.glsl for the work, and
// common/pieces.glsl for the arithmetic. A subgroup has one fragment of queries.

#include "common/prelude.glsl"
#extension GL_EXT_bfloat16 : require
#extension GL_EXT_shader_explicit_arithmetic_types_int16 : require

#define CHUNK 4
#include "attention/registers.glsl"
#include "common/pieces.glsl"

// A row holds its first pieces, then its second and its third, and 16 bytes of padding against bank conflicts.
const uint K_PITCH = 3 * K_CHUNKS + 2, V_PITCH = 3 * V_CHUNKS + 2, Q_PITCH = K_CHUNKS + 2;
const uint V_BASE = TILE_K * K_PITCH, SIZE = V_BASE + TILE_K * V_PITCH;

shared uvec2 tile[SIZE > TILE_Q * Q_PITCH ? SIZE : TILE_Q * Q_PITCH];  // a piece of Q at the start, and then K and V

mat3x4 operand_pieces(uint view, uvec4 chunk) { return pieces_with_infinities(chunk_values(view, chunk)); }

void share(uint at, uint apart, mat3x4 pieces) {
    [[unroll]] for (uint piece = 0; piece < 3; piece++) tile[at + piece * apart] = packed_piece(pieces[piece]);
}

#define LOAD_PIECES(pieces, at, apart, pitch, order) coopMatLoad(pieces.first, tile, at, pitch, order); \
    coopMatLoad(pieces.second, tile, at + apart, pitch, order); \
    coopMatLoad(pieces.third, tile, at + 2 * apart, pitch, order)

#define LOAD_QUERIES(piece, member) barrier(); \
    EACH_CHUNK(Q_LOADS, TILE_Q, K_CHUNKS, \
        tile[line * Q_PITCH + chunk] = packed_piece(operand_pieces(VIEW0, q_chunks[i])[piece])) \
    barrier(); \
    [[unroll]] for (uint d = 0; d < HEAD_FRAGMENTS; d++) \
        coopMatLoad(q[d].member, tile, own_row * Q_PITCH + d * 4, Q_PITCH, BY_ROWS)

void main() {
    if (group_index() >= groups) return;
    start_queries();
    LeftPieces q[HEAD_FRAGMENTS];
    LOAD_QUERIES(0, first);
    LOAD_QUERIES(1, second);
    LOAD_QUERIES(2, third);

    uint tile_key = first_key;
    [[dont_unroll]] do {
        load_masks(tile_key);
        CLEAR_LAST_VALUES(tile_key, v_chunks[i] = uvec4(0))
        barrier();
        EACH_CHUNK(K_LOADS, TILE_K, K_CHUNKS,
            share(shared_row(line) * K_PITCH + chunk, K_CHUNKS, operand_pieces(VIEW1, k_chunks[i])))
        EACH_CHUNK(V_LOADS, TILE_K, V_CHUNKS,
            share(V_BASE + shared_row(line) * V_PITCH + chunk, V_CHUNKS, operand_pieces(VIEW2, v_chunks[i])))
        barrier();
        if (tile_key + TILE_K < end_key) load_keys(tile_key + TILE_K);

        [[unroll]] for (uint j = 0; j < KEY_FRAGMENTS; j++) {
            Accumulator products = Accumulator(0.0);
            [[unroll]] for (uint d = 0; d < HEAD_FRAGMENTS; d++) {
                RightPieces k;
                LOAD_PIECES(k, j * 16 * K_PITCH + d * 4, K_CHUNKS, K_PITCH, BY_COLUMNS);
                Accumulator own = add_product(q[d], k, Accumulator(0.0));
                products = d == 0 ? own : products + own;
            }
            set_scores(0, j, products);
        }
        hide_keys(tile_key);
        weigh();
        [[unroll]] for (uint r = 0; r < LINES; r++) {
            vec4 sum = vec4(0);
            [[unroll]] for (uint j = 0; j < KEY_FRAGMENTS; j++) sum += x[r * KEY_FRAGMENTS + j];
            total[r] = total[r] * factors[r] + (sum.x + sum.y) + (sum.z + sum.w);
        }

        LeftPieces weights[KEY_FRAGMENTS];
        [[unroll]] for (uint j = 0; j < KEY_FRAGMENTS; j++)
            weights[j] = left_pieces(pieces_of(x[j]), pieces_of(x[KEY_FRAGMENTS + j]));
        [[unroll]] for (uint w = 0; w < VALUE_FRAGMENTS; w++) {
            Accumulator sum = Accumulator(0.0);
            [[unroll]] for (uint j = 0; j < KEY_FRAGMENTS; j++) {
                RightPieces v;
                LOAD_PIECES(v, V_BASE + j * 16 * V_PITCH + w * 4, V_CHUNKS, V_PITCH, BY_ROWS);
                sum = add_product(weights[j], v, sum);
            }
            results[w] = results[w] * row_factors(0) + sum;
        }
        tile_key += TILE_K;
    } while (tile_key < end_key);

    finish_queries();
}

/* variants
[attention_bf16x6]
defines = { COOPMAT = 1, INPUTS = 7 }
axes.size = { small = { STEPS = 4 }, large = { STEPS = 16 } }
*/
