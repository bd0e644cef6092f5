"""Checks the arguments of `generate`."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

from vkinfer.core.arguments import check_integer
from vkinfer.core.errors import InputError
from vkinfer.generation.sampling import Sampling


def _is_real(given: Any) -> bool:
    return isinstance(given, numbers.Real) and not isinstance(given, bool)


def sampling_of(temperature: Any, top_k: Any, top_p: Any, seed: Any) -> Sampling | None:
    """Return the sampling settings, or None for greedy decoding."""
    if temperature is None:
        temperature = 0 if top_k is None and top_p is None else 1
    if not (_is_real(temperature) and 0 <= temperature < math.inf):
        raise InputError(f"temperature must be a finite number from 0 up, not {temperature!r}")
    if top_p is not None and not (_is_real(top_p) and 0 < top_p <= 1):
        raise InputError(f"top_p must be a number above 0 and at most 1, not {top_p!r}")
    top_k = None if top_k is None else check_integer("top_k", top_k, 1)
    seed = None if seed is None else check_integer("seed", seed, 0)
    return Sampling(temperature, top_k, top_p or 1, seed) if temperature else None


def check_prompt(prompt: Any, raw: Any) -> None:
    if not isinstance(raw, bool):
        raise InputError(f"raw must be True or False, not {raw!r}")
    if isinstance(prompt, str):
        return
    if not isinstance(prompt, list | tuple):
        raise InputError(f"the prompt must be text or a list of messages, not a {type(prompt).__name__}")
    if not prompt:
        raise InputError("the prompt has no messages")
    if raw:
        raise InputError("messages need the chat template, so they cannot be raw")
    for index, message in enumerate(prompt):
        if not (isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in ("role", "content"))):
            raise InputError(f'message {index} must be a dictionary whose "role" and "content" are text')
