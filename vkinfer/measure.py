"""Measures a session, for the command line and the benchmark. It is not part of the public interface."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from vkinfer.core.dtypes import Array
from vkinfer.onnx.calls import Call, regroup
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


def _cut_short(session: InferenceSession, feeds: Mapping[str, Any], outputs: Sequence[str]) -> tuple[list[Array], Call]:
    arrays, call = session._bind(None, feeds)
    return arrays, call._replace(outputs=tuple(outputs) or call.outputs)


def run_to(session: InferenceSession, feeds: Mapping[str, Any], outputs: Sequence[str]) -> list[Any]:
    """Run the model as far as these results of its nodes, and return them."""
    return regroup(*session._traced(*_cut_short(session, feeds, outputs)))


def profile(
    session: InferenceSession, feeds: Mapping[str, Any], runs: int = 9, outputs: Sequence[str] = ()
) -> list[KernelTime]:
    """Time each kernel that these feeds run, as far as `outputs` if there are any."""
    return time_kernels(session._traced, *_cut_short(session, feeds, outputs), runs)


def forget_tuning(session: InferenceSession) -> None:
    """Make a session that has not run yet plan with the defaults, whatever was remembered."""
    session._traced.engine.winners.start_afresh()


def tune(session: InferenceSession, feeds: Mapping[str, Any], candidates: int | None = None) -> tuner.Tuning:
    """Tune the kernels that these feeds run."""
    return tuner.tune(session._traced, *session._bind(None, feeds), candidates or tuner.CANDIDATES)


def weight_bytes(session: InferenceSession) -> int:
    """Return how many bytes of constants the session has put on the device."""
    return session._traced.engine.weights.uploaded_bytes
