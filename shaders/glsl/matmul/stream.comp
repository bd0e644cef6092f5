#version 450
// Matmul and implicit GEMM convolution with a short K, whose time goes into reading A and writing the result. See
// tiles.glsl for the operands' layout, and register_operands.glsl for the arithmetic. TILE_K covers all of K.
//
// Work: a workgroup has SUBGROUPS_M x SUBGROUPS_N subgroups, which never wait for each other. Those of a column take
// the tile's rows in turns, 16 at a time.

#include "common/prelude.glsl"

#define CHUNK 8
#include "matmul/tiles.glsl"
#include "common/prologue.glsl"

layout(constant_id = 8) const bool OUTPUT_CHUNKS = false;  // the output lies in aligned runs of eight elements

const uint K_STEPS = TILE_K / 32, SUBGROUPS_N = TILE_N / 32, SUBGROUPS_M = THREADS / TILE_N;
const bool PAIRED = OUTPUT_CHUNKS ? NATIVE_HALVES : false;
#include "matmul/register_operands.glsl"

uint own_column, a_start, line_rows[2], line_starts[2];
uvec3 line_corners[2];
OutputQuad out_quads[4];
EpilogueOperands of_columns[2], operands[4];

void load_step(uint step) {
    uvec3 tap = uvec3(0);
    uint offset = SPATIAL == 0 ? own_k(step) : a_offset(own_k(step), tap);
    [[unroll]] for (uint line = 0; line < 2; line++) {
        uvec4 chunk = uvec4(0);
        if (!A_VECTORIZED)
            chunk = gather_chunk(line_starts[line], line_corners[line], own_k(step), size_k, step + 1 < K_STEPS);
        else if (all(bvec2(has_k(step), SPATIAL == 0 || in_space(line_corners[line] + tap))))
            chunk = READ_ALIGNED_CHUNK(0, in_chunks(line_starts[line] + offset));
        a_words[2 * step + line] = chunk;
    }
}

void apply_prologue(uint step) {
    EpilogueOperands own[2];
    [[unroll]] for (uint line = 0; line < 2; line++) {
        uint index = line_rows[line] * size_k + (has_k(step) ? own_k(step) : 0);
        vec4 x[2];
        [[unroll]] for (uint quad = 0; quad < 2; quad++) {
            own[quad] = fetch_prologue_operands(index + 4 * quad, line == 0, own[quad]);
            uvec4 words = a_words[2 * step + line];
            x[quad] = run_prologue(decode_quad(FLOAT16, quad == 0 ? words : words.zwzw), own[quad]);
            x[quad] = mix(vec4(0), x[quad], bvec4(has_k(step)));
        }
        a_words[2 * step + line] = float16_chunk(x[0], x[1]);
    }
}

// A lane's quads are numbered by upper or lower line, and then by left or right.
void start_quad(uint row, uint i) {
    out_quads[i] = locate_quad(row + i / 2 * 8, own_column + i % 2 * 4);
    operands[i] = fetch_row_operands(out_quads[i].index, max(out_quads[i].count, 1), of_columns[i % 2]);
}

void finish_rows() {
    [[unroll]] for (uint line = 0; line < 2; line++) {
        uint i = line * 2;
        vec4 left = run_epilogue(recompute_nans(out_quads[i], LINE_OF(products[0], line)), operands[i]);
        vec4 right = run_epilogue(recompute_nans(out_quads[i + 1], LINE_OF(products[1], line)), operands[i + 1]);
        if (out_quads[i].count == 0) continue;
        if (PAIRED) {
            store_chunk(out_quads[i].index, left, right);
        } else {
            store_floats(out_quads[i].index, out_quads[i].count, left);
            if (out_quads[i + 1].count > 0) store_floats(out_quads[i + 1].index, out_quads[i + 1].count, right);
        }
    }
}

void main() {
    if (group_index() >= groups) return;
    uint batch = choose_tile(), subgroup_column = gl_SubgroupID % SUBGROUPS_N * 32;
    if (first_column + subgroup_column >= columns) return;
    load_weights(address(VIEW1, batch), first_column + subgroup_column);
    own_column = subgroup_column + LANE_PART * 8;
    a_start = address(VIEW0, batch);
    [[unroll]] for (uint i = 0; i < 2; i++) {
        OutputQuad top = locate_quad(0, own_column + i * 4);
        of_columns[i] = fetch_column_operands(top.index, max(top.count, 1));
    }

    uint own_rows = min(rows - first_row, TILE_M);
    [[dont_unroll]] for (uint row = gl_SubgroupID / SUBGROUPS_N * 16; row < own_rows; row += SUBGROUPS_M * 16) {
        [[unroll]] for (uint line = 0; line < 2; line++) {
            uint image = line_rows[line] = min(first_row + row + line * 8 + LANE_LINE, rows - 1);
            if (SPATIAL != 0) line_corners[line] = window_corner(batch, image);
            line_starts[line] = a_start + image * a_row_pitch + (SPATIAL != 0 ? offset_of(line_corners[line]) : 0);
        }
        REPEAT_UP_TO_8(K_STEPS, load_step)
#define START_QUAD(i) start_quad(row + LANE_LINE, i)
        REPEAT_UP_TO_4(4, START_QUAD)
        if (PROLOGUE_REGISTER != 0) { REPEAT_UP_TO_8(K_STEPS, apply_prologue) }
        multiply();
        finish_rows();
    }
}

/* variants
[matmul_stream]
defines = { COOPMAT = 1 }
axes.size = { small = { INPUTS = 3, STEPS = 4 }, large = { INPUTS = 7, STEPS = 16 } }
*/
