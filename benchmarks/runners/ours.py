"""vkinfer."""

from functools import partial

import vkinfer
from benchmarks.cases import Case
from benchmarks.runners import Loaded, Precision
from vkinfer.measure import resident_run


def check() -> str:
    return f"vkinfer {vkinfer.__version__}"


def load(case: Case, *, precision: Precision) -> Loaded:
    session = vkinfer.InferenceSession(case.file("model.onnx"), precision=precision)
    return Loaded(session.device.name, lambda feeds: session.run(None, feeds)[0], partial(resident_run, session))
