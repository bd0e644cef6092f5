"""The methods that a session has for onnxruntime's sake."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from concurrent.futures import Future
from copy import copy
from typing import TYPE_CHECKING, Any

from vkinfer.core.errors import InputError, KindError
from vkinfer.dropin import model
from vkinfer.dropin.binding import IOBinding
from vkinfer.dropin.options import RunOptions, SessionOptions
from vkinfer.dropin.profiler import Profiler
from vkinfer.dropin.providers import VULKAN, ProviderOptions, Providers, requested_device
from vkinfer.dropin.values import OrtValue

if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Sequence

    from onnx import ModelProto

    from vkinfer.gpu import DeviceInfo
    from vkinfer.onnx.declarations import NodeArg
    from vkinfer.runtime.profile import KernelTime

_KEYWORDS_WITHOUT_EFFECT = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}


class OnnxRuntimeMethods(ABC):
    """Written in terms of the session's own methods."""

    def __init__(self, options: SessionOptions | None, keywords: Collection[str]) -> None:
        if not isinstance(options, SessionOptions | None):
            kind = f"{type(options).__module__}.{type(options).__name__}".removeprefix("builtins.")
            raise KindError(f"sess_options must be vkinfer.SessionOptions, not {kind}")
        # onnxruntime ignores what it does not know, so working programs have misspelt keywords.
        if unknown := sorted(set(keywords) - _KEYWORDS_WITHOUT_EFFECT):
            warnings.warn(f"InferenceSession ignores the unknown arguments {', '.join(unknown)}", stacklevel=3)
        self._options = copy(options) if options else SessionOptions()
        self._profiler = Profiler(self._options.profile_file_prefix) if self._options.enable_profiling else None
        self._profiling_start_ns = self._profiler.start_ns if self._profiler else 0

    def _adapt(self, proto: ModelProto) -> ModelProto:
        """Note what the model says of itself, and apply the options to it."""
        self._metadata = model.metadata_of(proto)
        self._ir_version = proto.ir_version
        return model.adapted(proto, self._options)

    @property
    @abstractmethod
    def device(self) -> DeviceInfo: ...

    @abstractmethod
    def get_inputs(self) -> list[NodeArg]: ...

    @abstractmethod
    def get_outputs(self) -> list[NodeArg]: ...

    @abstractmethod
    def get_overridable_initializers(self) -> list[NodeArg]: ...

    @abstractmethod
    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
        *,
        as_tensors: bool = False,
    ) -> list[Any]: ...

    @abstractmethod
    def _submit(
        self,
        future: Future[list[Any]],
        output_names: Sequence[str] | None,
        feeds: Mapping[str, Any],
        options: RunOptions | None,
        *,
        wait: bool,
    ) -> Future[list[Any]]: ...

    @abstractmethod
    def _move_to(self, index: int) -> None: ...

    @abstractmethod
    def _synchronize(self) -> None: ...

    @abstractmethod
    def _latest_kernels(self) -> Sequence[KernelTime]: ...

    def get_modelmeta(self) -> model.ModelMetadata:
        return self._metadata

    def get_session_options(self) -> SessionOptions:
        """Return the options as they were when the session was made."""
        return copy(self._options)

    def get_providers(self) -> list[str]:
        """Whichever providers were asked for, the Vulkan device runs the model."""
        return [VULKAN]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {VULKAN: {"device_id": str(self.device.index)}}

    def set_providers(self, providers: Providers = None, provider_options: ProviderOptions = None) -> None:
        """Move the session if a `device_id` names another device."""
        index = requested_device(providers, provider_options)
        if index is not None and index != self.device.index:
            self._move_to(index)

    def disable_fallback(self) -> None:  # noqa: B027
        """No effect: there is no other provider to fall back on."""

    enable_fallback = disable_fallback

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """As `run`, with the results as values on the host."""
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """As `submit`, but call `callback(results, user_data, "")`, or `callback([], user_data, message)`."""
        if not callable(callback):
            raise KindError(f"callback must be a function, not {callback!r}")
        needed = [entry.name for entry in self.get_inputs() if not entry.type.startswith("optional")]
        if missing := [name for name in needed if not (isinstance(input_feed, Mapping) and name in input_feed)]:
            raise InputError(f"no feed for {missing}; the model takes {needed}")

        def report(future: Future[list[Any]]) -> None:
            error = future.exception()
            callback([] if error else future.result(), user_data, (str(error) or repr(error)) if error else "")

        future: Future[list[Any]] = Future()
        future.add_done_callback(report)
        self._submit(future, output_names, input_feed, run_options, wait=True)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if not isinstance(iobinding, IOBinding) or iobinding._session is not self:
            raise InputError("run_with_iobinding needs a binding from this session's io_binding()")
        iobinding._run(run_options)

    def get_profiling_start_time_ns(self) -> int:
        return self._profiling_start_ns

    def end_profiling(self) -> str:
        """Write the profile and return its file's name, or "" if the session is not profiling."""
        if self._profiler is None:
            return ""
        path = self._profiler.save(self._latest_kernels())
        self._profiler = None
        return path
