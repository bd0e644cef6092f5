// What the products of 8-bit codes share: their parameters, the loads, and the way from sums to results.
//
// For each batch, A [rows, depth] (slot 0) times B [columns, depth] (slot 1) gives [rows, batch, columns]. In a
// convolution (SPATIAL axes) a row of A is an output pixel, whose depth runs over the window and the channels, and the
// batches are its groups. Floats in A are quantised as they are loaded, by the range of slot 2. Codes have the zero
// point `given_zero`, or the one in slot 2.
//
// Codes move in chunks of 16 signed bytes: unsigned ones and their zero points are shifted by 128. Each line of B is
// padded with zeros to whole chunks. From chunk `notes` on, B holds `Notes`, as [fields, batches, whole quads].
// tiled.comp also takes a B that is not packed so, but has any strides, and one `note` for all its columns.
// The kernels multiply raw codes, and correct for the zero points once, by the sums of rows and of columns.

#ifdef DOT_PRODUCTS
#extension GL_EXT_integer_dot_product : require
#endif

layout(constant_id = 1) const uint SPATIAL = 0;          // 0, 2 or 3
layout(constant_id = 2) const uint PIECE = 16;           // 16, 4 or 1 elements of A lie together, and aligned
layout(constant_id = 3) const bool ASYMMETRIC = false;   // B has zero points, so the rows' sums are needed
layout(constant_id = 4) const uint OWN_SLOTS = 2;
layout(constant_id = 5) const uint RESULT = 0;
layout(constant_id = 6) const uint B_PIECE = 0;          // like PIECE, but 16 or 1, if B is not packed

const uint SUMS = 0, SCALED = 1, SCALED_THEN_BIASED = 2;

layout(binding = 0) uniform Params {
    uvec4 tiles_n, tiles_m;  // divisors
    uint rows, columns, depth, chunks;
    uint a_row_pitch, a_pitch, batches, groups;
    uint notes, extremes, b_column_pitch, b_pitch;
    int given_zero;
    uvec4 note;
    uvec4 widths, heights, depths, channels, window_widths, window_heights;  // divisors
    uvec4 space, pitches, strides, dilations, pads;                          // width, height, depth
    TABLE;
};

#define OWN_INPUTS OWN_SLOTS
#include "common/buffers.glsl"
#include "common/epilogue.glsl"
#define FETCH_RANGED fetch2
#include "int8/reach.glsl"

const bool DYNAMIC = DTYPE0 == FLOAT32;
const uint ONES = 0x01010101u;

int dot_bytes(uint a, uint b) {
#ifdef DOT_PRODUCTS
    return dotPacked4x8EXT(int(a), int(b));
#else
    ivec4 terms = (ivec4(a) << ivec4(24, 16, 8, 0) >> 24) * (ivec4(b) << ivec4(24, 16, 8, 0) >> 24);
    return terms.x + terms.y + terms.z + terms.w;
#endif
}

// A macro, since a driver that meets a call in each of hundreds of places is slow to inline them.
#define ADD_DOT(sum, a, b) sum = sum + dot_bytes(a.x, b.x) + dot_bytes(a.y, b.y) + dot_bytes(a.z, b.z) + dot_bytes(a.w, b.w)

int a_zero;
float a_scale = 1.0;

// Finds A's zero point and scale. Every thread of the workgroup must call it.
void start_codes() {
    if (!DYNAMIC) {
        a_zero = OWN_SLOTS == 2 ? given_zero : int(element2(address(VIEW2, 0)));
        if (DTYPE0 == UINT8) a_zero -= 128;
        return;
    }
    vec2 range = extremes_of(THREAD * 4, THREADS * 4, extremes);
    a_scale = range.x == range.y ? 1.0 : quotient(range.x - range.y, 255.0);
    a_zero = int(quantized(OP_QUANTIZE, -range.y, a_scale, -128.0));
}

// The codes of floats less their zero point, added to the bits of ROUNDER.
uvec4 rounded_steps(vec4 x) {
    [[unroll]] for (uint e = 0; e < 4; e++) x[e] = steps_in(x[e], a_scale);
    precise vec4 rounded = clamp(x, float(-128 - a_zero), float(127 - a_zero)) + ROUNDER;
    return floatBitsToUint(rounded);
}

uint quantize(vec4 x) {
    uvec4 codes = rounded_steps(x) + uint(a_zero);
    return bitfieldInsert(bitfieldInsert(codes.x, codes.y, 8, 8), bitfieldInsert(codes.z, codes.w, 8, 8), 16, 16);
}

struct Row { uint start; uvec3 corner; };

uint offset_of(uvec3 at) { return at.x * pitches.x + at.y * pitches.y + (SPATIAL == 3 ? at.z * pitches.z : 0); }

// Rows past the end repeat the last, and their results are dropped.
Row row_of(uint batch, uint number) {
    number = min(number, rows - 1);
    uvec3 corner = uvec3(0);
    if (SPATIAL != 0) {
        corner.x = divide(number, widths);
        corner.y = divide(number, heights);
        if (SPATIAL == 3) corner.z = divide(number, depths);
        corner = corner * strides.xyz - pads.xyz;  // wraps below zero, so one comparison finds both margins
    }
    return Row(address(VIEW0, batch) + number * a_row_pitch + offset_of(corner), corner);
}

