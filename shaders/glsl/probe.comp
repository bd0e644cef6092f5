// The device layer's self-check: result[i] = source[i] * scale + addend[i].
//
// Layout: three arrays of `count` 32-bit words.
// Work: one invocation for each word. To exercise those features, it passes the value through shared memory and, in
//       the SUBGROUP variant, to its neighbouring lane and back.
#version 450
#if SUBGROUP
#extension GL_KHR_shader_subgroup_shuffle : require
#endif

layout(constant_id = 0) const uint WIDTH = 64;
layout(constant_id = 1) const uint SPARE_WORDS = 0;  // Shared memory to declare beyond what is used.
layout(constant_id = 2) const bool HAS_ADDEND = false;
layout(local_size_x_id = 0) in;

layout(binding = 0, std140) uniform Params {
    uint count;
    uint scale;
};
layout(binding = 1) writeonly buffer Result { uint result[]; };
layout(binding = 2) readonly buffer Source { uint source[]; };
layout(binding = 3) readonly buffer Addend { uint addend[]; };

shared uint mirrored[WIDTH + SPARE_WORDS];

void main() {
    uint i = gl_GlobalInvocationID.x;
    uint opposite = WIDTH - 1 - gl_LocalInvocationID.x;
    mirrored[opposite] = i < count ? source[i] * scale : 0;
    barrier();
    uint value = mirrored[opposite];
#if SUBGROUP
    value = subgroupShuffleXor(subgroupShuffleXor(value, 1), 1);
#endif
    if (i < count) {
        result[i] = HAS_ADDEND ? value + addend[i] : value;
    }
}

/* variants
[probe]
axes.lanes = { plain = { SUBGROUP = false }, subgroup = { SUBGROUP = true } }
*/
