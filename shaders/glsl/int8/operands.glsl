// What the int8 matmul and convolution kernels share: their parameters, their loads, and the conversion of int32 sums
// to results.
//
// For each batch, A [rows, K] (slot 0) times B [columns, K] (slot 1) gives [rows, batch, columns], where K is the
// parameter `size_k`. A convolution (SPATIAL > 0) is an implicit matmul: a row of A is an output pixel, K runs over the
// window and the channels, and the batches are the groups.
//
// A holds either floats or quantised values. Floats are quantised as they are loaded (DYNAMIC), by the range of the
// values in slot 2. Quantised values have the zero point in slot 2, or `given_zero` if there is no such slot.
//
// Values move in chunks of 16 signed bytes. Unsigned values and their zero points are first shifted down by 128.
// The kernels multiply these raw values, and correct for the zero points once at the end, from the sums of A's rows
// and of B's columns.
//
// A packed B has each column padded with zeros to whole chunks. Its `ColumnData` follows, from chunk
// `column_data_start` on, as [fields, batches, columns padded to a multiple of four]. int8/tiled.comp also takes an
// unpacked B with any strides, and then the parameter `shared_column_data` holds one set of fields for all columns.

#ifdef DOT_PRODUCTS
#extension GL_EXT_integer_dot_product : require
#endif

layout(constant_id = 1) const uint SPATIAL = 0;          // a convolution's spatial axes, 2 or 3; 0 for a matmul
layout(constant_id = 2) const uint PIECE = 16;           // A is consecutive and aligned in runs of 16, 4 or 1 elements
layout(constant_id = 3) const bool ASYMMETRIC = false;   // B has zero points, so the sums of A's rows are needed
layout(constant_id = 4) const uint OWN_SLOTS = 2;        // 3 if slot 2 holds A's zero point or range
layout(constant_id = 5) const uint RESULT = 0;           // one of the three kinds below
layout(constant_id = 6) const uint B_PIECE = 0;          // 0 for a packed B; otherwise like PIECE, but 16 or 1

// The result is int32 sums + bias, float (sums + bias) * scale, or float sums * scale + bias.
const uint SUMS = 0, SCALED = 1, SCALED_THEN_BIASED = 2;

layout(binding = 0) uniform Params {
    uvec4 tiles_n, tiles_m;  // divisors
    uint rows, columns, size_k, chunks;
    uint a_row_pitch, a_pitch, batches, groups;
    uint column_data_start, min_max_count, b_column_pitch, b_pitch;  // `min_max_count` is the number of elements in slot 2
    int given_zero;
    uvec4 shared_column_data;
    uvec4 widths, heights, depths, channels, window_widths, window_heights;  // divisors
    uvec4 space, pitches, strides, dilations, pads;                          // width, height, depth
    COMMON_PARAMS;
};

#define OWN_INPUTS OWN_SLOTS
#include "common/buffers.glsl"
#include "common/epilogue.glsl"
#define FETCH_RANGED fetch2
#include "int8/min_max.glsl"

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

// Adds the dot product of two chunks to `sum`. It is a macro because drivers are slow to inline hundreds of calls.
#define ADD_DOT(sum, a, b) \
    sum = sum + dot_bytes(a.x, b.x) + dot_bytes(a.y, b.y) + dot_bytes(a.z, b.z) + dot_bytes(a.w, b.w)

int a_zero;
float a_scale = 1.0;

// Sets `a_zero` and `a_scale`, A's zero point and scale. Every thread of the workgroup must call it.
void init_quantization() {
    if (!DYNAMIC) {
        a_zero = OWN_SLOTS == 2 ? given_zero : int(element2(address(VIEW2, 0)));
        if (DTYPE0 == UINT8) a_zero -= 128;
        return;
    }
    vec2 range = workgroup_min_max(THREAD * 4, THREADS * 4, min_max_count);
    a_scale = range.x == range.y ? 1.0 : quotient(range.x - range.y, 255.0);
    a_zero = int(quantize_float(OP_QUANTIZE, -range.y, a_scale, -128.0));
}

// Quantises four floats. Each result is the quantised value minus the zero point, plus the bits of ROUNDING_BIAS.
uvec4 quantize_rounded(vec4 x) {
    [[unroll]] for (uint e = 0; e < 4; e++) x[e] = divide_by_scale(x[e], a_scale);
    precise vec4 rounded = clamp(x, float(-128 - a_zero), float(127 - a_zero)) + ROUNDING_BIAS;
    return floatBitsToUint(rounded);
}

uint quantize_quad(vec4 x) {
    uvec4 quantized = quantize_rounded(x) + uint(a_zero);
    return bitfieldInsert(bitfieldInsert(quantized.x, quantized.y, 8, 8),
                          bitfieldInsert(quantized.z, quantized.w, 8, 8), 16, 16);
}

// A row of A: the address of its first element and, in a convolution, the input coordinates of its window's corner.
struct Row { uint start; uvec3 corner; };

uint offset_of(uvec3 at) { return at.x * pitches.x + at.y * pitches.y + (SPATIAL == 3 ? at.z * pitches.z : 0); }

