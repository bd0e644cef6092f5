#version 450
// GEMV of quantised weights on cooperative matrices (fragments) with the known layout of common/fragment_layout.glsl.
// See gemv.glsl for the operands. gemv.comp is bound by the instructions that decode and multiply such weights. Here
// they are decoded in pairs, to float16, and are the left operand of the matrix units. A's rows are the right one.
//
// Work: all of A goes to shared memory at the start, after its prologue. A workgroup has SUBGROUPS_N sets of THREADS_K
// threads, and each set computes 16 columns. In a step, a subgroup takes four runs of RUN weights of each column,
// and each lane one run of two columns. A set's subgroups take the steps in turns, and there are no more of them than
// steps. Loading further ahead takes registers, and inside a model loses more than it gains.

#include "common/prelude.glsl"

layout(constant_id = 5) const uint SIZE_K = 256;  // a multiple of RUN

#define CHUNK 8
#include "matmul/gemv.glsl"
#include "common/chunks.glsl"
#include "common/fragment_layout.glsl"
#include "common/repeat.glsl"

const uint RUN = 64, RUN_CHUNKS = RUN / CHUNK, STEP_K = 4 * RUN, ALL_STEPS = (SIZE_K + STEP_K - 1) / STEP_K;
const uint SUBGROUPS_K = THREADS_K / 32, SUBGROUPS_N = THREADS / THREADS_K;
const uint TURNS = (ALL_STEPS + SUBGROUPS_K - 1) / SUBGROUPS_K;
const uint RUN_WORDS = 2 * (BITS + uint(BITS == 0));
const uint RUN_BLOCKS = BLOCK == 0 ? 1 : (RUN + BLOCK - 1) / (BLOCK + uint(BLOCK == 0));
// One load serves all the blocks of a run if their scales lie in one word. Each block's are SCALE_BITS further up.
const uint SCALE_BITS = SUPERBLOCK == 0 ? 8 * BYTES2 * (1 + uint(ZERO_POINTS))
    : SUPERBLOCK < RUN ? 32 : MINIMA ? 16 : 8;
const uint SCALE_LOADS = RUN_BLOCKS * SCALE_BITS <= 32 ? 1 : RUN_BLOCKS;
const uint LOAD_WORDS = RUN_WORDS % 4 == 0 ? 4 : 2;
const uint A_LOADS = (ALL_STEPS * STEP_K / CHUNK + THREADS - 1) / THREADS;

// A's chunks are ordered by step, by their place in a run, by row and then by run, which is how the lanes read them.
const uint A_PITCH = 4 * ROWS + 1;
shared uvec4 a_tile[ALL_STEPS * RUN_CHUNKS * A_PITCH];
shared float partials[SUBGROUPS_K * ROWS * SUBGROUPS_N * 16];

uint b_starts[2], scale_starts[2], weights[2 * RUN_WORDS];
uvec2 scales[2 * SCALE_LOADS];
uvec4 a_words[ROWS * A_LOADS * 2], factor_words[ROWS * A_LOADS * 2], shift_words[A_LOADS * 2];
Accumulator sums[2];

// The start along K of one of this thread's quads of A.
uint a_k(uint quad) { return (quad / 2 * THREADS + THREAD) * CHUNK + quad % 2 * 4; }
bool has_quad(uint quad) { return (quad / 2 + 1) * THREADS * CHUNK <= SIZE_K || a_k(quad) < SIZE_K; }

void load_a() {
    [[unroll]] for (uint i = 0; i < ROWS * A_LOADS * 2; i++) {
        uint r = i / (A_LOADS * 2), quad = i % (A_LOADS * 2), k = has_quad(quad) ? a_k(quad) : 0;
        a_words[i] = quad_words0(a_start(r) + k);
        if (FACTORS != 0) factor_words[i] = OF_FACTORS(quad_words, (factors_start() + row_of(r) * factor_pitch + k));
        if (FACTORS == 2 && r == 0) shift_words[quad] = OF_FACTORS(quad_words, (factors_start() + shift_offset + k));
    }
}

