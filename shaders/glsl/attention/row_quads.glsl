// Shares a row of `width` elements among a set of THREADS_D threads, each of which takes every THREADS_D-th quad.
// `quad` counts a thread's own quads.

bool owns(uint quad, uint width) {
    return width % (THREADS_D * 4) == 0 || (quad * THREADS_D + THREAD % THREADS_D) * 4 < width;
}

// Threads past the end of a row read its start again.
uint column_of(uint quad, uint width) {
    return mix(0u, (quad * THREADS_D + THREAD % THREADS_D) * 4, owns(quad, width));
}

// A quad's part of the dot product of a query and a key.
float owned_dot(uint quad, vec4 q, vec4 k) { return mix(0.0, dot(q, k), owns(quad, HEAD_DIM)); }
