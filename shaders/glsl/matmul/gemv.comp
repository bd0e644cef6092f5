#version 450
// A product with a few rows, as in decoding, where the time goes into reading the weights: A [rows, depth] (slot 0)
// times B [depth, columns] (slot 1), which is floats or codes.
//
// A team of TEAM threads sums the whole depth for COLUMNS columns, so no second kernel is needed. In each step a thread
// has LOADS runs of the depth in flight, in loads of CHUNK weights. Chunks lie along the depth if BY_DEPTH, and else
// along the columns. The workgroup brings each step's part of A to shared memory. On the way it can normalise the
// rows, multiply them by factors (the last of its own slots), and add what follows those factors.

#include "common/prelude.glsl"

const uint RMS_NORM = 1, LAYER_NORM = 2;
layout(constant_id = 1) const uint ROWS = 1;
layout(constant_id = 2) const uint COLUMNS = 4;
layout(constant_id = 3) const uint TEAM = 32;
layout(constant_id = 4) const uint LOADS = 1;
layout(constant_id = 5) const uint CHUNK = 4;
layout(constant_id = 6) const bool BY_DEPTH = false;
layout(constant_id = 7) const bool LONG = false;  // there is more than one step
layout(constant_id = 8) const uint NORM = 0;
layout(constant_id = 9) const uint FACTORS = 0;  // one to multiply, and two to add as well

layout(binding = 0) uniform Params {
    uint groups, rows, columns, depth, a_pitch, b_pitch, scale_pitch, factor_pitch, shift_offset;
    float epsilon;
    TABLE;
};

#include "common/buffers.glsl"
#include "matmul/packed_weights.glsl"
#define OWN_INPUTS (2 + (PACKED ? 1 : 0) + (FACTORS != 0 ? 1 : 0))
#include "common/epilogue.glsl"
#include "common/team.glsl"

#if INPUTS == 3
#define OF_FACTORS(name, arguments) name##2 arguments
#else
#define OF_FACTORS(name, arguments) (PACKED ? name##3 arguments : name##2 arguments)
#endif

const uint TEAMS = THREADS / TEAM, QUADS = COLUMNS / 4, LINES = BY_DEPTH ? COLUMNS : 4;
const uint RUN = BY_DEPTH ? CHUNK : 4, RUN_QUADS = RUN / 4, STEP_DEPTH = TEAM * LOADS * RUN;
const uint WEIGHT_BITS = PACKED ? BITS : 8 * BYTES1, CHUNK_BYTES = CHUNK * WEIGHT_BITS / 8;
// The runs' first quads lie side by side, then their second ones, and so on. Padding spreads a run over the banks.
const uint PITCH = TEAM * LOADS + (RUN_QUADS == 1 ? 0 : RUN_QUADS < 8 ? 8 / RUN_QUADS : 1);
const uint STAGED = (STEP_DEPTH / 4 + THREADS - 1) / THREADS, ROW_QUADS = (ROWS + 3) / 4;
// With one row it is cheaper to scale a run's sum than its weights.
const bool SCALES_SUMS = PACKED && ROWS == 1;

shared vec4 staged[ROWS * RUN_QUADS * PITCH];

uint member, b_starts[LINES], scale_starts[LINES];
uvec4 weights[LOADS * LINES], a_words[ROWS * STAGED], factor_words[ROWS * STAGED], shift_words[STAGED];
uvec2 scales[LOADS * LINES];
vec4 sums[ROWS * QUADS], means[ROW_QUADS], gains[ROW_QUADS];

// Rows and columns past the end repeat earlier ones, and their results are dropped.
uint row_of(uint r) { return r == 0 ? 0 : min(r, rows - 1); }
uint a_start(uint r) { return address(VIEW0, 0) + row_of(r) * a_pitch; }

// B is addressed in chunks. Its pitch and start count elements, which for codes are bytes.
void start_b(uint column) {
    [[unroll]] for (uint line = 0; line < LINES; line++) {
        uint own = min(column + line, columns - 1);
        uint at = BY_DEPTH ? own * b_pitch : (column < columns ? column : 0) + line * b_pitch;
        b_starts[line] = (address(VIEW1, 0) + at) / (PACKED ? CHUNK_BYTES : CHUNK);
        if (PACKED) scale_starts[line] = address(VIEW2, 0) + own * scale_pitch;
    }
}

