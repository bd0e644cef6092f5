// Applies the options of options.glsl: finds the keys that a query sees, caps the scores, and reads the sinks.
// A key is numbered by its position in the sequence, which also indexes the masks. `key_row` finds it in K and V.

const bool BOUNDED = BANDED || SPANNED;  // whether a query may see fewer than all keys
const int FAR = 1 << 29;                 // positions are clamped to this, so that sums of three cannot overflow

const uint SPAN_SLOT = 3 + uint(MASKED) + uint(SELECTS), SINK_SLOT = SPAN_SLOT + uint(SPANNED);
#define IN_SLOT(slot, READ) (slot == 3 ? READ(3) : slot == 4 ? READ(4) : slot == 5 ? READ(5) : READ(6))

uint held_keys, gap_start;
int band_low, band_high;  // the bounds of a visible key's position minus its query's index

// Sets the variables above for the sequence to which a batch belongs.
void read_span(uint batch) {
    int start = 0;
    held_keys = keys;
    if (SPANNED) {
#define SPAN(n) ivec2(words##n[address(VIEW##n, batch)], words##n[address(VIEW##n, batch) + 1])
        ivec2 span = IN_SLOT(SPAN_SLOT, SPAN);
        start = clamp(span.x, -FAR, FAR);
        held_keys = uint(clamp(span.y, 0, int(keys)));
    }
    if (GAPPED) {
        gap_start = uint(clamp(start, 0, int(new_keys_at)));
        held_keys = min(held_keys, gap_start + keys - new_keys_at);
    }
    band_low = start + first_diagonal;
    band_high = start + last_diagonal;
}

// The first key that any of the queries from `first` to `last` sees, and the end of those keys. The end may come first.
uvec2 visible_keys(uint first, uint last) {
    if (!BANDED) return uvec2(0, held_keys);
    return uvec2(max(int(first) + band_low, 0), clamp(int(last) + band_high + 1, 0, int(held_keys)));
}

uint key_row(uint key) { return GAPPED ? mix(key, key + (new_keys_at - gap_start), key >= gap_start) : key; }

vec4 capped(vec4 scores) {
    vec4 x = scores * softcap_reciprocal;
    return softcap * vec4(hyperbolic_tangent(x.x), hyperbolic_tangent(x.y), hyperbolic_tangent(x.z),
        hyperbolic_tangent(x.w));
}

// The score with which the online softmax starts. Only the first split of the keys counts the sink.
float first_score(uint batch, uint split) {
#define SINK(n) element##n(address(VIEW##n, batch))
    return SINKS && split == 0 ? IN_SLOT(SINK_SLOT, SINK) : -INF;
}

// The weight of `first_score`, which one of the threads that share a query must count.
float first_weight(float score) { return SINKS ? exp(score - softmax_shift(score)) : 0.0; }

const uint GRID_DIVISOR = GRID_WIDTH + uint(GRID_WIDTH == 0);

// The term of a key's row in the grid, and the sum of its two terms. `mask_row` is the start of the query's mask.
float grid_row_term(uint mask_row, uint key) {
    return element3(mask_row + (GRID_WIDTH + key / GRID_DIVISOR) * mask_pitch);
}

float grid_mask(uint mask_row, uint key) {
    return element3(mask_row + key % GRID_DIVISOR * mask_pitch) + grid_row_term(mask_row, key);
}

// Tells whether all of a query's keys from `first` to `end` are hidden, given the sum of their weights and the start of
// the query's mask. A mask of -inf does not hide a score of NaN or +inf from that sum, so the mask is then read again.
bool sees_nothing(float total, uint mask_row, uint first, uint end) {
    [[dont_flatten]] if (MASKED && is_not_finite(total)) {
        [[dont_unroll]] for (uint key = first; key < end; key++) {
            float mask = GRID_WIDTH != 0 ? grid_mask(mask_row, key) : element3(mask_row + key * mask_pitch);
            if (floatBitsToUint(mask) != floatBitsToUint(-INF)) return false;
        }
        return true;
    }
    return total == 0.0;
}
