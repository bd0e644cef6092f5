// What the two stages of sorting share. An entry is a key and its original position, so no two are equal and the
// order is stable. A stage turns each `span` of a row's `size` entries into a sorted run, cut to `keep` entries.
// Its result has `kept` entries to a row. The last stage, whose output is int32, stores only the positions.

bool precedes(uvec2 a, uvec2 b) { return a.x < b.x || (a.x == b.x && a.y < b.y); }

void store_entry(uint row, uint run, uint rank, uvec2 entry) {
    if (rank >= keep) return;
    store_bits(address(OUTPUT_VIEW, row * kept + run * keep + rank), view_dtype(OUTPUT_VIEW) == INT32 ? entry.yx : entry);
}