// Rows past the end repeat the last row, and their results are never stored.
Row row_of(uint batch, uint number) {
    number = min(number, rows - 1);
    uvec3 corner = uvec3(0);
    if (SPATIAL != 0) {
        corner.x = divide(number, widths);
        corner.y = divide(number, heights);
        if (SPATIAL == 3) corner.z = divide(number, depths);
        // A negative coordinate wraps to a large one, so one unsigned comparison detects the padding on both sides.
        corner = corner * strides.xyz - pads.xyz;
    }
    return Row(address(VIEW0, batch) + number * a_row_pitch + offset_of(corner), corner);
}

// Sets `at` to the address of element `k` of a row. Returns false if that element is in the padding, or past K.
bool address_in_row(Row row, uint k, out uint at) {
    bool within = k < size_k;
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

// A chunk of A as it was loaded. Floats fill all four parts, and quantised values only the first. Converting it is a
// separate step, because using it at once would stall on the load.
struct RawChunk { uvec4 parts[4]; };

// Returns the stored word that represents zeros of A. Unless A is DYNAMIC, call `init_quantization` first.
uint zero_word() { return DYNAMIC ? 0 : (uint(a_zero) + (DTYPE0 == UINT8 ? 128 : 0) & 0xffu) * ONES; }

// Puts four separately loaded elements in the form of a vector load: four floats, or four bytes packed into x.
uvec4 pack_four(uvec4 elements) {
    uvec4 shifted = (elements & 0xffu) << uvec4(0, 8, 16, 24);
    return DYNAMIC ? elements : uvec4(shifted.x | shifted.y | shifted.z | shifted.w);
}

uvec4 load_four(Row row, uint k) {
    uint at;
    uvec4 four = uvec4(zero_word());
    if (PIECE > 1) {
        if (address_in_row(row, k, at)) four = quad_words0(at);
        return four;
    }
    [[unroll]] for (uint e = 0; e < 4; e++) {
        if (address_in_row(row, k + e, at)) four[e] = bits0(at).x;
    }
    return pack_four(four);
}

RawChunk load_a(Row row, uint chunk) {
    RawChunk loaded;
    if (PIECE == 16) {
        uint at;
        [[unroll]] for (uint i = 0; i < 4; i++) loaded.parts[i] = uvec4(zero_word());
        if (address_in_row(row, chunk * 16, at)) {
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
    return DYNAMIC ? quantize_quad(uintBitsToFloat(four)) : four.x ^ (DTYPE0 == UINT8 ? 0x80808080u : 0);
}

uvec4 signed_chunk(RawChunk loaded) {
    uvec4 quantized;
    [[unroll]] for (uint i = 0; i < 4; i++) {
        quantized[i] = signed_word(DYNAMIC ? loaded.parts[i] : uvec4(loaded.parts[0][i]));
    }
    return quantized;
}

// Returns a column's number from the start of a packed B. Columns past the end repeat the last column.
uint line_of(uint batch, uint column) { return batch * columns + min(column, columns - 1); }

uvec4 b_chunk(uint number) { return quads1[address(VIEW1, 0) / 16 + number]; }

// The zero points, sums over K, biases and scales of four columns of B. RESULT says whether a bias's bits are those of
// an integer or of a float.
struct ColumnData { ivec4 zeros, sums; uvec4 bias; vec4 scales; };

// Loads the data of the four columns from `column` on, which must be a multiple of four.
ColumnData load_column_data(uint batch, uint column) {
    uint quads = (columns + 3) / 4, first = column_data_start + batch * quads + min(column / 4, quads - 1);
#define FIELD(n) (B_PIECE != 0 ? uvec4(shared_column_data[n]) : b_chunk(first + n * batches * quads))
    return ColumnData(ASYMMETRIC ? ivec4(FIELD(0)) : ivec4(0), ivec4(FIELD(1)), FIELD(2), uintBitsToFloat(FIELD(3)));
}

// A quad of the result: the index of its first element, and its number of elements, which is zero outside the result.
struct OutputQuad { uint index, count; };

OutputQuad output_quad(uint batch, uint row, uint column) {
    if (row >= rows || column >= columns) return OutputQuad(0, 0);
    return OutputQuad((row * batches + batch) * columns + column, min(columns - column, 4));
}

EpilogueOperands operands_at(OutputQuad target) { return fetch_operands(target.index, max(target.count, 1)); }

// Corrects sums of raw values for both zero points. `row_sum` is the sum of the `k_loaded` values of A's row that were
// loaded. Those past K equal the zero point, so they cancel out.
ivec4 subtract_zero_points(ivec4 sums, int row_sum, uint k_loaded, ColumnData data) {
    return sums - a_zero * data.sums - data.zeros * (row_sum - int(k_loaded) * a_zero);
}

// Applies the bias, the scale and the epilogue to corrected sums, and stores the results.
void finish_sums(OutputQuad target, ivec4 sums, ColumnData data, EpilogueOperands operands) {
    if (target.count == 0) return;
    if (RESULT != SCALED_THEN_BIASED) sums += ivec4(data.bias);
    if (RESULT == SUMS) {
        store_quad_bits(target.index, target.count, uvec4(sums), uvec4(0));
        return;
    }
    precise vec4 result = vec4(sums) * (a_scale * data.scales);
    if (RESULT == SCALED_THEN_BIASED) result += uintBitsToFloat(data.bias);
    store_with_epilogue(target.index, target.count, result, operands);
}
