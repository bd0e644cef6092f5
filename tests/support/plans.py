"""What must hold of every plan, checked without a device."""

import sys
from itertools import combinations

from vkinfer.compiler.arena import lay_out
from vkinfer.gpu import Dispatch
from vkinfer.gpu.shaders.manifest import load_shader
from vkinfer.gpu.submission.validation import check_shader
from vkinfer.kernels.base.task import Cost, Launch


def bare_launch(*bindings):
    """A launch that has nothing but its bindings."""
    return Launch("", {}, {}, bindings, (1, 1, 1), Cost("", (), 0, 0))


def lines_run(function):
    """Count the lines of Python that run, which unlike time is the same on every machine."""
    lines = 0

    def tracer(frame, event, argument):
        nonlocal lines
        lines += 1
        return tracer

    previous = sys.gettrace()
    sys.settrace(tracer)
    try:
        function()
    finally:
        sys.settrace(previous)
    return lines


def names(plan):
    """The kind of each launch, in order."""
    return [launch.cost.name.split()[0] for launch in plan.launches]


def constant_storages(plan):
    """The storages of the weights and other constants that the plan binds."""
    return {storage for launch in plan.launches for storage, _, _ in launch.bindings if storage.constant is not None}


def arena_of(plan, max_buffer_bytes=1 << 32):
    """The plan's arena, laid out for the largest sizes that it accepts."""
    return lay_out(plan.lifetimes, {storage: storage.nbytes for storage in plan.lifetimes}, max_buffer_bytes)


def arena_bytes(plan):
    return sum(arena_of(plan).buffer_bytes)


def assert_within_limits(plan, traits):
    assert all(offset % traits.offset_alignment == 0 for _, offset in arena_of(plan).places.values())
    for launch in plan.launches:
        dispatch = Dispatch(launch.cost.name, launch.shader, launch.constants, launch.params, (), launch.grid)
        kernel = check_shader(traits, load_shader(launch.shader), dispatch)
        assert len(launch.bindings) <= len(kernel.writable)
        assert all(1 <= count <= limit for count, limit in zip(launch.grid, traits.max_groups, strict=True))
        for storage, start, stop in launch.bindings:
            assert 0 <= start < stop <= storage.nbytes
            assert stop - start <= traits.max_binding_bytes
            assert start % traits.offset_alignment == 0


def assert_no_hazards(plan, max_buffer_bytes=1 << 32):
    """Check that a plan has no races.

    No launch uses what another launch of its barrier group writes, none reads a tensor before it is written, and live
    tensors share no memory.
    """
    first_write, last = {}, {}
    for number, barrier_group in enumerate(plan.barrier_groups):
        for one, other in combinations(barrier_group, 2):
            for writer, user in [(one, other), (other, one)]:
                written = writer.bindings[0]
                for storage, start, stop in user.bindings:
                    assert storage is not written.storage or stop <= written.start or written.stop <= start
        for launch in barrier_group:
            for storage, _, _ in launch.bindings[1:]:
                outside = storage.constant is not None or storage in plan.inputs.values() or storage in plan.checks
                assert outside or first_write[storage] < number
            first_write.setdefault(launch.bindings[0].storage, number)
            last.update({binding.storage: number for binding in launch.bindings})
    assert set(plan.outputs) <= set(first_write)
    arena = arena_of(plan, max_buffer_bytes)
    assert set(arena.places) == set(first_write) - set(plan.outputs)
    for storage, (buffer, offset) in arena.places.items():
        assert offset + storage.nbytes <= arena.buffer_bytes[buffer] <= max_buffer_bytes
    for (a, (buffer_a, offset_a)), (b, (buffer_b, offset_b)) in combinations(arena.places.items(), 2):
        if buffer_a == buffer_b and first_write[a] <= last[b] and first_write[b] <= last[a]:
            assert offset_a + a.nbytes <= offset_b or offset_b + b.nbytes <= offset_a
