"""The messages of the Khronos validation layer. `vulkan/validation_layer.py` switches the layer on."""

from collections import deque

from vkinfer.gpu.settings import is_switched_on

messages: deque[str] = deque(maxlen=1000)
"""The layer's callback appends to this, from any thread."""


def take_messages() -> list[str]:
    """Return and forget the layer's warnings and errors since the last call."""
    return [messages.popleft() for _ in range(len(messages))]


def is_required() -> bool:
    """Tell whether `VKINFER_VALIDATE` is set, which makes a missing layer an error."""
    return is_switched_on("VKINFER_VALIDATE")
