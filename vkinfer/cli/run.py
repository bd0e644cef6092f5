"""`vkinfer run`: run a model once on arrays or images, and summarise its outputs."""

import argparse
import zipfile
from pathlib import Path

import numpy as np

from vkinfer.cli.feeds import read_feeds
from vkinfer.cli.options import add_model_arguments, open_runner
from vkinfer.cli.outputs import flatten
from vkinfer.core.dtypes import Array
from vkinfer.core.errors import InputError
from vkinfer.core.text import decode_text, printable

VALUES_SHOWN = 10
ROWS_RANKED = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, makes_up_inputs=False)
    parser.add_argument("--labels", type=Path, metavar="FILE", help="class names, one a line: show the best classes")
    parser.add_argument("--top", type=int, default=5, metavar="K", help="how many classes to show (default: 5)")
    parser.add_argument("--output", type=Path, metavar="FILE.npz", help="save the outputs under their names")


def run(args: argparse.Namespace) -> int:
    if args.top < 1:
        raise InputError(f"--top must be at least 1, not {args.top}")
    if args.output and args.output.suffix.lower() != ".npz":
        raise InputError(f"--output must name a .npz file, not {args.output}")
    if args.output and not args.output.parent.is_dir():
        raise InputError(f"cannot write {args.output}: there is no folder {args.output.parent}")
    labels = read_labels(args.labels) if args.labels else None

    runner = open_runner(args)
    results = runner.run(None, read_feeds(args.inputs, runner.describe_inputs(), args.normalize))
    outputs: dict[str, Array] = {}
    print(f"Ran on {runner.device.name} in {args.precision}")
    for declared, result in zip(runner.describe_outputs(), results, strict=True):
        for name, value in flatten(declared.name, result):
            if value is None:
                print(f"{printable(name)}: nothing")
                continue
            outputs[name] = _in_plain_dtype(value)
            print(f"{printable(name)}: {value.dtype} {list(value.shape)}  {_summary(outputs[name])}")
    if args.output:
        _save(args.output, outputs)
    if labels:
        _print_best_classes(outputs, labels, args.top)
    return 0


def read_labels(path: Path) -> list[str]:
    try:
        text = decode_text(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read the labels {path}: {error.strerror}") from None
    except UnicodeError as error:
        raise InputError(f"the labels {path} are not UTF-8 text: {error}") from None
    if not text.strip():
        raise InputError(f"the labels {path} are empty")
    # A blank line within the file is a class with no name: dropping it would shift all that follow.
    return [line.strip() for line in text.rstrip().split("\n")]


def _in_plain_dtype(array: Array) -> Array:
    """Convert strings and the types that NumPy lacks, such as bfloat16, to a dtype that a .npy file can hold."""
    if array.dtype == object:
        return array.astype(str)
    return array.astype(np.float32) if array.dtype.type.__module__ == "ml_dtypes" else array


def _summary(array: Array) -> str:
    if array.size <= VALUES_SHOWN or array.dtype.kind not in "biuf":
        shown = [
            f"{value:.5g}" if isinstance(value, float) else repr(value) for value in array.flat[:VALUES_SHOWN].tolist()
        ]
        return " ".join(shown) + (" ..." if array.size > VALUES_SHOWN else "")
    finite = array[np.isfinite(array)].astype(np.float64)
    parts = [f"min {finite.min():.5g}, mean {finite.mean():.5g}, max {finite.max():.5g}"] if finite.size else []
    if finite.size < array.size:
        parts.append(f"{array.size - finite.size} NaN or infinite")
    return ", ".join(parts)


def _print_best_classes(outputs: dict[str, Array], labels: list[str], top: int) -> None:
    scored = {name: array for name, array in outputs.items() if _has_class_axis(array, len(labels))}
    if not scored:
        shapes = ", ".join(f'"{name}" {list(array.shape)}' for name, array in outputs.items())
        raise InputError(f"there are {len(labels)} labels, but no output has that many classes: {shapes}")
    for name, array in scored.items():
        rows = array.reshape(-1, len(labels)).astype(np.float64)
        for number, scores in enumerate(rows[:ROWS_RANKED]):
            print(f"\nBest classes of {printable(name)}" + (f", row {number}" if len(rows) > 1 else ""))
            for index in np.argsort(-scores, kind="stable")[:top]:
                print(f"{scores[index]:10.4f}  {index:5}  {labels[index]}")
        if len(rows) > ROWS_RANKED:
            print(f"\n{len(rows) - ROWS_RANKED} more rows are not shown; --output saves them all")


def _has_class_axis(array: Array, classes: int) -> bool:
    """Tell whether the last axis has `classes` entries, ignoring the 1x1 that a convolutional head leaves."""
    sizes = [size for size in array.shape if size != 1] or [1]
    return array.dtype.kind in "iuf" and sizes[-1] == classes


def _save(path: Path, outputs: dict[str, Array]) -> None:
    # np.savez takes names as keywords, so it would fail on an output that is called "file".
    try:
        with zipfile.ZipFile(path, "w") as archive:
            for name, array in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
