#version 450
// Attention to a paged KV cache of float16, on cooperative matrices (fragments) with the known layout of
// common/fragment_layout.glsl. See paged.glsl for the operands. HEAD_DIM is 64 or 128, and a page has 16 slots.
//
// Work: the GROUP query heads of a workgroup are the upper lines of the left operand. Each subgroup takes whole pages,
// in turns with the others, and loads them straight into right operands. It keeps its own online softmax, and the
// subgroups are merged once, at the end. The new token is one more page, after the last split's own.

#include "common/prelude.glsl"

#define CHUNK 8
#include "attention/paged.glsl"
#include "common/chunks.glsl"
#include "common/fragment_layout.glsl"

// With a ROTATION, the queries and the new key are rotated as they are loaded. Slots 5 and 6 then give the start of
// each sequence's HEAD_DIM / 2 cosines and sines.
const uint IN_PAIRS = 1, IN_HALVES = 2;
layout(constant_id = 1) const uint ROTATION = 0;

const uint SUBGROUPS = THREADS / 32, K_LOADS = HEAD_DIM / 32, V_LOADS = HEAD_DIM / 64, ROW_QUADS = HEAD_DIM / 4;

shared vec4 shared_sums[SUBGROUPS * GROUP * ROW_QUADS];
shared vec2 statistics[SUBGROUPS * GROUP];

// A lane loads its chunks of keys LANE_LINE and LANE_LINE + 8, and those of the four values whose weights it holds.
uvec4 q[K_LOADS], k[2 * K_LOADS], v[4 * V_LOADS];
vec4 sums[4 * V_LOADS];
float maximum, total;

uvec4 own_keys() { return 2 * LANE_PART + uvec4(0, 1, 8, 9); }

// A chunk has four pairs, or else shares eight with the chunk that lies half a head away.
void rotate(inout uvec4 chunks[K_LOADS]) {
    vec4 x[2 * K_LOADS];
    [[unroll]] for (uint i = 0; i < 2 * K_LOADS; i++)
        x[i] = decode_quad(FLOAT16, i % 2 == 0 ? chunks[i / 2] : chunks[i / 2].zwzw);
    [[unroll]] for (uint i = 0; i < K_LOADS; i++) {
        uint one = ROTATION == IN_PAIRS ? 2 * i : i, other = ROTATION == IN_PAIRS ? 2 * i + 1 : K_LOADS + i;
        vec4 a = ROTATION == IN_PAIRS ? vec4(x[one].xz, x[other].xz) : x[one];
        vec4 b = ROTATION == IN_PAIRS ? vec4(x[one].yw, x[other].yw) : x[other];
        uint first_pair = ROTATION == IN_PAIRS ? (i * 4 + LANE_PART) * 4 : (i / 2 * 4 + LANE_PART) * 8 + i % 2 * 4;
        vec4 cosines = quad5(address(VIEW5, sequence) + first_pair);
        vec4 sines = quad6(address(VIEW6, sequence) + first_pair);
        vec4 new_a = a * cosines - b * sines, new_b = b * cosines + a * sines;
        x[one] = ROTATION == IN_PAIRS ? vec4(new_a.xy, new_b.xy).xzyw : new_a;
        x[other] = ROTATION == IN_PAIRS ? vec4(new_a.zw, new_b.zw).xzyw : new_b;
    }
    [[unroll]] for (uint i = 0; i < K_LOADS; i++) chunks[i] = float16_chunk(x[2 * i], x[2 * i + 1]);
}

// The slots that are not `seen` may hold anything, and a weight of zero would not hide NaN.
void load_page(uint page, bvec4 seen) {
    uint keys = (k_start + (page * PAGE + LANE_LINE) * HEAD_DIM) / CHUNK + LANE_PART;
    uint values = (v_start + page * PAGE * HEAD_DIM) / CHUNK + LANE_LINE;
    [[unroll]] for (uint i = 0; i < 2 * K_LOADS; i++) k[i] = quads3[keys + i % 2 * HEAD_DIM + i / 2 * 4];
    [[unroll]] for (uint i = 0; i < 4 * V_LOADS; i++) {
        uvec4 chunk = uvec4(0);
        if (seen[i % 4]) chunk = quads3[values + own_keys()[i % 4] * (HEAD_DIM / CHUNK) + i / 4 * 8];
        v[i] = chunk;
    }
}

void load_new_token() {
    uvec4 key[K_LOADS];
    [[unroll]] for (uint i = 0; i < K_LOADS; i++) key[i] = READ_ALIGNED_CHUNK(1, new_k / CHUNK + i * 4 + LANE_PART);
    if (ROTATION != 0) rotate(key);
    [[unroll]] for (uint i = 0; i < K_LOADS; i++) k[2 * i] = k[2 * i + 1] = key[i];
    [[unroll]] for (uint i = 0; i < V_LOADS; i++) {
        uvec4 chunk = READ_ALIGNED_CHUNK(2, new_v / CHUNK + i * 8 + LANE_LINE);
        v[4 * i] = LANE_PART == 0 ? chunk : uvec4(0);
        v[4 * i + 1] = v[4 * i + 2] = v[4 * i + 3] = uvec4(0);
    }
}

