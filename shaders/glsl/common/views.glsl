// Strided views. A view maps a linear index to an element of a buffer. Its form is a specialisation constant,
// and its sizes and strides are entries of `table`, which ends the parameter block of every kernel:
//
//   table[start]        offset, zero, where extremes are noted, stride of the outermost axis
//   table[start + d]    a divisor (size, multiplier, shift) and the stride, of the d-th axis from the innermost
//
// vkinfer/kernels/base/encoding.py writes both.

layout(constant_id = 100) const uint OUTPUT_VIEW = 0;

// How a quad, the four indices from a multiple of four, lies in memory.
const uint SCATTERED = 0;   // anywhere
const uint CONTIGUOUS = 1;  // in a row, and aligned
const uint REPEATED = 2;    // on one element

// As macros these give constant expressions, so a driver can drop a dead branch before it inlines the calls in it.
// That is most of its time to compile.
#define view_dtype(view) ((view) & 31u)
#define view_mode(view) (((view) >> 5) & 3u)
#define view_rank(view) (((view) >> 7) & 15u)  // zero marks an unused slot
#define view_start(view) (((view) >> 11) & 255u)
#define view_is_narrowed(view) ((((view) >> 19) & 1u) != 0)  // float32 values that are stored as float16
#define view_notes_extremes(view) ((((view) >> 20) & 1u) != 0)  // see vkinfer/compiler/codegen/min_max.py

// Divides `n`, which is below 2^31, in place, and returns the remainder.
uint divide(inout uint n, uvec4 divisor) {
    uint high, low;
    umulExtended(n, divisor.y, high, low);
    uint quotient = (high + n) >> divisor.z;
    uint remainder = n - quotient * divisor.x;
    n = quotient;
    return remainder;
}

uint address(uint view, uint index) {
    uvec4 outermost = table[view_start(view)];
    uint at = outermost.x;
    [[unroll]] for (uint d = 1; d < view_rank(view); d++) {
        uvec4 axis = table[view_start(view) + d];
        at += divide(index, axis) * axis.w;
    }
    return at + index * outermost.w;
}

// Always false, which no driver can tell. To save registers, drivers wait for one load before they start the next.
// Branching on a word from each of several loads makes them start all first.
bool never(uint loaded) { return (loaded & table[view_start(OUTPUT_VIEW)].y) != 0; }

// Workgroups are numbered through two axes of the grid, since one may end at 65,535. A long launch runs in parts,
// each from its `first_group`. (With vkCmdDispatchBase instead, NVIDIA's driver gave wrong results.)
uint group_index() {
    return first_group + gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x;
}
