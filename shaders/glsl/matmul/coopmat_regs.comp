#version 450
// Large matmul and implicit GEMM convolution on cooperative matrices (fragments) with the known layout of
// common/fragment_layout.glsl. See tiles.glsl for the operands' layout. B must be K-major with whole chunks, and TILE_K
// is 64.
//
// coopmat.comp is bound by the bandwidth of shared memory. Here only A passes through shared memory, double-buffered,
// with one barrier in each iteration. B is loaded straight into registers, and results are stored from registers.
//
// A workgroup computes a TILE_M x TILE_N tile. Each subgroup computes all the tile's rows and 32 of its columns. The
// columns are permuted among the lanes so that each lane ends with two whole quads of a row. If GATED, those are at the
// same place in the two halves of B, and the prologue is applied to each before the epilogue combines them.

#include "common/prelude.glsl"

#define CHUNK 8
#include "matmul/tiles.glsl"
#include "common/prologue.glsl"
#include "common/fragment_layout.glsl"

// Set if the output lies in aligned runs of eight elements. In float16, a lane's two quads are then made adjacent, and
// are written by one store.
layout(constant_id = 8) const bool OUTPUT_CHUNKS = false;
const bool PAIRED = OUTPUT_CHUNKS ? NATIVE_HALVES : false;
const uint LANE_PITCH = PAIRED ? 8 : 4, QUAD_PITCH = PAIRED ? 4 : GATED ? 0 : 16;
const uint SUBGROUP_COLUMNS = GATED ? 16 : 32;

// An iteration takes its eight chunks of K in two halves, the even chunks and then the odd ones, so that the first load
// of a column touches its whole cache line. In each half, the four lanes that share a column load one chunk each. The
// iteration is unrolled into phases. A phase multiplies one row of fragments, 16 rows of A, in one half.
const uint FRAGMENTS_M = TILE_M / 16, PHASES = 2 * FRAGMENTS_M;
const uint A_PITCH = A_CHUNKS + 1, BUFFER_SIZE = TILE_M * A_PITCH;

// The software pipeline. A's fragments are read A_PREFETCH phases ahead, and B is loaded B_PREFETCH halves ahead. The
// next tile of A goes to shared memory in STORE_PHASE, and the loads of the one after start in LOAD_PHASE. These were
// chosen by timing, and NVIDIA's compiler is sensitive to them: a neighbouring phase can cost 20%, and an equivalent
// rewrite of the loop 5%.
const uint A_PREFETCH = 2, B_PREFETCH = TILE_N == 256 ? 2 : 1;
const uint BARRIER_PHASE = PHASES - A_PREFETCH, LAST_PHASE = PHASES - 1;
#define BY_TILE(of_128_rows, of_64_by_256, others) \
    (TILE_M == 128 ? (of_128_rows) : TILE_M != 64 ? (others) : TILE_N == 256 ? (of_64_by_256) : (others))
const uint STORE_PHASE = PACKED ? BY_TILE(1, BARRIER_PHASE, BARRIER_PHASE) : BY_TILE(0, BARRIER_PHASE, 1);
const uint LOAD_PHASE = PACKED ? BY_TILE(1, LAST_PHASE, LAST_PHASE) : BY_TILE(0, BARRIER_PHASE, LAST_PHASE);

shared uvec4 tile[2 * BUFFER_SIZE];

Accumulator sums[FRAGMENTS_M * 2];
FragmentA a_fragments[A_PREFETCH * 2];
uvec4 b_prefetched[B_PREFETCH * 4];
uint own_column, b_columns[4], last_k0;

// Stores A's prefetched chunks in shared memory. A chunk's words are scattered so that coopMatLoad gives them all to
// the lane that holds the same chunk of B.
void store_shared(uint buffer_base) {
    uint chunk = THREAD % A_CHUNKS, at = buffer_base + a_line(0) * A_PITCH + chunk % 2 * 4;
    [[unroll]] for (uint i = 0; i < A_LOADS; i++) {
        uvec4 words = in_pairs_order(a_chunks[i]);
        if (has_a_line(i)) {
            [[unroll]] for (uint w = 0; w < 4; w++) tile[at + i * A_STEP * A_PITCH + w][chunk / 2] = words[w];
        }
    }
}