// Finds element `k` of a row, and tells whether it is in memory: not in the padding, and not past the depth.
bool locate(Row row, uint k, out uint at) {
    bool within = k < depth;
    if (SPATIAL == 0) {
        at = row.start + k * a_pitch;
        return within;
    }
    uint channel = divide(k, channels);
    uvec3 tap = uvec3(divide(k, window_widths), 0, 0);
    tap.y = SPATIAL == 3 ? divide(k, window_heights) : k;
    tap.z = SPATIAL == 3 ? k : 0;
    tap *= dilations.xyz;
    at = row.start + offset_of(tap) + channel * a_pitch;
    return all(bvec4(lessThan(row.corner + tap, space.xyz), within));
}

// A chunk as it was loaded: floats fill all four parts, and codes the first. Using it at once would wait for the load.
struct Loaded { uvec4 parts[4]; };

// What stands for a real zero in memory. Unless A is DYNAMIC, this needs `start_codes`.
uint padding() { return DYNAMIC ? 0 : (uint(a_zero) + (DTYPE0 == UINT8 ? 128 : 0) & 0xffu) * ONES; }

// Four elements are four floats, or a word of codes in x.
uvec4 joined(uvec4 elements) {
    uvec4 placed = (elements & 0xffu) << uvec4(0, 8, 16, 24);
    return DYNAMIC ? elements : uvec4(placed.x | placed.y | placed.z | placed.w);
}

uvec4 load_four(Row row, uint k) {
    uint at;
    uvec4 four = uvec4(padding());
    if (PIECE > 1) {
        if (locate(row, k, at)) four = quad_words0(at);
        return four;
    }
    [[unroll]] for (uint e = 0; e < 4; e++) {
        if (locate(row, k + e, at)) four[e] = bits0(at).x;
    }
    return joined(four);
}

Loaded load_a(Row row, uint chunk) {
    Loaded loaded;
    if (PIECE == 16) {
        uint at;
        [[unroll]] for (uint i = 0; i < 4; i++) loaded.parts[i] = uvec4(padding());
        if (locate(row, chunk * 16, at)) {
            [[unroll]] for (uint i = 0; i < BYTES0; i++) loaded.parts[i] = quads0[at / (16 / BYTES0) + i];
        }
        return loaded;
    }
    [[unroll]] for (uint i = 0; i < 4; i++) {
        uvec4 four = load_four(row, chunk * 16 + i * 4);
        if (DYNAMIC) loaded.parts[i] = four;
        else loaded.parts[0][i] = four.x;
    }
    return loaded;
}

uint signed_word(uvec4 four) {
    return DYNAMIC ? quantize(uintBitsToFloat(four)) : four.x ^ (DTYPE0 == UINT8 ? 0x80808080u : 0);
}

uvec4 signed_chunk(Loaded loaded) {
    uvec4 codes;
    [[unroll]] for (uint i = 0; i < 4; i++) codes[i] = signed_word(DYNAMIC ? loaded.parts[i] : uvec4(loaded.parts[0][i]));
    return codes;
}

// Columns past the end repeat the last. This counts from the start of B.
uint line_of(uint batch, uint column) { return batch * columns + min(column, columns - 1); }

uvec4 b_chunk(uint number) { return quads1[address(VIEW1, 0) / 16 + number]; }

// Of four columns. The bias holds the bits of an integer or of a float, as RESULT says.
struct Notes { ivec4 zeros, sums; uvec4 bias; vec4 scales; };

// `column` is a multiple of four.
Notes notes_of(uint batch, uint column) {
    uint quads = (columns + 3) / 4, first = notes + batch * quads + min(column / 4, quads - 1);
#define FIELD(n) (B_PIECE != 0 ? uvec4(note[n]) : b_chunk(first + n * batches * quads))
    return Notes(ASYMMETRIC ? ivec4(FIELD(0)) : ivec4(0), ivec4(FIELD(1)), FIELD(2), uintBitsToFloat(FIELD(3)));
}

// A quad of the result. One outside it has a count of zero.
struct Place { uint index, count; };

Place place_of(uint batch, uint row, uint column) {
    if (row >= rows || column >= columns) return Place(0, 0);
    return Place((row * batches + batch) * columns + column, min(columns - column, 4));
}

Operands operands_at(Place place) { return fetch_operands(place.index, max(place.count, 1)); }

// Turns sums of raw codes into those of codes less their zero points. `row_sum` adds up the `walked` codes of the row
// that were loaded, of which those past the depth are the zero point.
ivec4 corrected(ivec4 sums, int row_sum, uint walked, Notes of) {
    return sums - a_zero * of.sums - of.zeros * (row_sum - int(walked) * a_zero);
}

void finish_sums(Place place, ivec4 sums, Notes of, Operands operands) {
    if (place.count == 0) return;
    if (RESULT != SCALED_THEN_BIASED) sums += ivec4(of.bias);
    if (RESULT == SUMS) {
        store_quad_bits(place.index, place.count, uvec4(sums), uvec4(0));
        return;
    }
    precise vec4 result = vec4(sums) * (a_scale * of.scales);
    if (RESULT == SCALED_THEN_BIASED) result += uintBitsToFloat(of.bias);
    finish(place.index, place.count, result, operands);
}