// Returns the means of the rows or, if `second`, the means of their squared distances from `centres`.
vec4 moments(bool second, vec4 centres) {
    vec4 totals = vec4(0);
    [[unroll]] for (uint i = 0; i < ROWS * A_LOADS * 2; i++) {
        uint r = i / (A_LOADS * 2);
        vec4 x = decode_quad(DTYPE0, a_words[i]) - centres[r];
        totals[r] += has_quad(i % (A_LOADS * 2)) ? dot(x, second ? x : vec4(1)) : 0.0;
    }
    totals = team_reduce(OP_ADD, totals, THREADS, 1);
    [[unroll]] for (uint r = 0; r < ROWS; r++) totals[r] = quotient(totals[r], float(SIZE_K));
    return totals;
}

// Applies the prologue to A, and stores it in shared memory. Elements past K are zero.
void store_shared() {
    vec4 means = NORM == LAYER_NORM ? moments(false, vec4(0)) : vec4(0);
    vec4 inverse_deviations = NORM != 0 ? inversesqrt(moments(true, means) + epsilon) : vec4(1);
    [[unroll]] for (uint i = 0; i < ROWS * A_LOADS; i++) {
        uint r = i / A_LOADS, chunk = i % A_LOADS * THREADS + THREAD;
        vec4 x[2];
        [[unroll]] for (uint h = 0; h < 2; h++) {
            x[h] = decode_quad(DTYPE0, a_words[2 * i + h]);
            if (NORM != 0) x[h] = (x[h] - means[r]) * inverse_deviations[r];
            if (FACTORS != 0) x[h] *= decode_quad(OF_FACTORS(DTYPE, ), factor_words[2 * i + h]);
            if (FACTORS == 2) x[h] += decode_quad(OF_FACTORS(DTYPE, ), shift_words[i % A_LOADS * 2 + h]);
        }
        uvec4 halves = has_quad(i % A_LOADS * 2) ? in_pairs_order(float16_chunk(x[0], x[1])) : uvec4(0);
        uint run = chunk / RUN_CHUNKS;
        if (run < ALL_STEPS * 4)
            a_tile[(run / 4 * RUN_CHUNKS + chunk % RUN_CHUNKS) * A_PITCH + r * 4 + run % 4] = halves;
    }
}

// Loads this lane's runs of one step. A run past K has weights of zero, from scales of zero.
void load_step(uint step) {
    uint run = step * 4 + LANE_PART;
    [[unroll]] for (uint line = 0; line < 2; line++) {
        uint at = b_starts[line] + run * (RUN_WORDS / LOAD_WORDS);
        if (SIZE_K % STEP_K != 0) {
            [[unroll]] for (uint block = 0; block < SCALE_LOADS; block++) scales[line * SCALE_LOADS + block] = uvec2(0);
            if (run >= SIZE_K / RUN) continue;
        }
        [[unroll]] for (uint i = 0; i < RUN_WORDS / LOAD_WORDS; i++) {
            uvec4 loaded = LOAD_WORDS == 4 ? quads1[at + i] : pairs1[at + i].xyxy;
            [[unroll]] for (uint word = 0; word < LOAD_WORDS; word++)
                weights[line * RUN_WORDS + i * LOAD_WORDS + word] = loaded[word];
        }
        [[unroll]] for (uint block = 0; block < SCALE_LOADS; block++)
            scales[line * SCALE_LOADS + block] = load_scale(scale_starts[line], run * RUN | block * BLOCK);
    }
}

// Returns eight weights of a run as float16.
uvec4 decoded(uint line, uint chunk) {
    uint bit = chunk * CHUNK * BITS, first = line * RUN_WORDS + bit / 32, last = (line + 1) * RUN_WORDS - 1;
    uvec3 words = uvec3(weights[first], weights[min(first + 1, last)], weights[min(first + 2, last)]);
    uvec2 bits = bit % 32 == 0 ? words.xy : shifted_stream(words, bit % 32).xy;
    uint block = chunk * RUN_BLOCKS / RUN_CHUNKS;
    uvec2 scale = scales[line * SCALE_LOADS + block % SCALE_LOADS];
    if (SCALE_LOADS < RUN_BLOCKS) scale.y = SUPERBLOCK != 0 ? scale.y >> block * SCALE_BITS : block * SCALE_BITS;
    return dequantize_halves(bits, scale);
}

