// float32 products on cooperative matrices of bfloat16, with the known layout of fragment_layout.glsl.
//
// A float32 is the exact sum of three bfloat16 pieces, which have its range. Of the nine products of two numbers'
// pieces, the three smallest are below float32's rounding, and are left out. Matrix units truncate their sums. So the
// smallest products come first, and a kernel adds up long sums in float32 arithmetic.

#define PieceA coopmat<bfloat16_t, gl_ScopeSubgroup, COOPMAT_M, COOPMAT_K, gl_MatrixUseA>
#define PieceB coopmat<bfloat16_t, gl_ScopeSubgroup, COOPMAT_K, COOPMAT_N, gl_MatrixUseB>

struct LeftPieces { PieceA first, second, third; };
struct RightPieces { PieceB first, second, third; };

vec4 leading_piece(vec4 x) { return uintBitsToFloat(floatBitsToUint(x) & 0xffff0000u); }

// Returns the pieces of four numbers, as floats. An infinity has NaN among its pieces.
mat3x4 pieces_of(vec4 x) {
    vec4 first = leading_piece(x), rest = x - first, second = leading_piece(rest);
    return mat3x4(first, second, rest - second);
}

// The same, but an infinity is left to the third piece. That meets only the other operand's first, which is zero only
// for a zero. So the products add up to what float32 gives.
mat3x4 pieces_with_infinities(vec4 x) {
    mat3x4 pieces = pieces_of(clamp(x, -LARGEST_FLOAT, LARGEST_FLOAT));
    precise vec4 third = x - pieces[0] - pieces[1];
    return mat3x4(pieces[0], pieces[1], third);
}

uint upper_halves(uvec2 words) { return pack32(u16vec2(unpack16(words.x).y, unpack16(words.y).y)); }

uvec2 packed_piece(vec4 piece) {
    uvec4 bits = floatBitsToUint(piece);
    return uvec2(upper_halves(bits.xy), upper_halves(bits.zw));
}

uvec2[3] packed_pieces(mat3x4 pieces) {
    return uvec2[3](packed_piece(pieces[0]), packed_piece(pieces[1]), packed_piece(pieces[2]));
}

#define FILL_PACKED_PIECE(fragment, upper, lower) [[unroll]] for (uint word = 0; word < 4; word++) { \
        bf16vec2 pair = uintBitsToBFloat16EXT(unpack16(uvec4(upper, lower)[word])); \
        fragment[2 * word] = pair.x; \
        fragment[2 * word + 1] = pair.y; \
    }

// The body of a function that makes a fragment's pieces from those of this lane's elements in its two lines.
#define RETURN_PIECES(Piece, Pieces) \
    Piece first, second, third; \
    FILL_PACKED_PIECE(first, uppers[0], lowers[0]) \
    FILL_PACKED_PIECE(second, uppers[1], lowers[1]) \
    FILL_PACKED_PIECE(third, uppers[2], lowers[2]) \
    return Pieces(first, second, third);

LeftPieces left_pieces(uvec2 uppers[3], uvec2 lowers[3]) { RETURN_PIECES(PieceA, LeftPieces) }
RightPieces right_pieces(uvec2 uppers[3], uvec2 lowers[3]) { RETURN_PIECES(PieceB, RightPieces) }
LeftPieces left_pieces(mat3x4 upper, mat3x4 lower) { return left_pieces(packed_pieces(upper), packed_pieces(lower)); }
RightPieces right_pieces(mat3x4 upper, mat3x4 lower) {
    return right_pieces(packed_pieces(upper), packed_pieces(lower));
}

Accumulator add_small_products(LeftPieces a, RightPieces b, Accumulator sum) {
    sum = coopMatMulAdd(a.third, b.first, sum);
    sum = coopMatMulAdd(a.first, b.third, sum);
    sum = coopMatMulAdd(a.second, b.second, sum);
    sum = coopMatMulAdd(a.second, b.first, sum);
    return coopMatMulAdd(a.first, b.second, sum);
}

Accumulator add_large_product(LeftPieces a, RightPieces b, Accumulator sum) {
    return coopMatMulAdd(a.first, b.first, sum);
}

Accumulator add_product(LeftPieces a, RightPieces b, Accumulator sum) {
    return add_large_product(a, b, add_small_products(a, b, sum));
}
