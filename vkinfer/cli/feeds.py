"""Reads the files named on a command line as a model's feeds."""

import os
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import TYPE_CHECKING

import numpy as np

from vkinfer.cli.images import read_image
from vkinfer.core.dtypes import Array
from vkinfer.core.errors import InputError

if TYPE_CHECKING:
    from vkinfer.onnx.ir.declarations import NodeArg

NUMPY_SIGNATURES = (b"\x93NUMPY", b"PK\x03\x04", b"PK\x05\x06")


def read_feeds(arguments: Sequence[str], inputs: Sequence["NodeArg"], normalize: str | None = None) -> dict[str, Array]:
    """Each argument is PATH or NAME=PATH. Unnamed ones fill the inputs that are left, in the model's order."""
    declared = {value.name: value for value in inputs}
    given = [entry for argument in arguments for entry in _entries(argument, list(declared))]
    named = [name for name, _ in given if name is not None]
    for name in named:
        if name not in declared:
            raise InputError(f'the model has no input "{name}"; {_listing(inputs)}')
        if named.count(name) > 1:
            raise InputError(f'input "{name}" is given more than once')
    if len(given) > len(declared):
        raise InputError(f"too many inputs: {len(given)} given, and {_listing(inputs)}")

    unfilled = [name for name in declared if name not in named]
    sources = {unfilled.pop(0) if name is None else name: source for name, source in given}
    if unfilled:
        raise InputError(f'no file is given for input "{unfilled[0]}"; {_listing(inputs)}')
    feeds = {}
    for name, source in sources.items():
        if isinstance(source, Path):
            try:
                source = read_image(source, declared[name].shape, declared[name].type, normalize)
            except InputError as error:
                raise InputError(f'input "{name}": {error}') from None
        feeds[name] = source
    return feeds


def _listing(inputs: Sequence["NodeArg"]) -> str:
    return "the model takes " + (", ".join(f'"{each.name}" {each.type} {each.shape}' for each in inputs) or "none")


def _entries(argument: str, names: list[str]) -> Iterator[tuple[str | None, Array | Path]]:
    """Yield the arrays in an argument, or its path if it may be an image, each with its input's name or None."""
    name, path = _split(argument, names)
    content = _read_numpy(path)
    if not isinstance(content, dict):
        yield name, path if content is None else content
    elif not content:
        raise InputError(f"{path} holds no arrays")
    elif name is None:
        for key, array in content.items():
            # np.savez calls its positional arguments arr_0, arr_1 and so on.
            yield None if key.startswith("arr_") and key not in names else key, array
    elif name in content or len(content) == 1:
        yield name, content.get(name, next(iter(content.values())))
    else:
        raise InputError(f'{path} has no array "{name}"; it holds {", ".join(content)}')


def _split(argument: str, names: list[str]) -> tuple[str | None, Path]:
    """Split NAME=PATH. Both parts may contain "=", so the model's input names and existing files decide where."""
    for name in sorted(names, key=len, reverse=True):
        if argument.startswith(f"{name}="):
            return name, Path(os.path.expanduser(argument[len(name) + 1 :]))
    name, equals, path = argument.partition("=")
    if equals and not os.path.exists(argument) and os.path.exists(path):
        return name, Path(path)
    return None, Path(argument)


def _read_numpy(path: Path) -> Array | dict[str, Array] | None:
    """Return a .npy file's array, a .npz file's arrays, or None for any other file. Pickles are never loaded."""
    try:
        with path.open("rb") as file:
            if not file.read(6).startswith(NUMPY_SIGNATURES):
                if path.suffix.lower() in (".npy", ".npz"):
                    raise ValueError("it is not in NumPy's format; write it with numpy.save")
                return None
            file.seek(0)
            content = np.load(file, allow_pickle=False)
            if isinstance(content, np.ndarray):
                return content
            arrays = dict(content)
            if not all(isinstance(array, np.ndarray) for array in arrays.values()):
                raise ValueError("it is an archive of something other than arrays")
            return arrays
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, MemoryError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error) as error:
        pickled = "allow_pickle" in str(error)
        reason = "it holds pickled objects, which can run code; save plain arrays instead" if pickled else error
        raise InputError(f"cannot read {path}: {reason}") from None
