from hypothesis import given
from hypothesis import strategies as st

from vkinfer.gpu.memory.ranges import FreeRanges


@given(st.lists(st.tuples(st.booleans(), st.integers(1, 30)), max_size=60))
def test_ranges_never_overlap_fail_only_when_full_and_merge_when_returned(steps):
    ranges, used, taken = FreeRanges(100), bytearray(100), []
    for take, number in steps:
        if take:
            start = ranges.take(number)
            assert (start is None) == (bytes(number) not in used)
            if start is not None:
                assert used[start : start + number] == bytes(number)
                used[start : start + number] = b"x" * number
                taken.append((start, number))
        elif taken:
            start, size = taken.pop(number % len(taken))
            ranges.give_back(start, size)
            used[start : start + size] = bytes(size)
        assert ranges.all_free == (not taken)


def test_the_smallest_range_that_fits_is_taken():
    ranges = FreeRanges(100)
    assert [ranges.take(size) for size in (50, 10, 20, 20)] == [0, 50, 60, 80]
    ranges.give_back(0, 50)
    ranges.give_back(60, 20)
    assert ranges.take(15) == 60
