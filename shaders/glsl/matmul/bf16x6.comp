#version 450
// Tiled matmul and implicit GEMM convolution in float32, as six products of bfloat16 pieces. See bf16x6.glsl for the
// work. With K_SLICES, there are that many sets of subgroups, which keeps a device busy with fewer tiles.

#include "common/prelude.glsl"
#extension GL_EXT_bfloat16 : require
#extension GL_EXT_shader_explicit_arithmetic_types_int16 : require

#define SHARED_SIZE (2 * BUFFER_SIZE > SUMS_SIZE ? 2 * BUFFER_SIZE : SUMS_SIZE)
#define SUMS_SIZE ((K_SLICES - 1) * TILE_M * TILE_N / 2)
#include "matmul/bf16x6.glsl"

// Returns where a later slice leaves one of this thread's pairs of sums.
uint place_of(uint slice, uint pair) {
    return ((slice - 1) * TILE_M / 2 + pair) * (THREADS / K_SLICES) + SUBGROUP_IN_SLICE * 32 + gl_SubgroupInvocationID;
}

// Adds the later slices' sums to the first one's. Returns whether this is the first.
bool add_slices() {
    if (K_SLICES == 1) return true;
    barrier();
    if (OWN_SLICE != 0) {
        [[unroll]] for (uint quad = 0; quad < FRAGMENTS_M * 4; quad++) {
            uvec4 bits = floatBitsToUint(LINE_OF(sums[quad / 2], quad % 2));
            tile[place_of(OWN_SLICE, 2 * quad)] = bits.xy;
            tile[place_of(OWN_SLICE, 2 * quad + 1)] = bits.zw;
        }
    }
    barrier();
    if (OWN_SLICE != 0) return false;
    [[unroll]] for (uint slice = 1; slice < K_SLICES; slice++) {
        [[unroll]] for (uint i = 0; i < FRAGMENTS_M * 2; i++) {
            Accumulator other = Accumulator(0.0);
            [[unroll]] for (uint pair = 0; pair < 4; pair++) {
                vec2 values = uintBitsToFloat(tile[place_of(slice, 4 * i + pair)]);
                other[2 * pair] = values.x;
                other[2 * pair + 1] = values.y;
            }
            sums[i] += other;
        }
    }
    return true;
}

void main() {
    if (group_index() >= groups) return;
    start_sums();
    add_six_products(first_k, end_k);
    if (add_slices()) finish();
}

/* variants
[matmul_bf16x6]
defines = { COOPMAT = 1 }
axes.size = { small = { INPUTS = 3, STEPS = 4 }, large = { INPUTS = 7, STEPS = 16 } }
*/