void read_a_fragments(uint buffer_base, uint phase) {
    uint at = buffer_base + phase % FRAGMENTS_M * 16 * A_PITCH + phase / FRAGMENTS_M * 4;
    coopMatLoad(a_fragments[phase % A_PREFETCH * 2], tile, at, A_PITCH, BY_ROWS);
    coopMatLoad(a_fragments[phase % A_PREFETCH * 2 + 1], tile, at + 2, A_PITCH, BY_ROWS);
}

// Returns the start along K of a later iteration. Past the end it returns that of the last one, because a branch would
// keep the driver from interleaving the loads with the multiplications.
uint k0_after(uint k0, uint iterations) { return min(k0 + iterations * TILE_K, last_k0); }

void load_b_half(uint k0, uint k_half) {
    uint offset = k0 / CHUNK + k_half;
    [[unroll]] for (uint i = 0; i < 4; i++) {
        uvec4 chunk = uvec4(0);
        if (within_k(k0 + (2 * LANE_PART + k_half) * CHUNK)) chunk = READ_ALIGNED_CHUNK(1, b_columns[i] + offset);
        b_prefetched[k_half % B_PREFETCH * 4 + i] = chunk;
    }
}

// A lane's quantised values for both halves are adjacent, and share one scale. They need few registers, so they are
// loaded a whole iteration ahead.
uvec4 b_quantized[4], next_b_quantized[4];
uvec2 scales[4], next_scales[4];
uint scale_columns[4];

void prefetch_quantized(uint k0) {
    uint k = k0 + 2 * LANE_PART * CHUNK;
    [[unroll]] for (uint i = 0; i < 4; i++) {
        uint at = b_columns[i] + k0 / (2 * CHUNK);
        next_b_quantized[i] = uvec4(0);
        next_scales[i] = uvec2(0);
        if (!within_k(k)) continue;
        next_b_quantized[i] = STRADDLES ? load_stream(b_columns[i], k, 2 * CHUNK)
            : BITS == 8 ? quads1[at] : BITS == 4 ? pairs1[at].xyxy : uvec4(words1[at]);
        next_scales[i] = load_scale(scale_columns[i], k);
    }
}

// Returns the eight float16 weights of this lane's column `i` in one half of the iteration.
uvec4 b_float16(uint k_half, uint i) {
    if (!PACKED) return b_prefetched[k_half % B_PREFETCH * 4 + i];
    uvec2 second = STRADDLES ? shifted_stream(b_quantized[i].yzw, CHUNK * BITS % 32).xy
        : BITS == 8 ? b_quantized[i].zw : BITS == 4 ? b_quantized[i].yy : b_quantized[i].xx >> 16;
    return dequantize_halves(k_half == 0 ? b_quantized[i].xy : second, scales[i]);
}

// With few workgroups, each iteration would wait for its weights to come from memory. So the threads of the whole
// launch first load a word from each 64 bytes of float16 weights, which brings them all into the cache at once.
layout(constant_id = 9) const uint WARMING_LOADS = 0;
uint warmed[WARMING_LOADS + 1];

void warm_cache() {
    [[unroll]] for (uint i = 0; i < WARMING_LOADS; i++) {
        uint at = ((i * groups + group_index()) * THREADS + THREAD) * 32;
        warmed[i] = 0;
        if (at < weight_count) warmed[i] = words1[(address(VIEW1, 0) + at) / 2];
    }
}

// Uses those words, or the driver would drop their loads.
void end_warming() {
    [[unroll]] for (uint i = 0; i < WARMING_LOADS; i++) output_base += uint(always_false(warmed[i]));
}

