// Renumbers the threads of a grid that is `across` wide, so that each pair of its rows is interleaved. NVIDIA's shared
// memory serves 16-byte loads faster when threads that are one or two apart read the same address. With this
// numbering, that happens for both operands of a matmul.
uint interleave_rows(uint thread, uint across) {
    uint within = thread % (2 * across);
    return thread - within + within % 2 * across + within / 2;
}
