// What order/sort.comp and order/merge.comp share.
//
// An entry is a key and its original position, so no two entries are equal and the sort is stable. Each stage turns
// every `span` of a row's `size` entries into a sorted run, and keeps only the first `keep` entries of the run, as
// top-k needs no more. A row of its result has `kept` entries. The last stage, whose output is int32, stores only the
// positions.

bool precedes(uvec2 a, uvec2 b) { return a.x < b.x || (a.x == b.x && a.y < b.y); }

void store_entry(uint row, uint run, uint rank, uvec2 entry) {
    if (rank >= keep) return;
    store_bits(address(OUTPUT_VIEW, row * kept + run * keep + rank),
               view_dtype(OUTPUT_VIEW) == INT32 ? entry.yx : entry);
}
