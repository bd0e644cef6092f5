// Direct access to the elements of 16 x 16 cooperative matrices. Vulkan leaves it to the device which lane holds which
// element. Use this file only on devices where probe_fragments.comp has found the layout below, which is NVIDIA's.
//
// A line is a row of an A fragment or of an accumulator, or a column of a B fragment. Each group of four of the 32
// lanes holds two lines: LANE_LINE (the upper) and LANE_LINE + 8 (the lower). A lane's first four elements are on the
// upper line, as two pairs that start at 2 * LANE_PART and at 2 * LANE_PART + 8. Its last four elements are at the
// same positions on the lower line.
//
// A dot product does not depend on the order of its terms. So a lane may fill its two pairs with any four elements of
// a line, as long as it takes the same four from A and from B.

#include "common/fragments.glsl"

#define LANE_LINE (gl_SubgroupInvocationID / 4)
#define LANE_PART (gl_SubgroupInvocationID % 4)

// Sets this lane's elements of an A or B fragment, from four packed float16 values for each of its two lines.
#define FILL_FRAGMENT(fragment, upper, lower) [[unroll]] for (uint word = 0; word < 4; word++) { \
        f16vec2 pair = unpackFloat2x16(uvec4(upper, lower)[word]); \
        fragment[2 * word] = pair.x; \
        fragment[2 * word + 1] = pair.y; \
    }

// This lane's four elements of an accumulator's upper (0) or lower (1) line.
#define LINE_OF(sums, line) vec4(sums[4 * (line)], sums[4 * (line) + 1], sums[4 * (line) + 2], sums[4 * (line) + 3])

// If a lane has given four consecutive columns as the lines of two B fragments, their accumulators hold such quads.
// This is one of a lane's four: the two of its upper line, and then those of its lower.
#define QUAD_OF(first, second, i) vec4(first[(i) / 2 * 4 + (i) % 2], first[(i) / 2 * 4 + (i) % 2 + 2], \
    second[(i) / 2 * 4 + (i) % 2], second[(i) / 2 * 4 + (i) % 2 + 2])
