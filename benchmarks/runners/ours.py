"""vkinfer."""

from collections.abc import Callable
from functools import partial

import vkinfer
from benchmarks.cases import Case, Feeds
from benchmarks.runners import Loaded, Precision


def check() -> str:
    return f"vkinfer {vkinfer.__version__}"


def load(case: Case, *, precision: Precision) -> Loaded:
    session = vkinfer.InferenceSession(case.file("model.onnx"), precision=precision)
    return Loaded(session.device.name, lambda feeds: session.run(None, feeds)[0], partial(_resident, session))


def _resident(session: "vkinfer.InferenceSession", feeds: Feeds) -> Callable[[], None]:
    # Imported late, so that a first result starts as a user's program does: with `import vkinfer` alone.
    from vkinfer.measure import resident_run

    return resident_run(session, feeds)
