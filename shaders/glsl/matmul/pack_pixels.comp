#version 450
// Pads an image of few channels with zeros, so that a convolution can read it by vector loads.
//
// Copies [lines, width, channels] (slot 0) to [lines, packed_width, 4 * quads], `margin` pixels from the left edge. One
// invocation writes four channels of one pixel.

#include "common/prelude.glsl"

layout(binding = 0) uniform Params { uvec4 quads, packed_width; uint total, width, channels, margin; COMMON_PARAMS; };

#include "common/buffers.glsl"
#include "common/float_math.glsl"

void main() {
    uint quad = group_index() * THREADS + THREAD, line = quad;
    if (quad >= total) return;
    uint channel = divide(line, quads) * 4, x = divide(line, packed_width) - margin;
    uint count = x < width && channel < channels ? min(channels - channel, 4) : 0;
    vec4 values = fetch0(count > 0 ? (line * width + x) * channels + channel : 0, max(count, 1));
    store_floats(quad * 4, 4, keep_lanes(values, count, vec4(0)));
}

/* variants
[pack_pixels]
defines = { INPUTS = 3 }
*/
