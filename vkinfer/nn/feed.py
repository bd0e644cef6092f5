"""Brings examples to the device."""

import math

import numpy as np

from vkinfer.core.dtypes import INT32, Array
from vkinfer.gpu import Device
from vkinfer.nn.data import Form
from vkinfer.runtime import DeviceArray

ROUND_STEPS = 256
POOL_BYTES = 256 << 20
"""Examples up to this size stay on the device for a whole `fit`. Of more, each round uploads those that it needs."""


class Feed:
    """The examples of one `fit`, and the device's tables for its rounds."""

    def __init__(
        self, device: Device, examples: tuple[Array, Array], forms: tuple[Form, Form], batch_size: int
    ) -> None:
        self._device = device
        self._examples = examples
        self._forms = forms
        self.size = len(examples[0])
        self.batch_size = batch_size
        self.tables: list[DeviceArray] = []
        fitting = POOL_BYTES // sum(math.prod(form.shape) * form.dtype.itemsize for form in forms)
        self._whole = self._uploaded(slice(None)) if self.size <= fitting else None
        self.round_steps = ROUND_STEPS if self._whole else max(1, min(fitting // batch_size, ROUND_STEPS))

    def load(self, rows: Array) -> tuple[list[DeviceArray], Array]:
        """Return inputs and targets on the device, and the places of `rows` among them, as [round_steps, batch]."""
        order = np.zeros(self.round_steps * self.batch_size, INT32)
        order[: len(rows)] = rows
        shape = self.round_steps, self.batch_size
        if self._whole:
            return self._whole, order.reshape(shape)
        return self._uploaded(order), np.arange(order.size, dtype=INT32).reshape(shape)

    def _uploaded(self, rows: Array | slice) -> list[DeviceArray]:
        pairs = zip(self._examples, self._forms, strict=True)
        return [DeviceArray.upload(self._device, form.converted(samples[rows])) for samples, form in pairs]