void load_run(uint first_k, uint i) {
    uint k = first_k + (i * TEAM + member) * RUN, offset = BY_DEPTH ? k / CHUNK : k * (b_pitch / CHUNK);
    [[unroll]] for (uint line = 0; line < LINES; line++) {
        uint at = b_starts[line] + offset;
        uvec4 chunk = uvec4(0);
        uvec2 scale = uvec2(0);
        if (k < depth) {
            chunk = CHUNK_BYTES == 16 ? quads1[at] : CHUNK_BYTES == 8 ? uvec4(pairs1[at], 0, 0) : uvec4(words1[at], 0, 0, 0);
            if (PACKED) scale = scale_words(scale_starts[line] + scale_offset(k));
        }
        weights[i * LINES + line] = chunk;
        scales[i * LINES + line] = scale;
    }
}

uint factors_start() {
#if INPUTS == 3
    return address(VIEW2, 0);
#else
    return address(PACKED ? VIEW3 : VIEW2, 0);
#endif
}

void load_a(uint first_k) {
    [[unroll]] for (uint s = 0; s < STAGED; s++) {
        uint k = min(first_k + (s * THREADS + THREAD) * 4, depth - 4);
        uint factors = factors_start() + k;
        [[unroll]] for (uint r = 0; r < ROWS; r++) {
            a_words[r * STAGED + s] = quad_words0(a_start(r) + k);
            if (FACTORS != 0) factor_words[r * STAGED + s] = OF_FACTORS(quad_words, (factors + row_of(r) * factor_pitch));
        }
        if (FACTORS == 2) shift_words[s] = OF_FACTORS(quad_words, (factors + shift_offset));
    }
}

// The means of four rows, or of the squares of their distances from `centres`.
vec4 moments(uint first_row, bool second, vec4 centres) {
    vec4 totals = vec4(0);
    for (uint k = THREAD * 4; k < depth; k += THREADS * 4) {
        [[unroll]] for (uint r = 0; r < min(ROWS, 4); r++) {
            vec4 x = quad0(a_start(first_row + r) + k) - centres[r];
            totals[r] += dot(x, second ? x : vec4(1));
        }
    }
    totals = team_reduce(OP_ADD, totals, THREADS, 1);
    [[unroll]] for (uint r = 0; r < min(ROWS, 4); r++) totals[r] = quotient(totals[r], float(depth));
    return totals;
}

void stage(uint first_k) {
    [[unroll]] for (uint s = 0; s < STAGED; s++) {
        uint quad = s * THREADS + THREAD;
        [[unroll]] for (uint r = 0; r < ROWS; r++) {
            vec4 x = decode_quad(DTYPE0, a_words[r * STAGED + s]);
            if (NORM != 0) x = (x - means[r / 4][r % 4]) * gains[r / 4][r % 4];
            if (FACTORS != 0) x *= decode_quad(OF_FACTORS(DTYPE, ), factor_words[r * STAGED + s]);
            if (FACTORS == 2) x += decode_quad(OF_FACTORS(DTYPE, ), shift_words[s]);
            if (STEP_DEPTH / 4 % THREADS == 0 || quad < STEP_DEPTH / 4) {
                staged[(r * RUN_QUADS + quad % RUN_QUADS) * PITCH + quad / RUN_QUADS] = first_k + quad * 4 < depth ? x : vec4(0);
            }
        }
    }
}

vec4 weight_quad(uint chunk, uint quad) {
    if (!PACKED) return decode_quad(DTYPE1, quad == 0 ? weights[chunk] : weights[chunk].zwzw);
    return SCALES_SUMS ? centred_codes(weights[chunk], quad) : dequantised(weights[chunk], quad, scale_and_offset(scales[chunk]));
}

