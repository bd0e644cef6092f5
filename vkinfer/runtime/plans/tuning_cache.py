"""The options that tuning chose for a device, kept in the cache directory."""

import functools
import hashlib
import json
from collections.abc import Hashable, Mapping

from vkinfer.core.traits import Traits
from vkinfer.gpu.shaders.disk_cache import CacheFile
from vkinfer.gpu.shaders.manifest import load_shader, shader_names
from vkinfer.kernels.base.costs import fitted
from vkinfer.kernels.matmul import gemv
from vkinfer.kernels.search_space import options

MAX_ENTRIES = 4096
_DEFAULT = ""
"""The entry of a problem that was tuned, and for which nothing beat the kernel's own choice."""


@functools.cache
def shaders_digest() -> str:
    """Differs between any two versions of the shaders that can be tuned."""
    names = sorted(name for name in shader_names() if name.partition(".")[0] in {*fitted(), gemv.SHADER})
    return hashlib.sha256(b"".join(load_shader(name).code for name in names)).hexdigest()


class TuningCache:
    """Implements `kernels.task.Tuned`. `identity` tells devices and drivers apart.

    Problems and options are stored as their `repr`, and an entry counts only if it names an option that fits today.
    So no file, however old, can make a kernel take an option that it would not have offered.
    """

    def __init__(self, identity: bytes, traits: Traits) -> None:
        self._file = CacheFile("tuning", identity)
        self._traits = traits
        self._entries = self._read()
        self._found: dict[Hashable, Hashable] = {}

    def get(self, problem: Hashable, /) -> Hashable:
        """Return the problem's winner, or None."""
        if problem not in self._found:
            entry = self._entries and self._entries.get(repr(problem))
            if not entry:
                return None
            fitting = options(problem, self._traits)
            self._found[problem] = next((option for option in fitting if repr(option) == entry), None)
        return self._found[problem]

    def settled(self, problem: Hashable) -> bool:
        """Tell whether the problem has been tuned, with a result that still holds."""
        return self._entries.get(repr(problem)) == _DEFAULT or self.get(problem) is not None

    def start_afresh(self) -> None:
        """Ignore what was read. The file keeps each entry until a new result replaces it."""
        self._entries, self._found = {}, {}

    def remember(self, results: Mapping[Hashable, Hashable]) -> None:
        """Record each problem's winner, or None, beside whatever other processes have recorded meanwhile."""
        new = {repr(problem): _DEFAULT if option is None else repr(option) for problem, option in results.items()}
        self._entries |= new
        self._found.clear()
        older = [entry for entry in self._read().items() if entry[0] not in new]
        entries = dict([*older, *new.items()][-MAX_ENTRIES:])
        self._file.write(json.dumps({"shaders": shaders_digest(), "entries": entries}).encode())

    def _read(self) -> dict[str, str]:
        try:
            stored = json.loads(self._file.read())
            return dict(stored["entries"]) if stored["shaders"] == shaders_digest() else {}
        except (ValueError, KeyError, TypeError):
            return {}