// The right operand's upper lines are the chunk's first four elements of A's rows, and its lower lines the last four.
// Each half of the weights has its own sums, of which only the columns for that half count. Later lines repeat rows.
void multiply_chunk(uint step, uint chunk) {
    uvec4 x = a_tile[(step * RUN_CHUNKS + chunk) * A_PITCH + gl_SubgroupInvocationID % (4 * ROWS)];
    uvec4 upper = decoded(0, chunk), lower = decoded(1, chunk);
    FragmentA first, second;
    FragmentB right;
    FILL_FRAGMENT(right, x.xy, x.zw)
    FILL_FRAGMENT(first, upper.xy, lower.xy)
    FILL_FRAGMENT(second, upper.zw, lower.zw)
    sums[0] = coopMatMulAdd(first, right, sums[0]);
    sums[1] = coopMatMulAdd(second, right, sums[1]);
}

void main() {
    if (group_index() >= groups) return;
    const uint WIDTH = SUBGROUPS_N * 16;
    uint first_column = choose_columns() * WIDTH, set = gl_SubgroupID / SUBGROUPS_K, turn = gl_SubgroupID % SUBGROUPS_K;
    load_a();
    [[unroll]] for (uint line = 0; line < 2; line++) {
        uint column = min(first_column + set * 16 + line * 8 + LANE_LINE, columns - 1);
        b_starts[line] = (address(VIEW1, 0) + column * b_pitch) / (4 * LOAD_WORDS);
        scale_starts[line] = address(VIEW2, 0) + column * scale_pitch;
    }
    load_step(turn);

    // The first threads finish one quad each.
    uint own_row = THREAD / (WIDTH / 4), own_column = THREAD % (WIDTH / 4) * 4;
    bool finishes = own_row < min(rows - block_row, ROWS) && first_column + own_column < columns;
    uint index = finishes ? (block_row + own_row) * columns + first_column + own_column : 0;
    uint count = min(columns - (finishes ? first_column + own_column : 0), 4);
    EpilogueOperands operands = fetch_operands(index, count);

    store_shared();
    sums[0] = sums[1] = Accumulator(0.0);
    barrier();
    uint step = turn;
    [[dont_unroll]] do {
#define MULTIPLY_CHUNK(chunk) multiply_chunk(step, chunk)
        REPEAT_UP_TO_8(RUN_CHUNKS, MULTIPLY_CHUNK)
        step += SUBGROUPS_K;
        if (TURNS > 1 && step < ALL_STEPS) load_step(step);
    } while (TURNS > 1 && step < ALL_STEPS);

    vec2 upper = LINE_OF(sums[0], 0).xy + LINE_OF(sums[1], 0).zw;
    vec2 lower = LINE_OF(sums[0], 1).xy + LINE_OF(sums[1], 1).zw;
    [[unroll]] for (uint e = 0; e < 2; e++) {
        uint row = 2 * LANE_PART + e, at = (turn * ROWS + row) * WIDTH + set * 16 + LANE_LINE;
        if (row >= ROWS) continue;
        partials[at] = upper[e];
        partials[at + 8] = lower[e];
    }
    barrier();
    if (!finishes) return;
    vec4 total = vec4(0);
    [[unroll]] for (uint other = 0; other < SUBGROUPS_K; other++) {
        uint at = (other * ROWS + own_row) * WIDTH + own_column;
        total += vec4(partials[at], partials[at + 1], partials[at + 2], partials[at + 3]);
    }
    store_with_epilogue(index, count, total, operands);
}

/* variants
[gemv_coopmat]
defines = { COOPMAT = 1, SUBGROUPS = 1 }
axes.size = { small = { INPUTS = 3, STEPS = 4 }, large = { INPUTS = 7, STEPS = 16 } }
*/
