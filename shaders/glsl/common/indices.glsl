// Bounds handling for indices that come from users' data. Include common/integers.glsl first.

// Converts a 64-bit index to a position on an axis of `size`, counting from the end if the index is negative.
// The result is at least `size` if the index is out of range.
uint position_of(uvec2 index, uint size) {
    if (is_negative64(index)) index = add64(index, uvec2(size, 0));
    return index.y == 0 ? index.x : size;
}

uint clamped_position(uvec2 index, uint size) {
    uint position = position_of(index, size);
    return position < size ? position : is_negative64(index) ? 0 : size - 1;
}
