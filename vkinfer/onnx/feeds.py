"""Checks a run's feeds and output names against what the model declares."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from vkinfer.core.dtypes import BOOL, STRING, Array, DType, is_float, is_integer
from vkinfer.core.errors import InputError
from vkinfer.onnx.calls import Call, Layout, SequenceLayout
from vkinfer.onnx.declarations import DeclaredType
from vkinfer.onnx.limits import MOST_ELEMENTS
from vkinfer.onnx.program import Graph


def bind_feeds(graph: Graph, output_names: Iterable[str] | None, feeds: Mapping[str, Any]) -> tuple[list[Array], Call]:
    """Return the feeds as a flat list of arrays, in the order of the graph's inputs, and what they stand for."""
    outputs = _chosen_outputs(graph, output_names)
    if not isinstance(feeds, Mapping):
        raise InputError(f"feeds must map input names to arrays, not be a {type(feeds).__name__}")
    free = [name for name in graph.inputs if name not in graph.constants]
    if unknown := feeds.keys() - graph.inputs:
        raise InputError(f"the model has no input {_listed(sorted(unknown, key=str))}; its inputs are {_listed(free)}")
    if missing := [name for name in free if name not in feeds and not graph.types[name].optional]:
        raise InputError(f"no feed for {_listed(missing)}; the model's inputs are {_listed(free)}")

    arrays: list[Array] = []
    layouts = []
    for name in graph.inputs:
        if name in feeds or name not in graph.constants:
            tensors, layout = _flatten(f'input "{name}"', feeds.get(name), graph.types[name])
            arrays += tensors
            layouts.append((name, layout))
    return arrays, Call(tuple(layouts), outputs)


def _listed(names: Iterable[object]) -> str:
    return ", ".join(f'"{name}"' for name in names) or "none"


def _chosen_outputs(graph: Graph, names: Iterable[str] | None) -> tuple[str, ...]:
    if names is None:
        return graph.outputs
    if isinstance(names, str | Mapping) or not isinstance(names, Iterable):
        raise InputError(f"output names must be a list, or None for all, not a {type(names).__name__}")
    chosen = tuple(names)
    if unknown := [name for name in chosen if name not in graph.outputs]:
        raise InputError(f"the model has no output {_listed(unknown)}; its outputs are {_listed(graph.outputs)}")
    return chosen or graph.outputs


def _flatten(subject: str, feed: Any, declared: DeclaredType) -> tuple[list[Array], Layout]:
    if feed is None:
        if not declared.optional:
            raise InputError(f"{subject} is None, but the model expects {declared.text}")
        return [], None
    if not declared.sequence:
        array = _tensor(subject, feed, declared.dtype)
        _check_shape(subject, array, declared)
        return [array], "tensor"
    if not isinstance(feed, list | tuple):
        raise InputError(f"{subject} is {declared.text}: pass a list of arrays, not a {type(feed).__name__}")
    # As in onnxruntime, the shape that a sequence declares for its tensors does not bind them.
    arrays = [_tensor(f"element {index} of {subject}", item, declared.dtype) for index, item in enumerate(feed)]
    dtype = arrays[0].dtype if arrays else declared.dtype
    if dtype is None or any(array.dtype != dtype for array in arrays):
        raise InputError(f"{subject} declares no element type, so it needs arrays that all have the same one")
    return arrays, SequenceLayout(dtype, len(arrays))


def _tensor(subject: str, feed: Any, dtype: DType | None) -> Array:
    try:
        array = np.asarray(feed, object if dtype == STRING else None)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{subject} cannot be made an array: {error}") from error
    if array.size > MOST_ELEMENTS:
        raise InputError(f"{subject} has {array.size} elements, and the limit is {MOST_ELEMENTS}")
    if dtype == STRING or (dtype is None and array.dtype.kind in "OSU"):
        return _strings(subject, array)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if dtype is None or array.dtype == dtype:
        return array
    if isinstance(feed, list | tuple | range | int | float | np.generic):
        return _numbers(subject, array, dtype)
    raise InputError(f"{subject} has dtype {array.dtype}, but the model expects {dtype}; convert it with astype")


def _numbers(subject: str, array: Array, dtype: DType) -> Array:
    """Convert Python's numbers, which have no width of their own. Only floats may round."""
    if array.dtype == BOOL or is_integer(array.dtype) or is_float(array.dtype):
        with np.errstate(all="ignore"):
            converted = array.astype(dtype)
        if is_float(dtype) or (
            (converted.astype(array.dtype) == array).all() and ((converted < 0) == (array < 0)).all()
        ):
            return converted
    raise InputError(f"{subject} holds values that do not fit the dtype {dtype} that the model expects")


def _strings(subject: str, array: Array) -> Array:
    try:
        items = [item.decode() if isinstance(item, bytes) else item for item in array.reshape(-1).tolist()]
    except UnicodeDecodeError as error:
        raise InputError(f"{subject} holds bytes that are not UTF-8: {error}") from None
    for item in items:
        if not isinstance(item, str):
            raise InputError(f"{subject} holds a {type(item).__name__}, but the model expects strings")
    return np.array([str(item) for item in items], object).reshape(array.shape)


def _check_shape(subject: str, array: Array, declared: DeclaredType) -> None:
    # Exporters write an empty shape for an unknown one, so onnxruntime does not hold a feed to it.
    if not declared.shape:
        return
    if array.ndim != len(declared.shape):
        fault = f"rank {len(declared.shape)}"
    else:
        sizes = enumerate(zip(declared.shape, array.shape, strict=True))
        fault = " and ".join(
            f"{want} on axis {axis}" for axis, (want, got) in sizes if want != got and type(want) is int
        )
    if fault:
        expected = ", ".join("?" if size is None else str(size) for size in declared.shape)
        raise InputError(f"{subject} has shape {list(array.shape)}, but the model expects {fault}: [{expected}]")
