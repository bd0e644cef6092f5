// Shared by the shaders that multiply by a short K without shared memory (such as stream.comp), on
// cooperative matrices (fragments) with the known layout of common/fragment_layout.glsl.
//
// A subgroup holds all of K for 32 columns of B (slot 1), which is K-major with whole chunks. It multiplies them by 16
// rows of A at a time. In each of K_STEPS steps, the four lanes of a line take one chunk each. The columns are permuted
// among the lanes, so that a lane ends with eight consecutive columns of each of its two rows.

#include "common/fragment_layout.glsl"
#include "common/repeat.glsl"

uvec4 b_words[K_STEPS * 4], a_words[K_STEPS * 2];

uint own_k(uint step) { return (step * 4 + LANE_PART) * CHUNK; }
bool has_k(uint step) { return step + 1 < K_STEPS || own_k(step) < size_k; }

// Returns one of the four columns whose weights this lane loads.
uint permuted_column(uint i) { return LANE_LINE / 2 * 8 + i * 2 + LANE_LINE % 2; }

// Columns past the end read the last one, and their results are dropped.
void load_weights(uint start, uint first) {
    [[unroll]] for (uint i = 0; i < 4; i++) {
        uint column = (start + min(first + permuted_column(i), columns - 1) * b_column_pitch) / CHUNK + LANE_PART;
#define LOAD_WEIGHTS(step) b_words[step * 4 + i] = uvec4(0); \
        if (has_k(step)) b_words[step * 4 + i] = READ_ALIGNED_CHUNK(1, column + step * 4)
        REPEAT_UP_TO_8(K_STEPS, LOAD_WEIGHTS)
    }
}

// The left and the right quad of each lane's columns.
Accumulator products[2];

void multiply_step(uint step) {
    FragmentA first_a, second_a;
    FILL_FRAGMENT(first_a, a_words[2 * step].xy, a_words[2 * step + 1].xy)
    FILL_FRAGMENT(second_a, a_words[2 * step].zw, a_words[2 * step + 1].zw)
    [[unroll]] for (uint j = 0; j < 2; j++) {
        uint at = step * 4 + 2 * j;
        FragmentB first_b, second_b;
        FILL_FRAGMENT(first_b, b_words[at].xy, b_words[at + 1].xy)
        FILL_FRAGMENT(second_b, b_words[at].zw, b_words[at + 1].zw)
        products[j] = coopMatMulAdd(second_a, second_b, coopMatMulAdd(first_a, first_b, products[j]));
    }
}

// Multiplies `a_words`, which has each step's chunks of the upper and the lower row, into `products`.
void multiply() {
    products[0] = products[1] = Accumulator(0.0);
    REPEAT_UP_TO_8(K_STEPS, multiply_step)
}
