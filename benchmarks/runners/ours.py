"""vkinfer."""

import vkinfer
from benchmarks.cases import Case
from benchmarks.runners import Loaded, Precision


def check() -> str:
    return f"vkinfer {vkinfer.__version__}"


def load(case: Case, *, precision: Precision) -> Loaded:
    session = vkinfer.InferenceSession(case.file("model.onnx"), precision=precision)
    return Loaded(session.device.name, lambda feeds: session.run(None, feeds)[0], session.runner.without_transfers)
