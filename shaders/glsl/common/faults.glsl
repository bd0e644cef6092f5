// Tells the host of an index that is out of range. The record takes the place of input number FAULT_SLOT, and lies in
// host memory: a good run never touches it. runtime/errors/pending.py reads it.

layout(binding = 2 + FAULT_SLOT) buffer Fault { uint claimed; int least, greatest; uint low, high; } fault;

// Only the first caller is recorded, so that the words of two indices never mix.
void report_stray(uvec2 index, int least, int greatest) {
    if (fault.claimed != 0 || atomicExchange(fault.claimed, 1) != 0) return;
    fault.least = least;
    fault.greatest = greatest;
    fault.low = index.x;
    fault.high = index.y;
}
