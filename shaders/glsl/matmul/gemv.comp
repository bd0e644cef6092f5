#version 450
// GEMV in float32. See gemv.glsl for the operands.
//
// Layout: B is read in chunks of CHUNK weights, which lie along K if B_K_MAJOR, and otherwise along the columns.
//
// Work: a workgroup has THREADS_N sets of THREADS_K threads. Each set computes COLUMNS columns over all of K, so there
// is no split-K and no second kernel. In each iteration the workgroup copies TILE_K elements of each row of A to shared
// memory, applying the prologue, and each thread multiplies LOADS runs of RUN consecutive elements of K.

#include "common/prelude.glsl"

layout(constant_id = 2) const uint COLUMNS = 16;
layout(constant_id = 4) const uint LOADS = 1;
layout(constant_id = 5) const uint CHUNK = 4;
layout(constant_id = 6) const bool B_K_MAJOR = false;
layout(constant_id = 7) const bool MULTIPLE_TILES = false;  // K is longer than TILE_K

#include "matmul/gemv.glsl"

const uint THREADS_N = THREADS / THREADS_K, QUADS = COLUMNS / 4, LINES = B_K_MAJOR ? COLUMNS : 4;
const uint RUN = B_K_MAJOR ? CHUNK : 4, RUN_QUADS = RUN / 4, TILE_K = THREADS_K * LOADS * RUN;
const uint WEIGHT_BITS = PACKED ? BITS : 8 * BYTES1, CHUNK_BYTES = CHUNK * WEIGHT_BITS / 8;
// In shared memory the first quads of all runs are adjacent, then their second quads, and so on. The padding avoids
// bank conflicts between the quads of one run.
const uint PITCH = THREADS_K * LOADS + (RUN_QUADS == 1 ? 0 : RUN_QUADS < 8 ? 8 / RUN_QUADS : 1);
const uint A_LOADS = (TILE_K / 4 + THREADS - 1) / THREADS, ROW_QUADS = (ROWS + 3) / 4;
// With one row it is cheaper to scale a run's sum than its weights.
const bool SCALES_SUMS = PACKED && ROWS == 1;

shared vec4 a_tile[ROWS * RUN_QUADS * PITCH];

uint thread_k, b_starts[LINES], scale_starts[LINES];
uvec4 weights[LOADS * LINES], a_words[ROWS * A_LOADS], factor_words[ROWS * A_LOADS], shift_words[A_LOADS];
uvec2 scales[LOADS * LINES];
vec4 sums[ROWS * QUADS], means[ROW_QUADS], inverse_deviations[ROW_QUADS];

// B is addressed in chunks, or in words if its values straddle them. Its pitch and its start count elements, which are
// bytes if it is quantised.
void start_b(uint column) {
    [[unroll]] for (uint line = 0; line < LINES; line++) {
        uint own = min(column + line, columns - 1);
        uint at = B_K_MAJOR ? own * b_pitch : (column < columns ? column : 0) + line * b_pitch;
        b_starts[line] = (address(VIEW1, 0) + at) / (STRADDLES ? 4 : PACKED ? CHUNK_BYTES : CHUNK);
        if (PACKED) scale_starts[line] = address(VIEW2, 0) + own * scale_pitch;
    }
}

void load_run(uint k0, uint i) {
    uint k = k0 + (i * THREADS_K + thread_k) * RUN, offset = B_K_MAJOR ? k / CHUNK : k * (b_pitch / CHUNK);
    [[unroll]] for (uint line = 0; line < LINES; line++) {
        uint at = b_starts[line] + offset;
        uvec4 chunk = uvec4(0);
        uvec2 scale = uvec2(0);
        if (k < size_k) {
            chunk = STRADDLES ? load_stream(b_starts[line], k, CHUNK)
                : CHUNK_BYTES == 16 ? quads1[at] : CHUNK_BYTES == 8 ? uvec4(pairs1[at], 0, 0)
                : uvec4(words1[at], 0, 0, 0);
            if (PACKED) scale = load_scale(scale_starts[line], k);
        }
        weights[i * LINES + line] = chunk;
        scales[i * LINES + line] = scale;
    }
}