// Runs one iteration. `current` and `next` are the offsets of A's two buffers in shared memory.
void multiply(uint k0, uint current, uint next) {
    FragmentB b[4];
    if (PACKED) {
        b_quantized = next_b_quantized;
        scales = next_scales;
        prefetch_quantized(k0_after(k0, 1));
    }
    [[unroll]] for (uint phase = 0; phase < PHASES; phase++) {
        uint k_half = phase / FRAGMENTS_M, fragment_m = phase % FRAGMENTS_M;
        if (fragment_m == 0) {
            [[unroll]] for (uint j = 0; j < 2; j++) {
                uvec4 upper = b_float16(k_half, 2 * j), lower = b_float16(k_half, 2 * j + 1);
                FragmentB first, second;
                FILL_FRAGMENT(first, upper.xy, lower.xy)
                FILL_FRAGMENT(second, upper.zw, lower.zw)
                b[j] = first;
                b[2 + j] = second;
            }
        }
        uint later_half = k_half + B_PREFETCH;
        if (!PACKED && fragment_m == FRAGMENTS_M - 1) load_b_half(k0_after(k0, later_half / 2), later_half % 2);
        if (phase == STORE_PHASE) store_shared(next);
        if (phase == LOAD_PHASE) load_a(k0_after(k0, 2));
        FragmentA first = a_fragments[phase % A_PREFETCH * 2], second = a_fragments[phase % A_PREFETCH * 2 + 1];
        [[unroll]] for (uint j = 0; j < 2; j++)
            sums[2 * fragment_m + j] = coopMatMulAdd(first, b[j], sums[2 * fragment_m + j]);
        [[unroll]] for (uint j = 0; j < 2; j++)
            sums[2 * fragment_m + j] = coopMatMulAdd(second, b[2 + j], sums[2 * fragment_m + j]);
        if (phase == BARRIER_PHASE) barrier();
        read_a_fragments(phase + A_PREFETCH < PHASES ? current : next, (phase + A_PREFETCH) % PHASES);
    }
}

// Runs the epilogue on 32 rows, and stores them. A dynamic index would spill `sums` to memory, so it finishes the first
// entries and shifts the rest down. `all_inside` says that every quad exists, which saves the bounds checks.
void finish_rows(uint row, bool all_inside, EpilogueOperands of_columns[2]) {
    OutputQuad out_quads[8];
    EpilogueOperands operands[8];
    [[unroll]] for (uint i = 0; i < 8; i++) {
        uint own_row = row + i / 2 * 8 + LANE_LINE, column = own_column + i % 2 * QUAD_PITCH;
        out_quads[i] = all_inside ? locate_inner_quad(own_row, column) : locate_quad(own_row, column);
        operands[i] = fetch_row_operands(out_quads[i].index, max(out_quads[i].count, 1), of_columns[i % 2]);
    }
    [[unroll]] for (uint i = 0; i < 8; i += 2) {
        vec4 left = run_epilogue(recompute_nans(out_quads[i], LINE_OF(sums[i / 4 * 2], i / 2 % 2)), operands[i]);
        vec4 right = run_epilogue(recompute_nans(out_quads[i + 1], LINE_OF(sums[i / 4 * 2 + 1], i / 2 % 2)),
            operands[i + 1]);
        if (!all_inside && out_quads[i].count == 0) continue;
        if (PAIRED) {
            store_chunk(out_quads[i].index, left, right);
        } else {
            store_floats(out_quads[i].index, out_quads[i].count, left);
            if (all_inside || out_quads[i + 1].count > 0)
                store_floats(out_quads[i + 1].index, out_quads[i + 1].count, right);
        }
    }
    [[unroll]] for (uint j = 4; j < FRAGMENTS_M * 2; j++) sums[j - 4] = sums[j];
}

