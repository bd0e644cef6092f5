// Unrolling by the preprocessor. NVIDIA's compiler ignores [[unroll]] on a loop that is long before its constants are
// folded, and then keeps the loop's arrays in memory. `DO` is a macro or a function that takes the iteration's number.

#define REPEAT_4_FROM(first, count, DO) if (first < count) { DO(first); } if (first + 1 < count) { DO((first + 1)); } \
    if (first + 2 < count) { DO((first + 2)); } if (first + 3 < count) { DO((first + 3)); }
#define REPEAT_UP_TO_4(count, DO) REPEAT_4_FROM(0, (count), DO)
#define REPEAT_UP_TO_8(count, DO) REPEAT_UP_TO_4(count, DO) REPEAT_4_FROM(4, (count), DO)
#define REPEAT_UP_TO_16(count, DO) \
    REPEAT_UP_TO_8(count, DO) REPEAT_4_FROM(8, (count), DO) REPEAT_4_FROM(12, (count), DO)
