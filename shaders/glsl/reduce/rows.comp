#version 450
// Softmax, layer norm or RMS norm of each row, with an epilogue that can apply a norm's scale and bias.
//
// Layout: floats [rows, size] (slot 0) -> [rows, size].
// Work: a team of TEAM consecutive threads handles one row. Each thread keeps its first quad in registers. If the row
//       has more quads than the team has threads (LONG), the later quads are read again in each pass.

#include "common/prelude.glsl"

const uint SOFTMAX = 0, LAYER_NORM = 1, RMS_NORM = 2;
layout(constant_id = 1) const uint KIND = 0;
layout(constant_id = 2) const uint TEAM = 1;
layout(constant_id = 3) const bool LONG = false;

layout(binding = 0) uniform Params { uint rows, size; float epsilon; COMMON_PARAMS; };

#define OWN_INPUTS 1
#include "common/buffers.glsl"
#include "common/epilogue.glsl"
#include "common/team.glsl"

uint lanes_at(uint column) { return column < size ? min(size - column, 4) : 0; }

float across_row(uint op, vec4 partial) {
    partial = combine(op, partial, partial.zwxy);
    return team_reduce(op, combine(op, partial.xxxx, partial.yyyy), TEAM, 1).x;
}

// The terms that the second pass sums. `shift` is the first pass's maximum or mean, or zero for an RMS norm.
vec4 term(vec4 x, float shift) { return KIND == SOFTMAX ? exp(x - shift) : (x - shift) * (x - shift); }

void main() {
    uint row = group_index() * (THREADS / TEAM) + THREAD / TEAM;
    uint base = min(row, rows - 1) * size, first = THREAD % TEAM * 4;
    uint safe = first < size ? first : 0;
    vec4 head = fetch0(base + safe, lanes_at(safe));
    EpilogueOperands operands = fetch_operands(base + safe, lanes_at(safe));
#define EACH_LATER_QUAD if (LONG) for (uint column = first + TEAM * 4; column < size; column += TEAM * 4)
#define LATER_QUAD fetch0(base + column, lanes_at(column))

    float shift = 0.0;
    if (KIND != RMS_NORM) {
        uint op = KIND == SOFTMAX ? OP_MAXIMUM : OP_ADD;
        vec4 partial = keep_lanes(head, lanes_at(first), identity_element(op));
        EACH_LATER_QUAD partial = combine(op, partial, keep_lanes(LATER_QUAD, lanes_at(column), identity_element(op)));
        shift = KIND == SOFTMAX ? across_row(op, partial) : quotient(across_row(op, partial), float(size));
    }

    vec4 partial = keep_lanes(term(head, shift), lanes_at(first), vec4(0));
    EACH_LATER_QUAD partial += keep_lanes(term(LATER_QUAD, shift), lanes_at(column), vec4(0));
    float sum = across_row(OP_ADD, partial);
    float scale = KIND == SOFTMAX ? 1.0 / sum : inversesqrt(sum / float(size) + epsilon);

    if (row >= rows || first >= size) return;
    for (uint column = first;;) {
        store_with_epilogue(base + column, lanes_at(column), (KIND == SOFTMAX ? exp(head - shift) : head - shift) * scale, operands);
        column += TEAM * 4;
        if (!LONG || column >= size) return;
        head = LATER_QUAD;
        operands = fetch_operands(base + column, lanes_at(column));
    }
}

/* variants
[rows]
axes.team = { subgroups = { SUBGROUPS = 1 }, shared = {} }
axes.size = { small = { INPUTS = 3, STEPS = 4 }, large = { INPUTS = 7, STEPS = 16 } }
*/
