"""Shorthand for the device layer's tests."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

from vkinfer.gpu import Device, Dispatch, Span
from vkinfer.gpu.device import Options
from vkinfer.gpu.vulkan.api import check, create, struct, vk
from vkinfer.gpu.vulkan.features import Feature
from vkinfer.gpu.vulkan.physical import physical_devices

ROOT = Path(__file__).resolve().parents[2]
TIMELINE = Feature("VK_KHR_timeline_semaphore", "TimelineSemaphoreFeatures", ("timelineSemaphore",))


def private_device(device, **options):
    """Another VkDevice on the same hardware, which can be held up and whose memory no other test uses."""
    return Device(physical_devices()[device.info.index], device.info, Options(features=(TIMELINE,), **options))


def empty(device, nbytes):
    return Span(device.allocate(nbytes), 0, nbytes)


def filled(device, array):
    span = empty(device, array.nbytes)
    device.upload(span, array)
    return span


def words(device, span):
    return device.download(span).view(np.uint32)


def scale(result, source, factor, addend=None, **constants):
    """result = source * factor + addend"""
    count = result.size // 4
    constants = {"HAS_ADDEND": addend is not None, **constants}
    grid = (-(-count // constants.get("WIDTH", 64)), 1, 1)
    params = {"count": count, "scale": factor}
    return Dispatch("scale", "probe.plain", constants, params, [result, source, addend], grid)


@contextlib.contextmanager
def held_up(device, timeout=0.02):
    """Nothing submitted inside this block runs until it ends: the queue waits on a timeline semaphore."""
    queue = device.queue
    device.synchronize()
    kind = struct("VkSemaphoreTypeCreateInfo", semaphoreType=vk.VK_SEMAPHORE_TYPE_TIMELINE)
    gate = create("Semaphore", queue.device, pNext=kind)
    wait = struct(
        "VkSubmitInfo",
        pNext=struct("VkTimelineSemaphoreSubmitInfo", waitSemaphoreValueCount=1, pWaitSemaphoreValues=[1]),
        waitSemaphoreCount=1,
        pWaitSemaphores=[gate],
        pWaitDstStageMask=[vk.VK_PIPELINE_STAGE_ALL_COMMANDS_BIT],
    )
    check(vk.vkQueueSubmit(queue.handle, 1, wait, vk.ffi.NULL), "hold up the queue")
    usual, queue.timeout = queue.timeout, timeout
    try:
        yield
    finally:
        queue.timeout = usual
        check(vk.vkSignalSemaphore(queue.device, struct("VkSemaphoreSignalInfo", semaphore=gate, value=1)), "signal")


def spy(monkeypatch, function):
    """The arguments of each call to a Vulkan function from now on."""
    calls, real = [], getattr(vk, function)

    def record(*arguments):
        calls.append(arguments)
        return real(*arguments)

    monkeypatch.setattr(vk, function, record)
    return calls


def process(*arguments, **environment):
    """Run Python in a new process, to its end."""
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )


def python(source, **environment):
    """Run a program in a new process, and return what it printed."""
    result = process("-c", textwrap.dedent(source), **environment)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
