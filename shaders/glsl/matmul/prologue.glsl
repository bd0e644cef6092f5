// Applies the prologue of common/prologue.glsl to a tiled matmul's chunks of A, on their way to shared memory. A must
// be a single vectorised matrix, whose elements the prologue's operands number in row-major order.

#include "common/prologue.glsl"

const uint CHUNK_QUADS = CHUNK / 4;
EpilogueOperands a_operands[A_LOADS * CHUNK_QUADS];

// Loads the operands for this thread's chunks of the tile that starts at `k0`.
void load_prologue_operands(uint k0) {
    if (PROLOGUE_REGISTER == 0) return;
    uint k = min(k0 + a_k(), size_k - CHUNK);
    [[unroll]] for (uint i = 0; i < A_LOADS * CHUNK_QUADS; i++) {
        uint index = min(first_row + a_line(i / CHUNK_QUADS), rows - 1) * size_k + k + i % CHUNK_QUADS * 4;
        a_operands[i] = fetch_prologue_operands(index, i < CHUNK_QUADS, a_operands[i % CHUNK_QUADS]);
    }
}

// Returns a quad of chunk `i` after the prologue. Elements that A does not have stay zero.
vec4 after_prologue(vec4 values, uint k0, uint i, uint quad) {
    if (PROLOGUE_REGISTER == 0) return values;
    return mix(vec4(0), run_prologue(values, a_operands[i * CHUNK_QUADS + quad]), bvec4(within_k(k0 + a_k())));
}