void finish() {
    EpilogueOperands of_columns[2];
    [[unroll]] for (uint i = 0; i < 2; i++) {
        OutputQuad top = locate_quad(0, own_column + i * QUAD_PITCH);
        of_columns[i] = fetch_column_operands(top.index, max(top.count, 1));
    }
    uint row = 0, own_rows = min(rows - first_row, TILE_M);
    uint inner_rows = PAIRED || first_column + own_column + QUAD_PITCH < columns ? own_rows : 0;
    [[dont_unroll]] for (; row + 32 <= inner_rows; row += 32) finish_rows(row, true, of_columns);
    [[dont_unroll]] for (; row < own_rows; row += 32) finish_rows(row, false, of_columns);
}

// The same if GATED. The prologue's operands are those of the columns in each half.
void finish_gated() {
    uint column = first_column + own_column;
    EpilogueOperands of_left = fetch_prologue_operands(column), of_right = fetch_prologue_operands(columns + column);
    EpilogueOperands of_columns = fetch_column_operands(column, 4);
    [[dont_unroll]] for (uint row = LANE_LINE; row < min(rows - first_row, TILE_M); row += 32) {
        [[unroll]] for (uint line = 0; line < 4; line++) {
            OutputQuad out_quad = locate_quad(row + line * 8, own_column);
            EpilogueOperands operands = fetch_row_operands(out_quad.index, 4, of_columns);
            operands.slots[0] = run_prologue(LINE_OF(sums[line / 2 * 2 + 1], line % 2), of_right);
            vec4 result = run_epilogue(run_prologue(LINE_OF(sums[line / 2 * 2], line % 2), of_left), operands);
            if (out_quad.count > 0) store_floats(out_quad.index, 4, result);
        }
        [[unroll]] for (uint j = 4; j < FRAGMENTS_M * 2; j++) sums[j - 4] = sums[j];
    }
}

void main() {
    if (group_index() >= groups) return;
    uint batch = choose_tile();
    last_k0 = first_k + (end_k - first_k - 1) / TILE_K * TILE_K;
    own_column = gl_SubgroupID * SUBGROUP_COLUMNS + LANE_PART * LANE_PITCH;
    start_a(batch);
    load_a(first_k);
    [[unroll]] for (uint i = 0; i < 4; i++) {
        uint permuted = LANE_LINE / 2 * LANE_PITCH + i / 2 * QUAD_PITCH + i % 2 * 2 + LANE_LINE % 2;
        uint column = min(first_column + gl_SubgroupID * SUBGROUP_COLUMNS + permuted, columns - 1);
        if (GATED) column += i / 2 * columns;
        uint start = address(VIEW1, batch) + column * b_column_pitch;
        b_columns[i] = STRADDLES ? start / 4
            : PACKED ? start / max(2 * BITS, 1) + LANE_PART : in_chunks(start) + 2 * LANE_PART;
        if (PACKED) scale_columns[i] = address(VIEW2, 0) + column * scale_pitch;
    }
    if (PACKED) prefetch_quantized(first_k);
    else [[unroll]] for (uint k_half = 0; k_half < B_PREFETCH; k_half++) load_b_half(first_k, k_half);
    [[unroll]] for (uint i = 0; i < FRAGMENTS_M * 2; i++) sums[i] = Accumulator(0.0);
    warm_cache();
    store_shared(0);
    load_a(k0_after(first_k, 1));
    barrier();
    [[unroll]] for (uint phase = 0; phase < A_PREFETCH; phase++) read_a_fragments(0, phase);

    uint k0 = first_k, current = 0;
    [[dont_unroll]] do {
        multiply(k0, current, BUFFER_SIZE - current);
        current = BUFFER_SIZE - current;
        k0 += TILE_K;
    } while (k0 < end_k);
    end_warming();

    if (first_column + own_column >= columns) return;
    if (GATED) finish_gated();
    else finish();
}

/* variants
[matmul_coopmat_regs]
defines = { COOPMAT = 1 }
axes.size = { small = { INPUTS = 3, STEPS = 4 }, large = { INPUTS = 7, STEPS = 16 } }
*/
