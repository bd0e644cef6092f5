// Renumbers the threads of a grid that is `across` wide, so that its rows interleave in pairs. NVIDIA's shared memory
// serves quads faster when threads one or two apart read the same one, and then they do so for both operands.
uint paired(uint thread, uint across) {
    uint within = thread % (2 * across);
    return thread - within + within % 2 * across + within / 2;
}
