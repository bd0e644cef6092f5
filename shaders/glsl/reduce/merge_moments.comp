#version 450
// Merges the chunks of moments.comp into the mean and the variance of each group of channels.
//
// Layout: means (slot 0) and sums of squared deviations (slot 1), each [groups, parts, width] -> [2, groups, width].
//         A part covers `chunk` of a channel's `size` elements. All `width` channels of a group get the same results.
// Work: one workgroup handles one group. A thread loads its first four entries at once, and any others in each pass.

#include "common/prelude.glsl"

layout(constant_id = 1) const bool INVERTS = false;  // whether 1 / sqrt(variance + epsilon) replaces the variance

layout(binding = 0) uniform Params { uvec4 width; uint groups, entries, size, chunk; float epsilon; COMMON_PARAMS; };

#include "common/buffers.glsl"
#include "common/float_math.glsl"
#include "common/team.glsl"

// The elements that an entry of a group covers.
float elements_of(uint entry) {
    divide(entry, width);
    return float(min(size - entry * chunk, chunk));
}

float group_sum(float term) { return team_reduce(OP_ADD, vec4(term), THREADS, 1).x; }

void main() {
    uint group = group_index();
    if (group >= groups) return;
    uint base = group * entries;
    float share = 1.0 / (float(size) * float(width.x));
    vec4 means = vec4(0), squares = vec4(0), elements = vec4(0);
    [[unroll]] for (uint i = 0; i < 4; i++) {
        uint entry = i * THREADS + THREAD;
        if (entry >= entries) continue;
        means[i] = element0(address(VIEW0, base + entry));
        squares[i] = element1(address(VIEW1, base + entry));
        elements[i] = elements_of(entry);
    }
    bvec4 exist = greaterThan(elements, vec4(0));

    // Summing distances from the first mean keeps the rounding errors small.
    float origin = entries > 0 ? element0(address(VIEW0, base)) : 0.0;
    precise vec4 distances = means - origin;
    float sum = dot(mix(vec4(0), distances * (elements * share), exist), vec4(1));
    for (uint entry = 4 * THREADS + THREAD; entry < entries; entry += THREADS) {
        precise float distance = element0(address(VIEW0, base + entry)) - origin;
        sum += distance * (elements_of(entry) * share);
    }
    float mean = origin + group_sum(sum);
    distances = means - mean;
    sum = dot(mix(vec4(0), squares + elements * distances * distances, exist), vec4(1));
    for (uint entry = 4 * THREADS + THREAD; entry < entries; entry += THREADS) {
        precise float distance = element0(address(VIEW0, base + entry)) - mean;
        sum += element1(address(VIEW1, base + entry)) + elements_of(entry) * distance * distance;
    }
    float variance = group_sum(sum) * share;
    for (uint channel = THREAD; channel < width.x; channel += THREADS) {
        store_floats(group * width.x + channel, 1, vec4(mean));
        store_floats((groups + group) * width.x + channel, 1, vec4(INVERTS ? inversesqrt(variance + epsilon) : variance));
    }
}

/* variants
[merge_moments]
defines = { INPUTS = 3 }
axes.team = { subgroups = { SUBGROUPS = 1 }, shared = {} }
*/
