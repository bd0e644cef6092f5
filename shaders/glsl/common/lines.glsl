// Fragments of 16 x 16 whose elements a kernel handles itself. Vulkan leaves their layout to the device, so this is
// only for devices on which probe_fragments.comp found the following one, which is NVIDIA's.
//
// Of 32 lanes, four share the lines LANE_LINE and LANE_LINE + 8: rows of a left operand and of sums, and columns of a
// right one. A lane's first four elements lie on the upper line, as the pairs at 2 * LANE_PART and 8 further on. Its
// last four lie likewise on the lower line.
//
// A sum does not depend on the order of its terms. So any four elements of a line can stand for a lane's two pairs,
// as long as both operands take the same four.

#include "common/fragments.glsl"

#define LANE_LINE (gl_SubgroupInvocationID / 4)
#define LANE_PART (gl_SubgroupInvocationID % 4)

// Sets an operand from the four float16 of each line.
#define FILL(fragment, upper, lower) [[unroll]] for (uint word = 0; word < 4; word++) { \
        f16vec2 pair = unpackFloat2x16(uvec4(upper, lower)[word]); \
        fragment[2 * word] = pair.x; \
        fragment[2 * word + 1] = pair.y; \
    }

#define LINE_OF(sums, line) vec4(sums[4 * (line)], sums[4 * (line) + 1], sums[4 * (line) + 2], sums[4 * (line) + 3])
