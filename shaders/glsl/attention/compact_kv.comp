#version 450
// Compacts a KV cache in place. For each sequence, moves the tokens from `first` on down to that sequence's start (slot
// 0), and clears everything after them.
//
// The output is [batch, heads, tokens, words], with pitches in 32-bit words.
//
// THREADS_PER_WORD invocations handle the same word of every token of one head. They divide the clearing of the padding
// that no move touches. The first of them also makes all the moves, in order, because a move's source and target may
// overlap.

#include "common/prelude.glsl"

layout(constant_id = 1) const uint THREADS_PER_WORD = 1;

layout(binding = 0) uniform Params {
    uvec4 words, heads;  // divisors
    uint total, first, end, batch_pitch, head_pitch, pitch;
    COMMON_PARAMS;
};

#include "common/buffers.glsl"

void main() {
    uint batch = group_index() * THREADS + THREAD;
    if (batch >= total) return;
    uint word = divide(batch, words), thread_in_word = batch % THREADS_PER_WORD;
    batch /= THREADS_PER_WORD;
    uint head = divide(batch, heads);
    uint start = uint(clamp(int(bits0(address(VIEW0, batch)).x), 0, int(first)));
    if (start == first) return;
    uint at = address(OUTPUT_VIEW, 0) * OUTPUT_BYTES / 4 + batch * batch_pitch + head * head_pitch + word;
    for (uint position = start + end - first + thread_in_word; position < first; position += THREADS_PER_WORD)
        output_words[at + position * pitch] = 0;
    if (thread_in_word != 0) return;
    for (uint position = first; position < end; position++) {
        uint moved = output_words[at + position * pitch];
        output_words[at + position * pitch] = 0;
        output_words[at + (position - first + start) * pitch] = moved;
    }
}

/* variants
[compact_kv]
defines = { INPUTS = 3 }
*/
