"""A device with the traits of an H200, whose shaders are interpreted. No software driver can run its kernels.

Memory and fences are those of a real device, which must be a software one, since all its memory is mapped.
"""

import copy
import functools
from collections import defaultdict
from dataclasses import replace

import numpy as np

from tests.support.interpreter.execution import Execution
from tests.support.interpreter.module import Module
from tests.support.kernel_choices import LARGE
from vkinfer.core.symbolic import hint, is_symbolic
from vkinfer.gpu import Copy, Device, Dispatch, Repeat
from vkinfer.gpu.shaders.manifest import load_shader
from vkinfer.gpu.shaders.specialise import specialise
from vkinfer.gpu.submission.parameters import DUMMY_BYTES
from vkinfer.gpu.submission.validation import check_shader


class InterpretedDevice(Device):
    @classmethod
    def over(cls, real):
        device = copy.copy(real)
        device.__class__, device.reports_statistics = cls, False
        device.traits = replace(LARGE, name="interpreted", max_binding_bytes=real.traits.max_binding_bytes)
        device.setup = replace(real.setup, traits=device.traits)
        return device

    def prepare(self, dispatches, *, wait=True):
        return []

    def record(self, commands, *, timestamps=False, external=()):
        return InterpretedRecording(self, list(commands), super().record([]))


class InterpretedRecording:
    """Does its work as it is submitted. The `empty` recording gives the fences."""

    def __init__(self, device, commands, empty):
        self._device, self._commands, self._empty, self._size = device, commands, empty, hint

    def __getattr__(self, name):
        return getattr(self._empty, name)

    def resize(self, values):
        self._size = dict(values).__getitem__

    def submit(self, run=None):
        self._device.synchronize()
        self._perform(self._commands)
        self._empty.submit(run)

    def run(self):
        self.submit()
        self._empty.wait()

    def _evaluated(self, x):
        if hasattr(x, "__len__"):
            return [self._evaluated(each) for each in x]
        return self._size(x) if is_symbolic(x) else x

    def _perform(self, commands):
        for command in commands:
            if isinstance(command, Copy):
                _bytes(command.target)[:] = _bytes(command.source)
            elif isinstance(command, Repeat):
                self._perform(list(command.commands) * self._evaluated(command.count))
            elif isinstance(command, Dispatch) and all(grid := self._evaluated(command.grid)):
                self._dispatch(command, grid)

    def _dispatch(self, dispatch, grid):
        shader = load_shader(dispatch.shader)
        checked = check_shader(self._device.traits, shader, dispatch)
        params = shader.pack_params({name: self._evaluated(x) for name, x in dispatch.params.items()})
        buffers = defaultdict(lambda: np.zeros(DUMMY_BYTES // 4, np.uint32), {0: np.frombuffer(params, np.uint32)})
        buffers |= {
            n: _bytes(span).view(np.uint32) for n, span in enumerate(dispatch.bindings, 1) if span and span.size
        }
        module = load_module(shader, checked.specialisation, checked.optional_binding)
        try:
            Execution(module, buffers, grid, shader.workgroup_size(dispatch.constants)[0]).run()
        except AssertionError as error:
            raise AssertionError(f"{dispatch.shader}: {error}") from error


def _bytes(span):
    return span.buffer.host_view()[span.offset : span.offset + span.size]


@functools.lru_cache(maxsize=32)
def load_module(shader, constants, optional_binding):
    return Module(specialise(shader.code, dict(constants), optional_binding))
