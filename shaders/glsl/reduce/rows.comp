#version 450
// Softmax, layer norm or RMS norm of each row, with an epilogue that can apply a norm's scale and bias.
//
// Layout: floats [rows, size] (slot 0) -> [rows, size]. If GROUPED, the tensor is [batch, pixels, channels], and a row
//       is one group of channels, in whole quads, of all pixels. With SPLITS, slot 0 has a matmul's partial sums along
//       a further first axis, and its epilogue is the prologue here. With KEEPS_INPUT, the output has that matmul's
//       results, and after them those of the rows.
// Work: a team of TEAM consecutive threads handles one row. Each thread keeps HELD quads in registers. If the row has
//       more than that (LONG), the later quads are read again in each pass.

#include "common/prelude.glsl"

const uint SOFTMAX = 0, LAYER_NORM = 1, RMS_NORM = 2;
layout(constant_id = 1) const uint KIND = 0;
layout(constant_id = 2) const uint TEAM = 1;
layout(constant_id = 3) const bool LONG = false;
layout(constant_id = 4) const uint HELD = 1;
layout(constant_id = 5) const uint SPLITS = 0;  // not with LONG
layout(constant_id = 6) const bool KEEPS_INPUT = false;
layout(constant_id = 7) const bool GROUPED = false;

layout(binding = 0) uniform Params {
    uvec4 channel_groups, group_channels;  // divisors
    uint rows, size;
    float epsilon;
    COMMON_PARAMS;
};

#define OWN_INPUTS 1
#include "common/buffers.glsl"
#include "common/epilogue.glsl"
#include "common/prologue.glsl"
#include "common/repeat.glsl"
#include "common/team.glsl"

uint row, base, first;
vec4 held[HELD];

uint index_of(uint column) {
    if (!GROUPED) return base + column;
    uint channel = divide(column, group_channels);
    return base + column * channel_groups.x * group_channels.x + channel;
}

uint lanes_at(uint column) { return column < size ? min(size - column, 4) : 0; }
uint held_column(uint i) { return first + i * TEAM * 4; }
uint safe_column(uint i) { return held_column(i) < size ? held_column(i) : 0; }

void load(uint i) {
    uint index = index_of(safe_column(i));
    held[i] = fetch0(index, lanes_at(safe_column(i)));
    if (SPLITS != 0) {
        EpilogueOperands operands = fetch_prologue_operands(index);
        vec4 later[SPLITS + 1];
        uint loaded = 0;
        [[unroll]] for (uint split = 1; split < SPLITS; split++) {
            later[split] = fetch0(split * rows * size + index, 4);
            loaded |= floatBitsToUint(later[split].x);
        }
        if (HELD == 1 && always_false(loaded)) return;
        [[unroll]] for (uint split = 1; split < SPLITS; split++) held[i] += later[split];
        held[i] = run_prologue(held[i], operands);
    }
}

float across_row(uint op, vec4 partial) {
    partial = combine(op, partial, partial.zwxy);
    return team_reduce(op, combine(op, partial.xxxx, partial.yyyy), TEAM, 1).x;
}

// The terms that the second pass sums. `shift` is the first pass's maximum or mean, or zero for an RMS norm.
vec4 term(vec4 x, float shift) { return KIND == SOFTMAX ? exp(x - shift) : (x - shift) * (x - shift); }

// Runs `body` for each of this thread's quads, which is `x`. It has `lanes` elements.
#define EACH_QUAD(body) [[unroll]] for (uint i = 0; i < HELD; i++) { \
        vec4 x = held[i]; uint lanes = i + 1 < HELD ? 4 : lanes_at(held_column(i)); body; \
    } \
    if (LONG) for (uint column = held_column(HELD); column < size; column += TEAM * 4) { \
        uint lanes = lanes_at(column); vec4 x = fetch0(index_of(column), lanes); body; \
    }

void main() {
    row = group_index() * (THREADS / TEAM) + THREAD / TEAM;
    base = min(row, rows - 1);
    uint group = GROUPED ? divide(base, channel_groups) : 0;
    base = GROUPED ? base * channel_groups.x * size + group * group_channels.x : base * size;
    first = THREAD % TEAM * 4;
    EpilogueOperands operands = fetch_operands(index_of(safe_column(0)), lanes_at(safe_column(0)));
    REPEAT_UP_TO_8(HELD, load)

    float shift = 0.0;
    if (KIND != RMS_NORM) {
        uint op = KIND == SOFTMAX ? OP_MAXIMUM : OP_ADD;
        vec4 partial = identity_element(op);
        EACH_QUAD(partial = combine(op, partial, keep_lanes(x, lanes, identity_element(op))))
        shift = KIND == SOFTMAX ? across_row(op, partial) : quotient(across_row(op, partial), float(size));
    }

    vec4 partial = vec4(0);
    EACH_QUAD(partial += keep_lanes(term(x, shift), lanes, vec4(0)))
    float sum = across_row(OP_ADD, partial);
    float scale = KIND == SOFTMAX ? 1.0 / sum : inversesqrt(sum / float(size) + epsilon);

    // Each pass finishes held[0] and shifts the rest down, so that the code holds one copy of the epilogue.
    if (row >= rows || first >= size) return;
    for (uint column = first;;) {
        if (KEEPS_INPUT) store_floats(index_of(column), 4, held[0]);
        vec4 result = (KIND == SOFTMAX ? exp(held[0] - shift) : held[0] - shift) * scale;
        store_with_epilogue((KEEPS_INPUT ? rows * size : 0) + index_of(column), lanes_at(column), result, operands);
        column += TEAM * 4;
        if ((HELD == 1 && !LONG) || column >= size) return;
        [[unroll]] for (uint i = 1; i < HELD; i++) held[i - 1] = held[i];
        if (LONG && column >= held_column(HELD)) held[0] = fetch0(index_of(column), lanes_at(column));
        operands = fetch_operands(index_of(column), lanes_at(column));
    }
}

/* variants
[rows]
axes.team = { subgroups = { SUBGROUPS = 1 }, shared = {} }
axes.size = { small = { INPUTS = 3, STEPS = 4 }, large = { INPUTS = 7, STEPS = 16 } }
*/
