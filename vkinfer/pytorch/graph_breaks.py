"""Reports the code that PyTorch runs on the CPU because it could not capture it.

A backend is called only for what was captured, and Dynamo has no hook for the rest. So its function that compiles a
frame is wrapped. Frames of other backends pass through untouched.
"""

import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from traceback import FrameSummary
from types import CodeType
from typing import Any

from torch._dynamo import convert_frame, eval_frame, external_utils
from torch._dynamo.exc import Unsupported, UserError
from torch._dynamo.utils import graph_break_reasons

from vkinfer.core.errors import PerformanceWarning, UnsupportedError


def watch_frames_of(backend: Callable[..., Any]) -> None:
    """Warn of each graph break and each skipped frame that is compiled for `backend`."""
    compile_frame = convert_frame._compile
    signature = inspect.signature(compile_frame)

    @functools.wraps(compile_frame)
    def watched(*arguments: Any, **keywords: Any) -> Any:
        given = signature.bind(*arguments, **keywords).arguments
        if given["one_graph"] or not _wraps(given["compiler_fn"], backend):
            return compile_frame(*arguments, **keywords)
        earlier = len(graph_break_reasons)
        try:
            result = compile_frame(*arguments, **keywords)
        except (Unsupported, UserError) as error:
            _report_skip(given["code"], error)
            raise
        for reason in graph_break_reasons[earlier:][-1:]:
            _warn(f"broke the graph{_place(reason.user_stack)}", reason.reason)
        return result

    convert_frame._compile = watched


def separate_entry_of(backend: Callable[..., Any]) -> None:
    """Give `backend` its own copy of the function through which all of torch.nn's own modules enter Dynamo.

    Dynamo remembers a skip by the function's code, for all backends. So after another backend had skipped an LSTM,
    this one's modules would run on the CPU, with no word.
    """
    shared = external_utils.wrap_inline(abs).__code__
    own, decorate = shared.replace(), eval_frame.OptimizeContext.__call__

    def separated(context: Any, function: Any) -> Any:
        compiled = decorate(context, function)
        entry: Any = getattr(compiled, "_torchdynamo_orig_callable", None)
        if getattr(entry, "__code__", None) is shared and _wraps(context.callback, backend):
            entry.__code__ = own
        return compiled

    eval_frame.OptimizeContext.__call__ = separated


def _wraps(compiler: Any, backend: Callable[..., Any]) -> bool:
    while compiler is not None and compiler is not backend:
        compiler = getattr(compiler, "compiler_fn", None) or getattr(compiler, "_torchdynamo_orig_backend", None)
    return compiler is backend


def _report_skip(code: CodeType, error: Any) -> None:
    """All of torch.nn's own modules enter through one function. Were it skipped, later ones would be, with no word."""
    place = _place(error.real_stack)
    if code.co_filename == external_utils.__file__:
        raise UnsupportedError(f"torch.compile cannot capture this module{place}: {_first_line(str(error))}") from None
    _warn(f"skipped the function {code.co_name!r}{place}", str(error))


def _warn(what: str, cause: str) -> None:
    warnings.warn(
        f"torch.compile {what}, and PyTorch runs what it could not capture on the CPU. "
        f"fullgraph=True makes that an error. The cause: {_first_line(cause)}",
        PerformanceWarning,
        stacklevel=2,
    )


def _place(stack: Sequence[FrameSummary] | None) -> str:
    frames = [frame for frame in stack or () if frame.filename != external_utils.__file__]
    return f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0]
