"""The node tests of the installed onnx package, and the list of those that are known to fail."""

import functools
import os
import pickle
import warnings
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import platformdirs
from onnx import numpy_helper

KNOWN_FAILURES = Path(__file__).with_name("known_failures.txt")


@dataclass(frozen=True)
class NodeCase:
    """A serialised model, with pairs of inputs and expected outputs."""

    name: str
    model: bytes
    data_sets: list
    rtol: float
    atol: float

    def check(self, run):
        """Judge `run(model, feeds)` by the comparison of ONNX's own runner, at the case's own tolerance."""
        from onnx.backend.test.runner import Runner

        model = onnx.load_model_from_string(self.model)
        for inputs, expected in self.data_sets:
            feeds = {info.name: array for info, array in zip(model.graph.input, inputs, strict=False)}
            outputs = run(model, feeds)
            assert len(outputs) == len(expected)
            for got, want in zip(outputs, expected, strict=True):
                # The runner would compare a sequence's tensors row by row, and miss a difference in length.
                assert isinstance(got, list) == isinstance(want, list)
                pair = (want, got) if isinstance(want, list) else ([want], [got])
                Runner.assert_similar_outputs(*pair, rtol=self.rtol, atol=self.atol)


@functools.cache
def node_cases():
    """Return every case by name. Generating them takes many seconds, so they are kept in the user's cache."""
    versions = "-".join(f"{package.__name__}{package.__version__}" for package in (onnx, np, ml_dtypes))
    cache = platformdirs.user_cache_path("vkinfer-tests") / f"nodes-{versions}.pickle"
    try:
        rows = pickle.loads(cache.read_bytes())
    except (OSError, EOFError, pickle.UnpicklingError):
        rows = _generate()
        _store(cache, pickle.dumps(rows))
    return {row[0]: NodeCase(*row) for row in rows}


def _store(path, contents):
    partial = path.with_suffix(f".{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(contents)
        partial.replace(path)
    except OSError as error:
        warnings.warn(f"cannot keep ONNX's node tests in {path}: {error}", stacklevel=2)


def _generate():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
    rows = []
    for case in sorted(cases, key=lambda case: case.name):
        model, data_sets = read_case(case)
        rows.append((case.name.removeprefix("test_"), model.SerializeToString(), data_sets, case.rtol, case.atol))
    return rows


def read_case(case):
    """Return the model and data sets of one of ONNX's cases, which is either generated or shipped as files."""
    if case.model is not None:
        return case.model, [(_arrays(inputs), _arrays(outputs)) for inputs, outputs in case.data_sets]
    model = onnx.load(Path(case.model_dir, "model.onnx"))
    return model, [_read_data_set(model, path) for path in sorted(Path(case.model_dir).glob("test_data_set*"))]


def _arrays(item):
    if isinstance(item, list | tuple):
        return [_arrays(element) for element in item]
    if isinstance(item, onnx.TensorProto):
        return numpy_helper.to_array(item)
    return None if item is None else np.asarray(item)


def _read_data_set(model, directory):
    readers = {
        "tensor_type": (onnx.TensorProto, numpy_helper.to_array),
        "sequence_type": (onnx.SequenceProto, numpy_helper.to_list),
        "optional_type": (onnx.OptionalProto, numpy_helper.to_optional),
    }

    def read(prefix, infos):
        for index in range(len(list(directory.glob(f"{prefix}_*.pb")))):
            message, convert = readers[infos[index].type.WhichOneof("value")]
            yield convert(message.FromString((directory / f"{prefix}_{index}.pb").read_bytes()))

    return list(read("input", model.graph.input)), list(read("output", model.graph.output))


@functools.cache
def known_failures():
    entries = {}
    for line in KNOWN_FAILURES.read_text(encoding="utf-8").splitlines():
        if line.strip() and not line.startswith("#"):
            name, where, reason = (field.strip() for field in line.split("|", 2))
            entries.setdefault(name, []).append((where.lower(), reason))
    return entries


def known_failure(name, device_name=None):
    """Return why a case fails on the named device, or on the reference, or None if it must pass."""
    for where, reason in known_failures().get(name, ()):
        if device_name is None:
            applies = where in ("all", "reference")
        else:
            applies = where in ("all", "device") or where in device_name.lower()
        if applies:
            return reason
    return None
