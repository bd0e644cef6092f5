// Declares the output buffer and INPUTS (3 or 7) input buffers. A kernel includes this after its parameter block.
//
// Binding 0 is the parameter block and binding 1 the output. The input in slot n has binding 2 + n.
// Specialisation constant ids 1 to 92 are free for the kernel; the files in common/ use 0 and those from 93 up.
// (common/fragments.glsl also takes 10 to 12.)

#include "common/dtypes.glsl"
#include "common/views.glsl"
#include "common/overflow.glsl"
#include "common/output.glsl"

#define JOIN(a, b) a##b
#define JOIN_EXPANDED(a, b) JOIN(a, b)
#define NAMED(name) JOIN_EXPANDED(name, SLOT)

#define SLOT 0
#include "common/input.glsl"
#define SLOT 1
#include "common/input.glsl"
#define SLOT 2
#include "common/input.glsl"

#if INPUTS == 3
#define EACH_INPUT(DO) DO(0) DO(1) DO(2)
#else
#define SLOT 3
#include "common/input.glsl"
#define SLOT 4
#include "common/input.glsl"
#define SLOT 5
#include "common/input.glsl"
#define SLOT 6
#include "common/input.glsl"
#define EACH_INPUT(DO) DO(0) DO(1) DO(2) DO(3) DO(4) DO(5) DO(6)
#endif
