from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.gpu.support import empty, filled, scale, spy, words
from vkinfer.core.errors import InputError, LaunchError
from vkinfer.gpu import Barrier, Copy, Span, Split, debug
from vkinfer.gpu.vulkan.api import vk

DATA = np.arange(1000, dtype=np.uint32)


def test_a_recording_replays_on_new_inputs_with_flat_memory(gpu):
    inbox, outbox = (Span(gpu.allocate_staging(DATA.nbytes, readback), 0, DATA.nbytes) for readback in (False, True))
    a, b, c = (empty(gpu, DATA.nbytes) for _ in range(3))
    recording = gpu.record(
        [Copy(inbox, a), Barrier(), scale(b, a, 2), Barrier(), scale(c, b, 5, addend=a), Barrier(), Copy(c, outbox)]
    )
    gpu.synchronize()
    before = gpu.memory_in_use()
    for step in range(50):
        inbox.buffer.mapped.view(np.uint32)[:] = DATA + step
        recording.run()
        np.testing.assert_array_equal(outbox.buffer.mapped.view(np.uint32), (DATA + step) * 11)
    assert gpu.memory_in_use() == before


def test_shaders_can_bind_staging_memory(gpu):
    inbox, outbox = (Span(gpu.allocate_staging(DATA.nbytes, readback), 0, DATA.nbytes) for readback in (False, True))
    gpu.upload(inbox, DATA)
    gpu.record([scale(outbox, inbox, 7)]).run()
    np.testing.assert_array_equal(outbox.buffer.mapped.view(np.uint32), DATA * 7)


def test_each_dispatch_has_its_own_parameters_and_offsets(gpu):
    source, arena = filled(gpu, DATA[:64]), empty(gpu, 100 * 256)
    gpu.record([scale(Span(arena.buffer, 256 * row, 256), source, row) for row in range(100)]).run()
    np.testing.assert_array_equal(words(gpu, arena).reshape(100, 64), np.outer(np.arange(100), DATA[:64]))


def test_absent_and_empty_bindings_and_empty_grids_are_harmless(gpu):
    source, result, nothing = filled(gpu, DATA), filled(gpu, DATA), empty(gpu, 0)
    idle = scale(nothing, nothing, 1)._replace(grid=(1, 1, 1))
    zeroes_four = scale(result._replace(size=16), None, 1)._replace(bindings=[result])
    no_groups = scale(result, source, 9)._replace(grid=(0, 1, 1))
    gpu.record([idle, idle, Copy(nothing, nothing), zeroes_four, no_groups]).run()
    gpu.record([]).run()
    assert list(words(gpu, result)[:6]) == [0, 0, 0, 0, 4, 5]


def test_a_split_is_a_barrier_between_two_submissions(gpu, monkeypatch):
    a, b = filled(gpu, DATA), empty(gpu, DATA.nbytes)
    recording = gpu.record([scale(b, a, 2), Split(), scale(a, b, 3), Split(), scale(b, a, 5)])
    gpu.synchronize()
    submissions = spy(monkeypatch, "vkQueueSubmit")
    recording.submit()
    recording.run()
    assert len(submissions) == 6
    np.testing.assert_array_equal(words(gpu, b), DATA * 6 * 30)


def test_barriers_between_dispatches_name_only_the_compute_stage(device, monkeypatch):
    a, b = empty(device, 256), empty(device, 256)
    device.synchronize()
    barriers = spy(monkeypatch, "vkCmdPipelineBarrier")
    device.record([Copy(a, b), Barrier(), scale(a, b, 1), Barrier(), scale(b, a, 1)])
    compute = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
    both = compute | vk.VK_PIPELINE_STAGE_TRANSFER_BIT | vk.VK_PIPELINE_STAGE_DRAW_INDIRECT_BIT
    stages = [call[1:3] for call in barriers]
    assert stages == [(both, both), (both, both), (compute, compute), (both, vk.VK_PIPELINE_STAGE_HOST_BIT)]


def test_a_removed_barrier_makes_the_validation_layer_speak(gpu):
    if not debug.is_required():
        pytest.skip("needs synchronisation validation: set VKINFER_VALIDATE=1")
    a, b, c = filled(gpu, DATA), empty(gpu, DATA.nbytes), empty(gpu, DATA.nbytes)
    gpu.record([scale(b, a, 2), Barrier(), scale(c, b, 2)]).run()
    assert debug.take_messages() == []
    gpu.record([scale(b, a, 2), scale(c, b, 2)]).run()
    assert any("READ-AFTER-WRITE" in message for message in debug.take_messages())


def test_each_dispatch_is_timed(gpu):
    a, b = filled(gpu, DATA), empty(gpu, DATA.nbytes)
    recording = gpu.record([scale(b, a, 2), Copy(b, a), Split(), scale(b, a, 3)], timestamps=True)
    with pytest.raises(InputError, match="run the recording"):
        recording.timings()
    recording.run()
    recording.submit()
    timings = recording.timings()
    assert len(timings) == 2 and min(timings) >= 0 and sum(timings) > 0
    np.testing.assert_array_equal(words(gpu, b), DATA * 12)


def test_a_bad_command_stops_the_whole_recording_before_any_pipeline_is_built(gpu, device):
    span = empty(gpu, 256)
    good, built = scale(span, None, 1, SPARE_WORDS=77), gpu.pipelines_built
    for bad, message in [
        (good._replace(label="bad", grid=(1 << 32, 1, 1)), '"bad".*maxComputeWorkGroupCount'),
        (good._replace(label="bad", params={"size": 1}), '"bad".*no parameter "size"'),
        (good._replace(label="bad", bindings=[empty(device, 256)]), '"bad".*another device'),
        (Copy(span, empty(device, 256)), "another device"),
        (Copy(span, span), "overlap"),
    ]:
        with pytest.raises(LaunchError, match=message):
            gpu.record([good, bad])
    assert gpu.pipelines_built == built


def test_a_dropped_recording_frees_all_it_held(gpu, monkeypatch):
    words(gpu, filled(gpu, DATA))
    before = gpu.memory_in_use()
    pools = spy(monkeypatch, "vkDestroyDescriptorPool")
    gpu.record([scale(empty(gpu, DATA.nbytes), filled(gpu, DATA), 2)]).run()
    assert gpu.memory_in_use() == before
    assert len(pools) == 1


def test_threads_share_a_device(gpu):
    def work(factor):
        for _ in range(10):
            result = empty(gpu, DATA.nbytes)
            recording = gpu.record([scale(result, filled(gpu, DATA + factor), factor)])
            recording.submit()
            if factor % 2:
                recording.wait()
            np.testing.assert_array_equal(words(gpu, result), (DATA + factor) * factor)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))


def test_recordings_that_run_in_turn_share_fences(gpu, monkeypatch):
    source, result = filled(gpu, DATA), empty(gpu, DATA.nbytes)
    kept = [gpu.record([scale(result, source, 1)])]
    kept[0].run()
    gpu.synchronize()
    made = spy(monkeypatch, "vkCreateFence")
    for factor in range(2, 12):
        kept.append(gpu.record([scale(result, source, factor)]))
        gpu.synchronize()
        kept[-1].run()
        np.testing.assert_array_equal(words(gpu, result), DATA * factor)
    assert not made
