#version 450
// Two matmuls of few rows with a narrow layer between them, as in squeeze-and-excitation. The first one's epilogue is
// the prologue here, and its operands must be the same for all rows.
//
// Layout: x [rows, K] (slot 0), weights [K, HIDDEN] (slot 1) and weights [HIDDEN, columns] (slot 2) -> [rows, columns].
// K and `columns` are multiples of four. Each matrix of weights has aligned quads along one of its axes. With POOLED,
// slot 0 is [rows, POOLED, K], and x is its sum along the second axis, divided by `count`.
//
// Work: a workgroup computes some columns of one row, and for that the whole narrow layer. In both products a team of
// threads computes a quad, and each member takes blocks of 4 x 4 weights. All loads are issued at the start.

#include "common/prelude.glsl"

layout(constant_id = 1) const uint HIDDEN = 4;
layout(constant_id = 2) const uint TEAMS = 1;  // of the first product: a power of two that covers the hidden quads
layout(constant_id = 3) const uint BLOCKS = 1;  // for each thread in the first product
layout(constant_id = 4) const bool FIRST_K_MAJOR = false;
layout(constant_id = 5) const bool SECOND_K_MAJOR = false;
layout(constant_id = 6) const uint POOLED = 0;
layout(constant_id = 7) const uint POOLED_QUADS = 1;  // K / 4
layout(constant_id = 8) const uint SHARERS = 1;  // the threads that add up one of those quads
layout(constant_id = 13) const bool ROUNDS = false;  // the pooled x is rounded to float16
layout(constant_id = 14) const bool READS_FLOAT32 = false;  // slot 0 holds float32, whatever its view says

layout(binding = 0) uniform Params {
    uvec4 parts;  // a divisor: the workgroups of a row
    uint groups, size_k, columns, row_pitch, first_pitch, second_pitch;
    float count;
    COMMON_PARAMS;
};

#define OWN_INPUTS 3
#include "common/buffers.glsl"
#include "common/epilogue.glsl"
#include "common/prologue.glsl"
#include "common/repeat.glsl"
#include "common/team.glsl"

const uint TEAM = THREADS / TEAMS, HIDDEN_QUADS = (HIDDEN + 3) / 4, POOLED_LOADS = (POOLED + SHARERS - 1) / SHARERS;

shared vec4 hidden[TEAMS], pooled[SHARERS * POOLED_QUADS];

uint row, unit;
uvec4 x_words[BLOCKS], first_words[BLOCKS * 4];
vec4 sum = vec4(0);

// The offset of line `i` of the block at a row and a column of the weights. Lines past the end repeat the last one.
uint line_offset(bool k_major, uint pitch, uint k, uint column, uint i, uint lines) {
    return min((k_major ? column : k) + i, lines - 1) * pitch + (k_major ? k : column);
}

uint k_of(uint block) { return (block * TEAM + THREAD % TEAM) * 4; }

void load_block(uint block) {
    uint k = min(k_of(block), size_k - 4);
    if (POOLED == 0) x_words[block] = quad_words0(address(VIEW0, 0) + row * row_pitch + k);
    [[unroll]] for (uint i = 0; i < 4; i++) {
        uint at = line_offset(FIRST_K_MAJOR, first_pitch, k, unit, i, FIRST_K_MAJOR ? HIDDEN : size_k);
        first_words[block * 4 + i] = quad_words1(address(VIEW1, 0) + at);
    }
}

// Leaves each thread's part of the sums in shared memory.
void pool() {
    uint sharer = THREAD / POOLED_QUADS, first = row * row_pitch + THREAD % POOLED_QUADS * 4;
    vec4 own = vec4(0);
#define ADD_ROW(i) { \
        uint at = first + min(i * SHARERS + sharer, POOLED - 1) * size_k; \
        vec4 x = READS_FLOAT32 ? uintBitsToFloat(quads0[address(VIEW0, 0) * BYTES0 / 16 + at / 4]) \
            : quad0(address(VIEW0, 0) + at); \
        own += mix(vec4(0), x, bvec4(i * SHARERS + sharer < POOLED)); \
    }
    REPEAT_UP_TO_8(POOLED_LOADS, ADD_ROW)
    if (sharer < SHARERS) pooled[THREAD] = own;
    barrier();
}

vec4 pooled_x(uint k) {
    vec4 x = vec4(0);
    [[unroll]] for (uint sharer = 0; sharer < SHARERS; sharer++) x += pooled[sharer * POOLED_QUADS + k / 4];
    [[unroll]] for (uint i = 0; i < 4; i++) {
        x[i] = quotient(x[i], count);
        if (ROUNDS) x[i] = decode_float(FLOAT16, encode_float(FLOAT16, x[i]));
    }
    return x;
}

void add_block(uint block) {
    mat4 lines;
    [[unroll]] for (uint i = 0; i < 4; i++) lines[i] = decode_quad(DTYPE1, first_words[block * 4 + i]);
    vec4 x = POOLED == 0 ? decode_quad(DTYPE0, x_words[block]) : pooled_x(min(k_of(block), size_k - 4));
    if (k_of(block) < size_k) sum += FIRST_K_MAJOR ? x * lines : lines * x;
}

void main() {
    row = group_index();
    if (row >= groups) return;
    uint own_column = (divide(row, parts) * TEAM + THREAD / TEAMS) * 4, column = min(own_column, columns - 4);
    uint second_k = min(THREAD % TEAMS, HIDDEN_QUADS - 1) * 4;
    unit = min(THREAD / TEAM, HIDDEN_QUADS - 1) * 4;
    REPEAT_UP_TO_8(BLOCKS, load_block)
    uvec4 second_words[4];
    [[unroll]] for (uint i = 0; i < 4; i++) {
        uint at = line_offset(SECOND_K_MAJOR, second_pitch, second_k, column, i, SECOND_K_MAJOR ? columns : HIDDEN);
        second_words[i] = quad_words2(address(VIEW2, 0) + at);
    }
    EpilogueOperands of_units = fetch_prologue_operands(unit), operands = fetch_operands(row * columns + column, 4);

    if (POOLED != 0) pool();
    REPEAT_UP_TO_8(BLOCKS, add_block)
    sum = team_reduce(OP_ADD, sum, TEAM, 1);
    if (THREAD % TEAM == 0) hidden[THREAD / TEAM] = run_prologue(sum, of_units);
    barrier();

    // Units past the end may be anything, so they are left out and not multiplied by zero.
    vec4 x = hidden[THREAD % TEAMS];
    mat4 lines;
    [[unroll]] for (uint i = 0; i < 4; i++) lines[i] = decode_quad(DTYPE2, second_words[i]);
    if (SECOND_K_MAJOR) lines = transpose(lines);
    sum = vec4(0);
    [[unroll]] for (uint i = 0; i < 4; i++) sum += THREAD % TEAMS * 4 + i < HIDDEN ? lines[i] * x[i] : vec4(0);
    sum = team_reduce(OP_ADD, sum, TEAMS, 1);
    if (THREAD % TEAMS == 0 && own_column < columns) store_with_epilogue(row * columns + column, 4, sum, operands);
}

/* variants
[bottleneck]
defines = { INPUTS = 7, STEPS = 16 }
axes.team = { subgroups = { SUBGROUPS = 1 }, shared = {} }
*/
