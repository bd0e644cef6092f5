#version 450
// Greedy non-maximum suppression. Candidates are decided a block at a time. A block is `tiles` tiles of 32 candidates,
// so that one word holds a bit for each candidate of a tile. The launch is repeated, twice for each block.
//
// Layout: boxes [batches, size, 5] (slot 0), each four coordinates and the IoU threshold, and candidates [lists, size]
//         (slot 1), which are box numbers in order of priority. There is one list for each batch and class.
//         The output holds `pitch` words of state for each list, which the macros below name.
// Work: one workgroup for each tile of each list. The repeats alternate between two phases:
//   compare  Each workgroup tests its tile against the boxes already chosen, and the block's earlier candidates.
//   resolve  The first workgroup of each list goes through the tiles in order, and chooses by those bits alone.

#include "common/prelude.glsl"

layout(constant_id = 1) const uint MAX_TILES = 32;  // a multiple of THREADS / 32

layout(binding = 0) uniform Params { uvec4 classes, tiles; uint lists, size, limit, pitch, repeats; COMMON_PARAMS; };

#include "common/buffers.glsl"
#include "common/float_math.glsl"

const uint NONE = ~0u, ALL = ~0u, TILE = 32;

#define STATE(index) output_words[address(OUTPUT_VIEW, list * pitch + (index))]
// These start as all ones. The two counts are stored inverted, so that they start from zero.
#define CHOSEN(rank) STATE(rank)
#define COUNT STATE(limit)
#define TURNS_TAKEN(tile) STATE(limit + 1 + (tile))
// The candidates of a tile that are missing, or that a box chosen from an earlier block suppresses.
#define SUPPRESSED(tile) STATE(limit + 1 + tiles.x + (tile))
// The candidates of a tile that the block's candidate number `row` would suppress.
#define OVERLAPS(tile, row) STATE(limit + 1 + (2 + (tile) * TILE) * tiles.x + (row))

shared uint turn, removed[MAX_TILES], within_tile[MAX_TILES * TILE];
shared vec4 tile_corners[TILE];

uint list;

uint candidate(uint position) {
    uint box = position < size ? bits1(address(VIEW1, list * size + position)).x : NONE;
    return box < size ? box : NONE;
}

float box_field(uint box, uint field) {
    uint batch = list;
    divide(batch, classes);
    return element0(address(VIEW0, (batch * size + min(box, size - 1)) * 5 + field));
}

vec4 corners(uint box) { return vec4(box_field(box, 0), box_field(box, 1), box_field(box, 2), box_field(box, 3)); }

// An IoU that ties with the threshold must compare as in plain float32 arithmetic, so `precise` forbids fused ops.
bool overlaps(vec4 a, vec4 b, float threshold) {
    precise vec2 sides = max(min(a.zw, b.zw) - max(a.xy, b.xy), 0.0);
    precise float both = sides.x * sides.y;
    precise float either = (a.z - a.x) * (a.w - a.y) + (b.z - b.x) * (b.w - b.y) - both;
    return both > 0.0 && quotient(both, either) > threshold;
}

// Returns which of the tile's candidates a box would suppress. Most do not even touch it, which is cheap to see.
uint suppressed_by(uint box) {
    vec4 own = corners(box);
    float threshold = box_field(box, 4);
    uint touching = 0, result = 0;
    [[unroll]] for (uint bit = 0; bit < TILE; bit++) {
        vec4 other = tile_corners[bit];
        touching |= uint(all(lessThan(vec4(own.xy, other.xy), vec4(other.zw, own.zw)))) << bit;
    }
    for (; touching != 0; touching &= touching - 1) {
        int bit = findLSB(touching);
        result |= uint(overlaps(own, tile_corners[bit], threshold)) << bit;
    }
    return result;
}

void compare(uint first, uint tile, uint count) {
    if (candidate(first + tile * TILE) == NONE) {
        if (THREAD == 0) SUPPRESSED(tile) = ALL;
        return;
    }
    if (THREAD < TILE) {
        uint box = candidate(first + tile * TILE + THREAD);
        tile_corners[THREAD] = corners(box);
        if (box == NONE) atomicOr(removed[0], 1u << THREAD);
    }
    barrier();
    uint rows = (tile + 1) * TILE, suppressed = 0;
    for (uint row = THREAD; row < rows + count; row += THREADS) {
        uint bits = suppressed_by(row < rows ? candidate(first + row) : CHOSEN(row - rows));
        if (row < rows) {
            OVERLAPS(tile, row) = bits;
        } else {
            suppressed |= bits;
        }
    }
    if (suppressed != 0) atomicOr(removed[0], suppressed);
    barrier();
    if (THREAD == 0) SUPPRESSED(tile) = removed[0];
}

void resolve(uint first, uint count) {
    const uint TEAMS = THREADS / TILE, SHARE = MAX_TILES / TEAMS;
    uint bit = THREAD % TILE, team = THREAD / TILE, used = min(tiles.x, (size - first + TILE - 1) / TILE);
    if (THREAD < used) removed[THREAD] = SUPPRESSED(THREAD);
    for (uint row = THREAD; row < used * TILE; row += THREADS) within_tile[row] = OVERLAPS(row / TILE, row);
    // Every thread must have read the count before the first one writes it.
    memoryBarrierBuffer();
    barrier();
    for (uint tile = 0; tile < used && count < limit; tile++) {
        uint alive = ~removed[tile];
        if (alive == 0) continue;
        // These loads do not depend on which candidates are chosen, so they overlap the serial part.
        uint row = tile * TILE + bit, box = candidate(first + row), later[SHARE];
        [[unroll]] for (uint part = 0; part < SHARE; part++) {
            uint other = part * TEAMS + team;
            later[part] = other > tile && other < used ? OVERLAPS(other, row) : 0;
        }
        [[unroll]] for (uint step = 0; step < TILE - 1; step++) {
            uint beaten = within_tile[tile * TILE + step] & ALL << step + 1;
            // A chain of `?:` in place of this mask takes SwiftShader's compiler more than 20 GB.
            alive &= ~(beaten & -(alive >> step & 1u));
        }
        if ((alive >> bit & 1u) != 0) {
            uint rank = count + bitCount(alive & (1u << bit) - 1);
            if (team == 0 && rank < limit) CHOSEN(rank) = box;
            [[unroll]] for (uint part = 0; part < SHARE; part++) {
                if (later[part] != 0) atomicOr(removed[part * TEAMS + team], later[part]);
            }
        }
        count += bitCount(alive);
        barrier();
    }
    if (THREAD == 0) COUNT = ~min(count, limit);
}

void main() {
    list = group_index();
    uint tile = divide(list, tiles);
    if (list >= lists) return;
    if (THREAD == 0) {
        turn = ~TURNS_TAKEN(tile);
        TURNS_TAKEN(tile) = ~(turn + 1);
        removed[0] = 0;
    }
    barrier();
    bool compares = turn % 2 == 0;
    if (!compares && tile > 0) return;
    uint first = turn / 2 * tiles.x * TILE, count = ~COUNT;
    if (count == limit || candidate(first) == NONE) return;
    if (compares) {
        compare(first, tile, count);
    } else {
        resolve(first, count);
    }
}

/* variants
[nms]
defines = { INPUTS = 3 }
*/
