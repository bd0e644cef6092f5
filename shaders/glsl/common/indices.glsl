// Indices that come from users' data. Needs common/integers.glsl.

// The position that a wide integer names on an axis of `size`, counting from the end if it is negative.
// It is at least `size` if the index is out of range.
uint position_of(uvec2 index, uint size) {
    if (is_negative64(index)) index = add64(index, uvec2(size, 0));
    return index.y == 0 ? index.x : size;
}

uint clamped_position(uvec2 index, uint size) {
    uint position = position_of(index, size);
    return position < size ? position : is_negative64(index) ? 0 : size - 1;
}