vec4 page_scores() {
    Accumulator products[2];
    products[0] = products[1] = Accumulator(0.0);
    [[unroll]] for (uint i = 0; i < K_LOADS; i++) {
        FragmentA first_q, second_q;
        FragmentB first_k, second_k;
        FILL_FRAGMENT(first_q, q[i].xy, uvec2(0))
        FILL_FRAGMENT(second_q, q[i].zw, uvec2(0))
        FILL_FRAGMENT(first_k, k[2 * i].xy, k[2 * i + 1].xy)
        FILL_FRAGMENT(second_k, k[2 * i].zw, k[2 * i + 1].zw)
        products[0] = coopMatMulAdd(first_q, first_k, products[0]);
        products[1] = coopMatMulAdd(second_q, second_k, products[1]);
    }
    return scaled_scores(LINE_OF(products[0], 0) + LINE_OF(products[1], 0));
}

// Word `word` of this lane's chunks holds two columns of V, which become the two lines of a right operand.
FragmentB values_of(uint load, uint word) {
    uvec2 even = uvec2(v[4 * load][word], v[4 * load + 2][word]);
    uvec2 odd = uvec2(v[4 * load + 1][word], v[4 * load + 3][word]);
    uvec2 upper = even & 0xffffu | odd << 16, lower = even >> 16 | odd & 0xffff0000u;
    FragmentB values;
    FILL_FRAGMENT(values, upper, lower)
    return values;
}

void add_page(bvec4 seen) {
    vec4 scores = mix(vec4(-INF), page_scores(), seen);
    float previous = maximum;
    maximum = max(max(maximum, max(scores.x, scores.y)), max(scores.z, scores.w));
    maximum = max(maximum, subgroupShuffleXor(maximum, 1));
    maximum = max(maximum, subgroupShuffleXor(maximum, 2));
    float shift = softmax_shift(maximum), factor = exp(previous - shift);
    vec4 weights = exp(scores - shift);
    total = total * factor + (weights.x + weights.y) + (weights.z + weights.w);
    uvec2 halves = pack_halves(weights);
    FragmentA left;
    FILL_FRAGMENT(left, halves, uvec2(0))
    [[unroll]] for (uint i = 0; i < 2 * V_LOADS; i++) {
        Accumulator first = coopMatMulAdd(left, values_of(i / 2, i % 2 * 2), Accumulator(0.0));
        Accumulator second = coopMatMulAdd(left, values_of(i / 2, i % 2 * 2 + 1), Accumulator(0.0));
        sums[2 * i] = sums[2 * i] * factor + vec4(first[0], first[2], second[0], second[2]);
        sums[2 * i + 1] = sums[2 * i + 1] * factor + vec4(first[1], first[3], second[1], second[3]);
    }
}

void merge_subgroups() {
    total += subgroupShuffleXor(total, 1);
    total += subgroupShuffleXor(total, 2);
    if (LANE_LINE < GROUP) {
        uint own = gl_SubgroupID * GROUP + LANE_LINE;
        statistics[own] = vec2(maximum, total);
        [[unroll]] for (uint i = 0; i < 4 * V_LOADS; i++)
            shared_sums[own * ROW_QUADS + i / 4 * 16 + LANE_PART * 4 + i % 2 * 2 + i / 2 % 2] = sums[i];
    }
    barrier();
    if (THREAD >= GROUP * ROW_QUADS) return;
    uint g = THREAD / ROW_QUADS;
    float highest = -INF, all_weights = 0.0;
    [[unroll]] for (uint other = 0; other < SUBGROUPS; other++) highest = max(highest, statistics[other * GROUP + g].x);
    vec4 sum = vec4(0);
    [[unroll]] for (uint other = 0; other < SUBGROUPS; other++) {
        vec2 own = statistics[other * GROUP + g];
        float factor = exp(own.x - softmax_shift(highest));
        all_weights += own.y * factor;
        sum += shared_sums[other * GROUP * ROW_QUADS + THREAD] * factor;
    }
    store_result(g, THREAD % ROW_QUADS * 4, sum, highest, all_weights);
}

void main() {
    if (group_index() >= groups) return;
    start(PAGE);
    uint own_head = min(LANE_LINE, GROUP - 1);
    [[unroll]] for (uint i = 0; i < K_LOADS; i++)
        q[i] = READ_ALIGNED_CHUNK(0, address(VIEW0, row + own_head) / CHUNK + i * 4 + LANE_PART);
    [[unroll]] for (uint i = 0; i < 4 * V_LOADS; i++) sums[i] = vec4(0);
    bool counts_sink = SINKS && split == 0 && gl_SubgroupID == 0;
    maximum = counts_sink ? element5(address(VIEW5, head + own_head)) : -INF;
    total = counts_sink && LANE_PART == 0 ? exp(maximum - softmax_shift(maximum)) : 0.0;

    uint key = first_key + gl_SubgroupID * PAGE, page = key < end_key ? page_of(key) : 0;
    if (ROTATION != 0) rotate(q);
    bool has_new_token = split == (SPLIT ? splits.x - 1 : 0) && gl_SubgroupID == SUBGROUPS - 1;
    [[dont_unroll]] for (; key < end_key || has_new_token; key += SUBGROUPS * PAGE) {
        bvec4 seen = lessThan(key + own_keys() - first, uvec4(end_key - first));
        if (key < end_key) {
            load_page(page, seen);
            page = page_of(min(key + SUBGROUPS * PAGE, end_key - 1));
        } else {
            load_new_token();
            seen = equal(own_keys(), uvec4(0));
            has_new_token = false;
        }
        add_page(seen);
    }
    merge_subgroups();
}

/* variants
[attention_paged_coopmat]
defines = { COOPMAT = 1, INPUTS = 7 }
*/
