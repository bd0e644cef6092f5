import json

import pytest

from vkinfer.core.errors import DeviceError
from vkinfer.gpu.vulkan.heaps import Heap, HeapChoice, MemoryTable, MemoryType, choose_heaps, explain

# storage, spill, upload, readback, unified, feeds
EXPECTED = {
    "adreno": HeapChoice((6,), (), (6,), (6,), True, (6,)),
    "amd-apu-small-local-heap": HeapChoice((0,), (1,), (1, 2), (3, 2), False, ()),
    "amd-discrete": HeapChoice((0,), (1,), (1, 2), (3, 2), False, (2,)),
    "amd-radv-apu": HeapChoice((3,), (2,), (5, 3), (5, 3), True, (3,)),
    "apple-m1": HeapChoice((1,), (), (1,), (1,), True, (1,)),
    "direct3d12-layer": HeapChoice((2,), (), (2,), (2,), True, (2,)),
    "intel-arc": HeapChoice((0,), (1,), (1, 3), (2, 3), False, (3,)),
    "intel-integrated": HeapChoice((2,), (), (2,), (2,), True, (2,)),
    "lavapipe": HeapChoice((0,), (), (0,), (0,), True, (0,)),
    "mali": HeapChoice((0,), (), (0,), (0,), True, (0,)),
    "nvidia-resizable-bar": HeapChoice((1,), (2,), (2, 4), (3, 4), False, (4,)),
    "nvidia-small-bar": HeapChoice((7,), (9,), (9, 11), (10, 11), False, ()),
    "powervr": HeapChoice((1,), (), (1,), (1,), True, (1,)),
    "raspberry-pi": HeapChoice((0,), (), (0,), (0,), True, (0,)),
    "swiftshader": HeapChoice((0,), (), (0,), (0,), True, (0,)),
}
GIB = 1 << 30


def read_table(path):
    return MemoryTable.from_report(json.loads(path.read_text()))


@pytest.mark.parametrize("name", EXPECTED)
def test_real_devices_get_the_right_types(shared, name):
    assert choose_heaps(read_table(shared / "devices" / f"{name}.json")) == EXPECTED[name]


def test_every_real_table_gets_usable_memory_and_reasons(shared):
    paths = sorted((shared / "devices").glob("*.json"))
    assert paths
    for path in paths:
        table = read_table(path)
        choice = choose_heaps(table)
        assert choice.storage and all(table.types[index].local for index in choice.storage + choice.feeds), path
        assert all(table.types[index].mappable for index in choice.upload + choice.readback + choice.feeds), path
        assert all(table.types[index].flags < 16 for index in choice.storage + choice.spill + choice.upload), path
        assert set(explain(table, choice)) == {"feeds", "storage", "spill", "upload", "readback"}


def test_large_local_heaps_are_all_storage_largest_first_but_the_bar_window_is_not():
    heaps = (Heap(2 * GIB, 1), Heap(6 * GIB, 1), Heap(GIB // 4, 1), Heap(16 * GIB, 0))
    types = (MemoryType(0, 1), MemoryType(1, 1), MemoryType(2, 7), MemoryType(3, 6))
    choice = choose_heaps(MemoryTable("DISCRETE_GPU", heaps, types))
    assert (choice.storage, choice.spill) == ((1, 0), (3,))


def test_types_that_buffers_cannot_use_are_passed_over():
    table = MemoryTable("INTEGRATED_GPU", (Heap(GIB, 1),), (MemoryType(0, 15), MemoryType(0, 7), MemoryType(0, 1)))
    assert choose_heaps(table).storage == (0,)
    assert choose_heaps(table, 0b110) == HeapChoice((1,), (), (1,), (1,), True, (1,))
    with pytest.raises(DeviceError, match="no host-visible"):
        choose_heaps(table, 0b100)
