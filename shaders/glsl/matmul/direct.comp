#version 450
// Direct convolution in float16; see direct.glsl. The weights are whole fragments in the order in which they are used,
// which vkinfer/kernels/matmul/direct.py describes. An iteration is unrolled into steps, one for each group of channels
// and column of the window. Each fragment that a step reads from shared memory serves all the taps of that column.

#include "common/prelude.glsl"

#define CHUNK 8
#define PIECES 1
#include "matmul/direct.glsl"

layout(constant_id = 8) const uint AHEAD = 2;  // the steps whose weights are in registers; it divides STEPS_EACH

const uint STEPS_EACH = DEPTH * WINDOW_WIDTH, STEP_FRAGMENTS = 2 * WINDOW_HEIGHT;

uvec4 weights[AHEAD * STEP_FRAGMENTS];

void store_patch() {
    uint at = THREAD % CHUNKS / 2 * PLANE + THREAD / CHUNKS * 4 + THREAD % 2 * 2;
    [[unroll]] for (uint i = 0; i < LOADS; i++) {
        if (past_patch(i)) continue;
        tile[at + i * LOAD_STEP * 4] = pixel_chunks[i].xy;
        tile[at + i * LOAD_STEP * 4 + 1] = pixel_chunks[i].zw;
    }
}

void load_weights(uint start, uint step) {
    [[unroll]] for (uint i = 0; i < STEP_FRAGMENTS; i++)
        weights[step % AHEAD * STEP_FRAGMENTS + i] = READ_ALIGNED_CHUNK(1, start + (step * STEP_FRAGMENTS + i) * 32);
}

void multiply(uint strip, uint step) {
    FragmentA left[STEP_FRAGMENTS];
    [[unroll]] for (uint i = 0; i < STEP_FRAGMENTS; i++) {
        FragmentA fragment;
        uvec4 words = weights[step % AHEAD * STEP_FRAGMENTS + i];
        FILL_FRAGMENT(fragment, words.xz, words.yw)
        left[i] = fragment;
    }
    uint at = strip + step / WINDOW_WIDTH * PLANE + step % WINDOW_WIDTH * 4;
    [[unroll]] for (uint row = 0; row < ROWS + WINDOW_HEIGHT - 1; row++) {
        FragmentB pixels;
        uvec2 upper = tile[at + row * PATCH_WIDTH * 4], lower = tile[at + (row + ROWS) * PATCH_WIDTH * 4];
        FILL_FRAGMENT(pixels, upper, lower)
        [[unroll]] for (uint i = 0; i < STEP_FRAGMENTS; i++) {
            uint sum = 2 * (row - i / 2) + i % 2;
            if (sum < 2 * ROWS) sums[sum] = coopMatMulAdd(left[i], pixels, sums[sum]);
        }
    }
}

void main() {
    if (group_index() >= groups) return;
    Work work = find_work();
    uint iteration = work.iteration;
    locate_patch(work);
    load_patch(iteration, work.end);

    // Sets of filters past the end read the last one, and their results are dropped.
    const uint SLICE_PITCH = STEPS_EACH * STEP_FRAGMENTS * 32;
    uint last_set = (filters - 1) / 32;
    uint set_start = (work.phase * (last_set + 1) + min(work.filter_set, last_set)) * iterations + iteration;
    uint own_weights = address(VIEW1, 0) / CHUNK + (set_start * K_SLICES + work.slice) * SLICE_PITCH
        + gl_SubgroupInvocationID;
    [[unroll]] for (uint step = 0; step < AHEAD; step++) load_weights(own_weights, step);
    [[unroll]] for (uint i = 0; i < 2 * ROWS; i++) sums[i] = Accumulator(0.0);

    uint strip = strip_start(work.slice);
    [[dont_unroll]] do {
        barrier();
        store_patch();
        barrier();
        bool goes_on = ++iteration < work.end;
        load_patch(iteration, work.end);
        // The last iteration loads its own weights again, since a branch would part the loads from the arithmetic.
        uint next_weights = own_weights + (goes_on ? K_SLICES * SLICE_PITCH : 0);
        [[unroll]] for (uint step = 0; step < STEPS_EACH; step++) {
            multiply(strip, step);
            load_weights(step + AHEAD < STEPS_EACH ? own_weights : next_weights, (step + AHEAD) % STEPS_EACH);
        }
        own_weights = next_weights;
    } while (iteration < work.end);
    store_results(work);
}

/* variants
[matmul_direct]
defines = { COOPMAT = 1 }
axes.size = { small = { INPUTS = 3, STEPS = 4 }, large = { INPUTS = 7, STEPS = 16 } }
*/
