#version 450
// In the output, [rows, length, width] words with the given pitches, moves the positions from `first` on down to where
// slot 0 says for each row, and clears all after them. SHARES invocations take one word of every position. They share
// out the padding that no move touches, and the first makes the moves, in order, so those may overlap.

#include "common/prelude.glsl"

layout(constant_id = 1) const uint SHARES = 1;

layout(binding = 0) uniform Params {
    uvec4 words, heads;  // divisors
    uint total, first, end, batch_pitch, head_pitch, pitch;
    TABLE;
};

#include "common/buffers.glsl"

void main() {
    uint batch = group_index() * THREADS + THREAD;
    if (batch >= total) return;
    uint word = divide(batch, words), share = batch % SHARES;
    batch /= SHARES;
    uint head = divide(batch, heads);
    uint start = uint(clamp(int(bits0(address(VIEW0, batch)).x), 0, int(first)));
    if (start == first) return;
    uint at = address(OUTPUT_VIEW, 0) * OUTPUT_BYTES / 4 + batch * batch_pitch + head * head_pitch + word;
    for (uint position = start + end - first + share; position < first; position += SHARES) output_words[at + position * pitch] = 0;
    if (share != 0) return;
    for (uint position = first; position < end; position++) {
        uint moved = output_words[at + position * pitch];
        output_words[at + position * pitch] = 0;
        output_words[at + (position - first + start) * pitch] = moved;
    }
}

/* variants
[settle]
defines = { INPUTS = 3 }
*/
