"""What must hold of every plan, checked without a device."""

from itertools import combinations

from vkinfer.gpu import Dispatch
from vkinfer.gpu.shaders.manifest import load_shader
from vkinfer.gpu.submission.validation import check_shader


def names(plan):
    """The kind of each launch, in order."""
    return [launch.cost.name.split()[0] for launch in plan.launches]


def assert_within_limits(plan, traits):
    for launch in plan.launches:
        dispatch = Dispatch(launch.cost.name, launch.shader, launch.constants, launch.params, (), launch.grid)
        kernel = check_shader(traits, load_shader(launch.shader), dispatch)
        assert len(launch.bindings) <= len(kernel.writable)
        assert all(1 <= count <= limit for count, limit in zip(launch.grid, traits.max_groups, strict=True))
        for storage, start, stop in launch.bindings:
            assert 0 <= start < stop <= storage.nbytes
            assert stop - start <= traits.max_binding_bytes
            assert (plan.offsets.get(storage, 0) + start) % traits.offset_alignment == 0


def assert_no_hazards(plan):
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
    assert set(plan.offsets) == set(first_write) - set(plan.outputs)
    for storage, offset in plan.offsets.items():
        assert offset + storage.nbytes <= plan.arena_bytes
    for a, b in combinations(plan.offsets, 2):
        if first_write[a] <= last[b] and first_write[b] <= last[a]:
            assert plan.offsets[a] + a.nbytes <= plan.offsets[b] or plan.offsets[b] + b.nbytes <= plan.offsets[a]