void load_a(uint k0) {
    [[unroll]] for (uint s = 0; s < A_LOADS; s++) {
        uint k = min(k0 + (s * THREADS + THREAD) * 4, size_k - 4);
        uint factors = factors_start() + k;
        [[unroll]] for (uint r = 0; r < ROWS; r++) {
            a_words[r * A_LOADS + s] = quad_words0(a_start(r) + k);
            if (FACTORS != 0)
                factor_words[r * A_LOADS + s] = OF_FACTORS(quad_words, (factors + row_of(r) * factor_pitch));
        }
        if (FACTORS == 2) shift_words[s] = OF_FACTORS(quad_words, (factors + shift_offset));
    }
}

// Returns the means of four rows or, if `second`, the means of their squared distances from `centres`.
vec4 moments(uint first_row, bool second, vec4 centres) {
    vec4 totals = vec4(0);
    for (uint k = THREAD * 4; k < size_k; k += THREADS * 4) {
        [[unroll]] for (uint r = 0; r < min(ROWS, 4); r++) {
            vec4 x = quad0(a_start(first_row + r) + k) - centres[r];
            totals[r] += dot(x, second ? x : vec4(1));
        }
    }
    totals = team_reduce(OP_ADD, totals, THREADS, 1);
    [[unroll]] for (uint r = 0; r < min(ROWS, 4); r++) totals[r] = quotient(totals[r], float(size_k));
    return totals;
}

// Applies the prologue to the prefetched part of A, and stores it in shared memory. Elements past K are zero.
void store_shared(uint k0) {
    [[unroll]] for (uint s = 0; s < A_LOADS; s++) {
        uint quad = s * THREADS + THREAD;
        [[unroll]] for (uint r = 0; r < ROWS; r++) {
            vec4 x = decode_quad(DTYPE0, a_words[r * A_LOADS + s]);
            if (NORM != 0) x = (x - means[r / 4][r % 4]) * inverse_deviations[r / 4][r % 4];
            if (FACTORS != 0) x *= decode_quad(OF_FACTORS(DTYPE, ), factor_words[r * A_LOADS + s]);
            if (FACTORS == 2) x += decode_quad(OF_FACTORS(DTYPE, ), shift_words[s]);
            if (TILE_K / 4 % THREADS == 0 || quad < TILE_K / 4) {
                a_tile[(r * RUN_QUADS + quad % RUN_QUADS) * PITCH + quad / RUN_QUADS] =
                    k0 + quad * 4 < size_k ? x : vec4(0);
            }
        }
    }
}

vec4 weight_quad(uint chunk, uint quad) {
    if (!PACKED) return decode_quad(DTYPE1, quad == 0 ? weights[chunk] : weights[chunk].zwzw);
    return SCALES_SUMS ? centred_values(weights[chunk], quad)
        : dequantize_quad(weights[chunk], quad, scale_and_offset(scales[chunk]));
}

