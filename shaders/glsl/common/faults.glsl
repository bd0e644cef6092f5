// Reports an out-of-range index to the host. The fault record is bound in input slot FAULT_SLOT. It lies in host
// memory, and a run with valid indices never accesses it. vkinfer/runtime/errors/pending.py reads it.

layout(binding = 2 + FAULT_SLOT) buffer Fault { uint claimed; int least, greatest; uint low, high; } fault;

// Records an index and its valid range. Only the first caller writes, so the words of two indices never mix.
void report_out_of_range(uvec2 index, int least, int greatest) {
    if (fault.claimed != 0 || atomicExchange(fault.claimed, 1) != 0) return;
    fault.least = least;
    fault.greatest = greatest;
    fault.low = index.x;
    fault.high = index.y;
}
