"""Measures a session, for the command line and the benchmark. It is not part of the public interface."""

from collections.abc import Callable, Mapping
from typing import Any

from vkinfer.onnx.declarations import DeclaredType
from vkinfer.runtime import tuner
from vkinfer.runtime.profile import KernelTime, segments, time_kernels
from vkinfer.session import InferenceSession


def declared_inputs(session: InferenceSession) -> dict[str, DeclaredType]:
    """Return the types of the inputs that need a feed."""
    return dict(session._inputs)


def resident_run(session: InferenceSession, feeds: Mapping[str, Any]) -> Callable[[], None]:
    """Return a function that runs the model once on these feeds, and waits, with no transfer in or out."""
    function = session._traced
    device = function.engine.device
    recordings = [device.record(part.commands()) for part in segments(function, *session._bind(None, feeds))]

    def run() -> None:
        with function.engine.lock:
            for recording in recordings:
                recording.run()

    return run


def profile(session: InferenceSession, feeds: Mapping[str, Any], runs: int = 9) -> list[KernelTime]:
    """Time each kernel that these feeds run."""
    return time_kernels(session._traced, *session._bind(None, feeds), runs)


def forget_tuning(session: InferenceSession) -> None:
    """Make a session that has not run yet plan with the defaults, whatever was remembered."""
    session._traced.engine.winners.start_afresh()


def tune(session: InferenceSession, feeds: Mapping[str, Any], candidates: int | None = None) -> tuner.Tuning:
    """Tune the kernels that these feeds run."""
    return tuner.tune(session._traced, *session._bind(None, feeds), candidates or tuner.CANDIDATES)