void multiply_run(uint i) {
    vec4 run_sums[QUADS];
    float a_sum = 0.0;
    [[unroll]] for (uint j = 0; j < QUADS; j++) run_sums[j] = vec4(0);
    [[unroll]] for (uint quad = 0; quad < RUN_QUADS; quad++) {
        vec4 a[ROWS];
        [[unroll]] for (uint r = 0; r < ROWS; r++) a[r] = staged[(r * RUN_QUADS + quad) * PITCH + i * TEAM + member];
        a_sum += a[0].x + a[0].y + a[0].z + a[0].w;
        [[unroll]] for (uint j = 0; j < QUADS; j++) {
            mat4 b;  // its columns are depths
            [[unroll]] for (uint line = 0; line < 4; line++) {
                b[line] = BY_DEPTH ? weight_quad(i * LINES + j * 4 + line, quad) : weight_quad(i * LINES + line, j);
            }
            if (BY_DEPTH) b = transpose(b);
            [[unroll]] for (uint e = 0; e < 4; e++) {
                if (SCALES_SUMS) run_sums[j] += b[e] * a[0][e];
                else [[unroll]] for (uint r = 0; r < ROWS; r++) sums[r * QUADS + j] += b[e] * a[r][e];
            }
        }
    }
    if (!SCALES_SUMS) return;
    [[unroll]] for (uint line = 0; line < LINES; line++) {
        vec2 scale = scale_and_offset(scales[i * LINES + line]);
        float sum = run_sums[line / 4][line % 4];
        sums[line / 4][line % 4] += scale.x * (ZEROS ? sum - scale.y * a_sum : sum);
    }
}

// Sums a quad of the only row with dequantised weights. Taking the offsets from the sums turns an infinity into NaN.
vec4 direct_sum(uint column) {
    vec4 sum = vec4(0);
    [[dont_unroll]] for (uint k = 0; k < depth && !all(isnan(sum)); k += 4) {
        vec4 x = quad0(a_start(0) + k);
        if (NORM != 0) x = (x - means[0].x) * gains[0].x;
        if (FACTORS != 0) x *= OF_FACTORS(quad, (factors_start() + k));
        if (FACTORS == 2) x += OF_FACTORS(quad, (factors_start() + k + shift_offset));
        [[unroll]] for (uint lane = 0; lane < 4; lane++) {
            uint own = min(column + lane, columns - 1), at = address(VIEW1, 0) + own * b_pitch + k * BITS / 8;
            vec2 scale = scale_and_offset(scale_words(address(VIEW2, 0) + own * scale_pitch + scale_offset(k)));
            sum[lane] += dot(x, dequantised(uvec4(words1[at / 4] >> at % 4 * 8), 0, scale));
        }
    }
    return sum;
}

void main() {
    if (group_index() >= groups) return;
    member = BY_DEPTH ? THREAD % TEAM : THREAD / TEAMS;
    uint column = (group_index() * TEAMS + (BY_DEPTH ? THREAD / TEAM : THREAD % TEAMS)) * COLUMNS;
    load_a(0);
    start_b(column);
    [[unroll]] for (uint i = 0; i < LOADS; i++) load_run(0, i);

    // Each of a team's first members will finish one quad.
    uint own_row = member / QUADS, own_column = column + member % QUADS * 4;
    bool finishes = own_row < rows && own_column < columns;
    uint index = finishes ? own_row * columns + own_column : 0, count = min(columns - (finishes ? own_column : 0), 4);
    Operands operands = fetch_operands(index, count);

    if (NORM != 0) [[unroll]] for (uint r = 0; r < ROW_QUADS; r++) {
        means[r] = NORM == LAYER_NORM ? moments(4 * r, false, vec4(0)) : vec4(0);
        gains[r] = inversesqrt(moments(4 * r, true, means[r]) + epsilon);
    }
    [[unroll]] for (uint j = 0; j < ROWS * QUADS; j++) sums[j] = vec4(0);
    uint k = 0;
    [[dont_unroll]] do {
        stage(k);
        barrier();
        k += STEP_DEPTH;
        if (LONG) load_a(k);
        [[unroll]] for (uint i = 0; i < LOADS; i++) {
            multiply_run(i);
            if (LONG) load_run(k, i);
        }
        if (LONG) barrier();
    } while (LONG && k < depth);

    vec4 own = vec4(0);
    [[unroll]] for (uint j = 0; j < ROWS * QUADS; j++) {
        vec4 sum = team_reduce(OP_ADD, sums[j], TEAM, BY_DEPTH ? 1 : TEAMS);
        if (j == 0 || member == j) own = sum;
    }
    if (SCALES_SUMS && ZEROS) {
        [[dont_flatten]] if (finishes && any(isnan(own))) own = mix(own, direct_sum(own_column), isnan(own));
    }
    if (finishes) finish(index, count, own, operands);
}

/* variants
[gemv]
axes.team = { subgroups = { SUBGROUPS = 1 }, shared = {} }
axes.size = { small = { INPUTS = 3, STEPS = 4 }, large = { INPUTS = 7, STEPS = 16 } }
*/
