#version 450
// Rearranges GGUF's blocks into the quantised values and the scales of packed_weights.glsl, as
// vkinfer/ops/blocks/gguf_packing.py does on the host. BITS and SPAN tell Q4_0, Q8_0, Q4_K, Q5_K and Q6_K apart.
//
// Layout: `count` blocks of SPAN weights and BLOCK_BYTES bytes, and one spare word -> the values, and the scales.
// Work: a thread writes the BITS words of 32 weights. The first threads also write one word of the scales.

#include "common/prelude.glsl"

layout(constant_id = 1) const uint BITS = 4;
layout(constant_id = 2) const uint SPAN = 32;
layout(constant_id = 3) const uint BLOCK_BYTES = 18;

layout(binding = 0) uniform Params { uint count; };
layout(binding = 1) writeonly buffer Values { uint values[]; };
layout(binding = 2) writeonly buffer Scales { uint scales[]; };
layout(binding = 3) readonly buffer Blocks { uint blocks[]; };

const uint EACH_BYTE = 0x01010101, SUPERBLOCK_WORDS = 5;

// Returns the four bytes from an even offset.
uint word_at(uint offset) {
    uint low = blocks[offset / 4];
    return offset % 4 == 0 ? low : low >> 16 | blocks[offset / 4 + 1] << 16;
}

// Returns `bits` bits from bit `shift` of each of four bytes.
uint fields_at(uint offset, uint shift, uint bits) { return word_at(offset) >> shift & EACH_BYTE * ((1 << bits) - 1); }

// Returns a byte for each of the four weights from `i` of the block at `start`.
uint four_weights(uint start, uint i) {
    if (SPAN == 32) {
        return BITS == 8 ? word_at(start + 2 + i) ^ EACH_BYTE * 128 : fields_at(start + 2 + i % 16, i / 16 * 4, 4);
    }
    if (BITS == 6) {
        uint high = fields_at(start + 128 + i / 128 * 32 + i % 32, i / 32 % 4 * 2, 2);
        return fields_at(start + i / 128 * 64 + i % 64, i / 64 % 2 * 4, 4) | high << 4;
    }
    uint low = fields_at(start + BLOCK_BYTES - 128 + i / 64 * 32 + i % 32, i / 32 % 2 * 4, 4);
    return BITS == 5 ? low | fields_at(start + 16 + i % 32, i / 32, 1) << 4 : low;
}

uint without_gaps(uint bytes) {
    uint pairs = bytes & 0x00ff00ff | (bytes & 0xff00ff00) >> 8 - BITS;
    return pairs & 0xffff | pairs >> 16 << 2 * BITS;
}

uint superblock_word(uint start, uint word) {
    if (BITS == 6) return word == 0 ? word_at(start + 208) & 0xffff : word_at(start + 188 + 4 * word);
    if (word == 0) return word_at(start);
    // The last four groups keep the top two bits of their scales and minima in the bytes of the first four.
    uvec2 early = uvec2(word_at(start + 4), word_at(start + 8));
    uvec2 late = uvec2(word_at(start + 12)) >> uvec2(0, 4) & EACH_BYTE * 15 | early >> 2 & EACH_BYTE * 48;
    uvec2 two = (word <= 2 ? early & EACH_BYTE * 63 : late) >> (word - 1) % 2 * 16;
    two = two & 0xff | (two & 0xff00) << 8;
    return two.x | two.y << 8;
}

void main() {
    uint thread = gl_GlobalInvocationID.x, block = thread / (SPAN / 32);
    if (block >= count) return;
    uint pending = 0;
    [[unroll]] for (uint i = 0; i < 8; i++) {
        uint four = without_gaps(four_weights(block * BLOCK_BYTES, thread % (SPAN / 32) * 32 + 4 * i));
        uint bit = 4 * BITS * i % 32;
        pending |= four << bit;
        if (bit + 4 * BITS < 32) continue;
        values[thread * BITS + 4 * BITS * i / 32] = pending;
        pending = four >> 1 >> 31 - bit;
    }
    if (SPAN == 32 && 2 * thread < count) {
        uint second = 2 * thread + 1 < count ? word_at((2 * thread + 1) * BLOCK_BYTES) : 0;
        scales[thread] = word_at(2 * thread * BLOCK_BYTES) & 0xffff | second << 16;
    } else if (SPAN != 32 && thread < count * SUPERBLOCK_WORDS) {
        scales[thread] = superblock_word(thread / SUPERBLOCK_WORDS * BLOCK_BYTES, thread % SUPERBLOCK_WORDS);
    }
}

/* variants
[repack_blocks]
*/
