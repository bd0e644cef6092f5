// Strided views. A view maps a row-major index to an address in a buffer, counted in elements.
//
// What rarely changes (dtype, quad mode, rank and flags) is packed into one specialisation constant, which the `view_`
// macros decode. Sizes and strides are parameters, so one pipeline serves many shapes. They are entries of `table`:
//
//   table[start]       x: offset   y: always zero   z: address of the recorded ranges   w: outermost stride
//   table[start + d]   xyz: a divisor for the size of the d-th axis from the innermost  w: that axis's stride
//
// vkinfer/kernels/base/encoding.py writes the constant and the entries.

layout(constant_id = 100) const uint OUTPUT_VIEW = 0;

// A quad is four consecutive elements of a view, from a multiple of four. The mode says how a quad lies in memory.
const uint SCATTERED = 0;   // four separate addresses
const uint CONTIGUOUS = 1;  // consecutive and aligned, so that one vector load or store suffices
const uint REPEATED = 2;    // one element, broadcast

// These are macros so that they give constant expressions. A driver can then drop a dead branch before it inlines
// the calls in that branch, and inlining is most of its compile time.
#define view_dtype(view) ((view) & 31u)
#define view_mode(view) (((view) >> 5) & 3u)
#define view_rank(view) (((view) >> 7) & 15u)  // zero marks an unused slot
#define view_start(view) (((view) >> 11) & 255u)
#define view_is_narrowed(view) ((((view) >> 19) & 1u) != 0)  // float32 values that are stored as float16
#define view_records_range(view) ((((view) >> 20) & 1u) != 0)  // see vkinfer/compiler/codegen/min_max.py

// Replaces `n`, which must be below 2^31, by its quotient, and returns the remainder. A divisor is (size, multiplier,
// shift), precomputed by `divisor` in encoding.py, so that this needs no division instruction.
uint divide(inout uint n, uvec4 divisor) {
    uint high, low;
    umulExtended(n, divisor.y, high, low);
    uint quotient = (high + n) >> divisor.z;
    uint remainder = n - quotient * divisor.x;
    n = quotient;
    return remainder;
}

// Returns the address of the view's element number `index`.
uint address(uint view, uint index) {
    uvec4 outermost = table[view_start(view)];
    uint at = outermost.x;
    [[unroll]] for (uint d = 1; d < view_rank(view); d++) {
        uvec4 axis = table[view_start(view) + d];
        at += divide(index, axis) * axis.w;
    }
    return at + index * outermost.w;
}

// Always returns false, but the driver cannot prove that. To save registers, drivers wait for one load before they
// issue the next. Branching on the OR of a word from each of several loads forces them to issue all the loads first.
bool always_false(uint loaded) { return (loaded & table[view_start(OUTPUT_VIEW)].y) != 0; }

// Returns this workgroup's number in the launch. The grid has two axes, because one may be limited to 65,535, so it may
// hold a few more workgroups than were asked for. A long launch is dispatched in parts, each from its `first_group`.
// (vkCmdDispatchBase is meant for that, but gives wrong results on NVIDIA's driver.)
uint group_index() {
    return first_group + gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x;
}
