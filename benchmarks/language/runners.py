"""The table of runners. Each names a module here with `check()` and `load(model, folder, **options)`."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from benchmarks.cases import Array
from benchmarks.runners import RUNNERS as PEERS
from benchmarks.runners import Runner


class Chosen(NamedTuple):
    """A token on the host, and at least for the last one a way to fetch its logits."""

    token: int
    logits: Callable[[], Array] | None


class Loaded(Protocol):
    def generate(self, prompt: Sequence[int], count: int) -> Iterator[Chosen]:
        """Yield the tokens that follow."""

    def facts(self) -> dict[str, float]:
        """Return what else there is to say of the model, once it has run."""


def _ours(title: str, **options: object) -> Runner:
    return Runner(f"vkinfer {title}", "vkinfer", "float16", "ours", ("vkinfer",), (options,))


def _webgpu(title: str, *, capture: bool) -> Runner:
    like = PEERS["webgpu-f16"]
    options = ({"capture": capture},)
    return Runner(title, "vulkan", "float16", "webgpu", like.packages, options, environment=like.environment)


RUNNERS = {
    "vkinfer-f16": _ours("f16"),
    "vkinfer-int4": _ours("4-bit", variant="int4"),
    "vkinfer-top-p": _ours("f16, top-p 0.9", top_p=0.9),
    "vkinfer-session": _ours("f16, a loop over `session.run`", own_loop=True),
    "webgpu": _webgpu("ORT WebGPU f16", capture=False),
    "webgpu-graph": _webgpu("ORT WebGPU graph capture f16", capture=True),
    "torch-graph": Runner("PyTorch CUDA graph f16", "cuda", "float16", "pytorch", ("torch",)),
}
GROUPS = {"ours": [name for name in RUNNERS if name.startswith("vkinfer")], "all": list(RUNNERS)}