void multiply_run(uint i) {
    vec4 run_sums[QUADS];
    float a_sum = 0.0;
    [[unroll]] for (uint j = 0; j < QUADS; j++) run_sums[j] = vec4(0);
    [[unroll]] for (uint quad = 0; quad < RUN_QUADS; quad++) {
        vec4 a[ROWS];
        [[unroll]] for (uint r = 0; r < ROWS; r++)
            a[r] = a_tile[(r * RUN_QUADS + quad) * PITCH + i * THREADS_K + thread_k];
        a_sum += a[0].x + a[0].y + a[0].z + a[0].w;
        [[unroll]] for (uint j = 0; j < QUADS; j++) {
            mat4 b;  // b[e] holds the weights of four columns at element e of this quad of K
            [[unroll]] for (uint line = 0; line < 4; line++) {
                b[line] = B_K_MAJOR ? weight_quad(i * LINES + j * 4 + line, quad) : weight_quad(i * LINES + line, j);
            }
            if (B_K_MAJOR) b = transpose(b);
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
        sums[line / 4][line % 4] += MINIMA ? scale.x * sum - scale.y * a_sum
            : scale.x * (ZERO_POINTS ? sum - scale.y * a_sum : sum);
    }
}

// Sums a quad of the single row from fully dequantised weights. The main loop subtracts the zero points from whole
// sums, which turns an infinity into NaN, so such results are computed again here.
vec4 direct_sum(uint column) {
    vec4 sum = vec4(0);
    [[dont_unroll]] for (uint k = 0; k < size_k && !all(isnan(sum)); k += 4) {
        vec4 x = quad0(a_start(0) + k);
        if (NORM != 0) x = (x - means[0].x) * inverse_deviations[0].x;
        if (FACTORS != 0) x *= OF_FACTORS(quad, (factors_start() + row_of(0) * factor_pitch + k));
        if (FACTORS == 2) x += OF_FACTORS(quad, (factors_start() + k + shift_offset));
        [[unroll]] for (uint lane = 0; lane < 4; lane++) {
            uint own = min(column + lane, columns - 1);
            sum[lane] += dot(x,
                load_weight_quad(address(VIEW1, 0) + own * b_pitch, address(VIEW2, 0) + own * scale_pitch, k));
        }
    }
    return sum;
}

void main() {
    if (group_index() >= groups) return;
    thread_k = B_K_MAJOR ? THREAD % THREADS_K : THREAD / THREADS_N;
    uint column = (choose_columns() * THREADS_N + (B_K_MAJOR ? THREAD / THREADS_K : THREAD % THREADS_N)) * COLUMNS;
    load_a(0);
    start_b(column);
    [[unroll]] for (uint i = 0; i < LOADS; i++) load_run(0, i);

    // The first ROWS * QUADS threads of each set finish one quad each.
    uint own_row = thread_k / QUADS, own_column = column + thread_k % QUADS * 4;
    bool finishes = own_row < rows && own_column < columns;
    if (ROW_BLOCKS) {
        finishes = own_row < min(rows - block_row, ROWS) && own_column < columns;
        own_row += block_row;
    }
    uint index = finishes ? own_row * columns + own_column : 0, count = min(columns - (finishes ? own_column : 0), 4);
    EpilogueOperands operands = fetch_operands(index, count);

    if (NORM != 0) [[unroll]] for (uint r = 0; r < ROW_QUADS; r++) {
        means[r] = NORM == LAYER_NORM ? moments(4 * r, false, vec4(0)) : vec4(0);
        inverse_deviations[r] = inversesqrt(moments(4 * r, true, means[r]) + epsilon);
    }
    [[unroll]] for (uint j = 0; j < ROWS * QUADS; j++) sums[j] = vec4(0);
    uint k = 0;
    [[dont_unroll]] do {
        store_shared(k);
        barrier();
        k += TILE_K;
        if (MULTIPLE_TILES) load_a(k);
        [[unroll]] for (uint i = 0; i < LOADS; i++) {
            multiply_run(i);
            if (MULTIPLE_TILES) load_run(k, i);
        }
        if (MULTIPLE_TILES) barrier();
    } while (MULTIPLE_TILES && k < size_k);

    vec4 own = vec4(0);
    [[unroll]] for (uint j = 0; j < ROWS * QUADS; j++) {
        vec4 sum = team_reduce(OP_ADD, sums[j], THREADS_K, B_K_MAJOR ? 1 : THREADS_N);
        if (j == 0 || thread_k == j) own = sum;
    }
    if (SCALES_SUMS && ZERO_POINTS) {
        [[dont_flatten]] if (finishes && any(isnan(own))) own = mix(own, direct_sum(own_column), isnan(own));
    }
    if (finishes) store_with_epilogue(index, count, own, operands);
}

/* variants
[gemv]
axes.team = { subgroups = { SUBGROUPS = 1 }, shared = {} }
axes.size = { small = { INPUTS = 3, STEPS = 4 }, large = { INPUTS = 7, STEPS = 16 } }
*/
