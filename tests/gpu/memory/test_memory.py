from dataclasses import replace

import numpy as np
import pytest

from tests.gpu.support import empty, filled, private_device, scale, spy, words
from vkinfer.core.errors import InputError, OutOfMemoryError, PerformanceWarning
from vkinfer.gpu import MemoryUse, Span
from vkinfer.gpu.memory import allocator
from vkinfer.gpu.vulkan.api import vk
from vkinfer.gpu.vulkan.heaps import Heap, HeapChoice, MemoryTable
from vkinfer.gpu.vulkan.physical import PhysicalDevice

MIB = 1 << 20


@pytest.fixture
def fresh(device):
    return private_device(device)


def test_small_buffers_share_a_block_that_is_returned_once_empty(fresh, monkeypatch):
    allocations = spy(monkeypatch, "vkAllocateMemory")
    buffers = [fresh.allocate(size) for size in range(500)]
    starts = {buffer.start for buffer in buffers}
    assert len(allocations) == 1
    assert len(starts) == 500 and all(start % 256 == 0 for start in starts)
    use = fresh.memory_in_use()
    assert (use.live_bytes, use.buffers) == (sum(range(500)), 500)
    del buffers
    assert fresh.memory_in_use() == MemoryUse(0, 0, 0, 0, 0)


def test_a_large_buffer_has_its_own_block_which_no_small_one_inherits(fresh):
    large = fresh.allocate(200 * MIB)
    assert fresh.memory_in_use().reserved_bytes == 200 * MIB
    del large
    small = fresh.allocate(1)
    assert small.size < fresh.memory_in_use().reserved_bytes <= 64 * MIB


def test_a_mapped_array_keeps_its_buffer_alive(fresh):
    view = fresh.allocate_staging(1000, readback=True).mapped[8:].view(np.uint32)
    assert fresh.memory_in_use().live_bytes == 1000
    del view
    assert fresh.memory_in_use().live_bytes == 0


def test_empty_buffers_work(gpu):
    assert gpu.allocate_staging(0, readback=False).mapped.shape == (0,)
    assert gpu.download(filled(gpu, np.zeros(0))).shape == (0,)


def test_storage_is_not_mapped_on_a_discrete_card(device, staged):
    assert staged.allocate(16).mapped is None


def test_impossible_sizes_leave_the_device_usable(gpu):
    with pytest.raises(OutOfMemoryError, match="GiB"):
        gpu.allocate(1 << 50)
    with pytest.raises(InputError, match="-1 bytes"):
        gpu.allocate(-1)
    assert words(gpu, filled(gpu, np.uint32([7]))) == [7]


def test_a_block_that_the_driver_refuses_is_retried_at_the_exact_size(fresh, monkeypatch):
    real = vk.vkAllocateMemory

    def at_most_1_mib(device, info, *rest):
        return real(device, info, *rest) if info.allocationSize <= MIB else vk.VK_ERROR_OUT_OF_DEVICE_MEMORY

    monkeypatch.setattr(vk, "vkAllocateMemory", at_most_1_mib)
    with pytest.raises(OutOfMemoryError, match="no room for 2.0 MiB"):
        fresh.allocate(2 * MIB)
    buffer = fresh.allocate(1024)
    assert fresh.memory_in_use() == MemoryUse(buffer.size, 1, 1024, buffer.size, 1024)


def test_the_budget_is_kept_and_freed_memory_is_used_again(fresh, monkeypatch):
    real = PhysicalDevice.memory_table

    def small_budget(physical):
        table = real(physical)
        return replace(table, heaps=tuple(replace(heap, budget=4 * MIB, usage=0) for heap in table.heaps))

    monkeypatch.setattr(PhysicalDevice, "memory_table", small_budget)
    monkeypatch.setitem(fresh.allocator._types, "storage", fresh.allocator.choice.storage[:1])
    first = fresh.allocate(3 * MIB)
    with pytest.raises(OutOfMemoryError, match="vkinfer holds 3.0 MiB"):
        fresh.allocate(2 * MIB)
    del first
    assert fresh.allocate(4 * MIB).size == 4 * MIB


def test_full_storage_spills_with_a_warning_and_still_computes(device, monkeypatch):
    # One real host-visible type plays two, on a heap of 1 MiB and on a large one.
    real_index = device.allocator.choice.readback[0]
    kind = device.allocator._table.types[real_index]
    table = MemoryTable(
        "DISCRETE_GPU", (Heap(MIB, 1), Heap(1024 * MIB, 0)), tuple(replace(kind, heap=h) for h in (0, 1))
    )
    allocate = vk.vkAllocateMemory

    def allocate_real_type(handle, info, *rest):
        info.memoryTypeIndex = real_index
        return allocate(handle, info, *rest)

    monkeypatch.setattr(vk, "vkAllocateMemory", allocate_real_type)
    monkeypatch.setattr(PhysicalDevice, "memory_table", lambda _: table)
    monkeypatch.setattr(allocator, "choose_heaps", lambda *_: HeapChoice((0,), (1,), (1,), (1,), False))
    card = private_device(device)
    data = np.arange(MIB // 4, dtype=np.uint32)
    card.buffer_pool.returned.append(card.allocate(MIB))  # It must make way before anything spills.
    source = filled(card, data)
    with pytest.warns(PerformanceWarning, match="slower host memory"):
        result = empty(card, MIB)
    card.record([scale(result, source, 2)]).run()
    assert (source.buffer.block.type_index, result.buffer.block.type_index) == (0, 1)
    np.testing.assert_array_equal(words(card, result), data * 2)


def test_a_buffer_may_be_larger_than_a_binding(device):
    limit = device.traits.max_binding_bytes
    if limit > 1 << 28:
        pytest.skip("this device's bindings are too large to outgrow in a quick test")
    tail = Span(device.allocate(limit + 256), limit, 256)
    device.record([scale(tail, filled(device, np.ones(64, np.uint32)), 5)]).run()
    assert set(words(device, tail)) == {5}


def test_buffers_that_are_allocated_together_fill_their_blocks(fresh):
    sizes = [23 * MIB, 1000] * 7 + [3 * MIB]
    buffers = fresh.allocate_together(sizes)
    assert [buffer.size for buffer in buffers] == sizes
    assert fresh.memory_in_use().reserved_bytes == (6 * 23 + 64) * MIB


def test_a_large_buffer_does_not_keep_a_shared_block(fresh):
    small = fresh.allocate(1000)
    large = fresh.allocate(33 * MIB)
    del small
    assert fresh.memory_in_use().reserved_bytes == large.size
