// float32 numbers as two float16 pieces, whose products take half the matrix units' time of those in pieces.glsl.
//
// A number is scaled by a power of two, and is then `high + low / LOW_SCALE` to within float32's last bit. The product
// of two low pieces is below float32's rounding, and is left out. That holds only if the scaled number *fits*: it is
// zero, or lies within float16's normal range. A kernel must not use the pieces of one that does not.

const float LOW_SCALE = 2048.0;

// What a thread has seen of some numbers. Doubling a float's bits drops its sign, and less one a zero is the largest.
struct Extremes { uint least; float most; };
const Extremes NO_EXTREMES = Extremes(0xffffffffu, 0.0);

// Returns the high pieces of four numbers in xy, and the low ones in zw. It rounds by Veltkamp's method, because
// NVIDIA's compiler drops a conversion to float16 and back.
uvec4 half_pieces(vec4 x, float scale, inout Extremes seen) {
    precise vec4 large = x * (8193.0 * scale);
    precise vec4 high = fma(x, vec4(-8192.0 * scale), large);
    precise vec4 low = fma(x, vec4(scale), -high) * LOW_SCALE;
    uvec4 keys = floatBitsToUint(x) * 2 - 1;
    seen.least = min(min(min(min(seen.least, keys.x), keys.y), keys.z), keys.w);
    seen.most = max(max(max(max(seen.most, abs(x.x)), abs(x.y)), abs(x.z)), abs(x.w));
    return uvec4(pack_halves(high), pack_halves(low));
}

// Returns 1 / power, for a power of two.
float inverse_power(float power) { return uintBitsToFloat((2 * 127 << 23) - floatBitsToUint(power)); }

bool all_fit(Extremes seen, float scale) {
    uint smallest = floatBitsToUint(inverse_power(scale * 16384.0));
    return all(bvec2(seen.least >= 2 * smallest - 1, seen.most * scale <= 65280.0));
}

// A summary of some floats has the largest of their exponents, and each bit that any of their significands has.
const uint EXPONENT = 0x7f800000u, SIGNIFICAND = 0x007fffffu;

uint merge_summaries(uint a, uint b) { return max(a & EXPONENT, b & EXPONENT) | (a | b) & SIGNIFICAND; }

uint summary_of(vec4 x) {
    uvec4 bits = floatBitsToUint(x);
    return merge_summaries(merge_summaries(bits.x, bits.y), merge_summaries(bits.z, bits.w));
}

// That of numbers near one. It may stand in for zeros, which suit any scale.
const uint ORDINARY = 0x3fffffffu;

// Tells whether numbers like these may be split. Powers of two may not: the products of a one-hot or an identity matrix
// are exact in float32, and have to stay so. Nor may numbers so far from one that two scales leave float32's range.
bool may_split(uint summary) { return (summary & SIGNIFICAND) != 0 && (summary >> 23) - (127 - 48) <= 96; }

// Returns the scale that gives the largest of the numbers this exponent.
float scale_for(uint summary, uint exponent) {
    return uintBitsToFloat((2 * 127 + exponent << 23) - (summary & EXPONENT));
}

// split_b.comp leaves B in blocks of 32 x 32, with those along K innermost. A block has eight quads of words for each
// of 32 lanes: for each of two fragments of columns and two of K, the high pieces and then the low. Then come the
// inverses of its columns' scales, which are all zero if its pieces must not be used.
const uint BLOCK_PIECES = 8 * 32, BLOCK_QUADS = BLOCK_PIECES + 8;
