#version 450
// Reduces floats along one axis by OP, with a prologue and an epilogue.
//
// Layout: [outer, size, inner] (slot 0) -> [outer, parts, inner], where each part covers `chunk` elements of `size`.
// Work: a team of TEAM threads computes one quad of `inner`. If `inner` is one (ALONG), the team reads quads along
//       `size` instead, and computes one element.

#include "common/prelude.glsl"

layout(constant_id = 1) const uint OP = 0;
layout(constant_id = 2) const uint TEAM = 1;
layout(constant_id = 3) const bool ALONG = false;

layout(binding = 0) uniform Params { uvec4 quads, parts; uint teams, size, inner, chunk; COMMON_PARAMS; };

#define OWN_INPUTS 1
#include "common/buffers.glsl"
#include "common/epilogue.glsl"
#include "common/prologue.glsl"
#include "common/team.glsl"

// Neighbouring threads must read neighbouring memory. With ALONG they belong to one team, and otherwise to different
// teams.
const uint TEAMS = THREADS / TEAM;
const uint STEP = ALONG ? TEAM * 4 : TEAM;
const uint BATCH = 4;  // loads in flight

void main() {
    uint member = ALONG ? THREAD % TEAM : THREAD / TEAMS;
    uint team = group_index() * TEAMS + (ALONG ? THREAD / TEAM : THREAD % TEAMS);
    uint outer = min(team, teams - 1);
    uint column = divide(outer, quads) * 4;
    uint index = outer * inner + column, count = min(inner - column, 4);
    uint start = divide(outer, parts) * chunk, end = min(start + chunk, size);
    EpilogueOperands operands = fetch_operands(index, count);

    vec4 total = identity_element(OP);
    for (uint first = start + member * (ALONG ? 4 : 1); first < end; first += BATCH * STEP) {
        vec4 values[BATCH];
        EpilogueOperands others[BATCH];
        uint loaded = 0;
        [[unroll]] for (uint i = 0; i < BATCH; i++) {
            // Loads past the end repeat the first load, because a branch would keep the loads from overlapping.
            uint row = first + i * STEP < end ? first + i * STEP : first;
            uint at = (outer * size + row) * inner + column;
            values[i] = fetch0(at, ALONG ? min(end - row, 4) : count);
            if (PROLOGUE_INPUTS > 0) others[i] = fetch_prologue_operands(at);
            loaded |= floatBitsToUint(values[i].x);
        }
        if (always_false(loaded)) break;
        [[unroll]] for (uint i = 0; i < BATCH; i++) {
            uint left = end - min(first + i * STEP, end);
            if (PROLOGUE_STEPS > 0) values[i] = run_prologue(values[i], others[i]);
            total = combine(OP, total, keep_lanes(values[i], ALONG ? left : left > 0 ? 4 : 0, identity_element(OP)));
        }
    }
    if (ALONG) {
        total = combine(OP, total, total.zwxy);
        total = combine(OP, total.xxxx, total.yyyy);
    }
    total = team_reduce(OP, total, TEAM, ALONG ? 1 : TEAMS);
    if (member == 0 && team < teams) store_with_epilogue(index, count, total, operands);
}

/* variants
[reduce]
axes.team = { subgroups = { SUBGROUPS = 1 }, shared = {} }
axes.size = { small = { INPUTS = 3, STEPS = 4 }, large = { INPUTS = 7, STEPS = 16 } }
*/
