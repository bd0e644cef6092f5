"""The steps from a primitive to a dispatch.

A planner lays out a primitive's operands and emits tasks. The compiler fuses elementwise tasks into the task
before them, which gives a job. A job's kernel turns it into one launch.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeVar

from vkinfer.core.primitive import Primitive

if TYPE_CHECKING:
    from collections.abc import Hashable, Mapping, Sequence

    from vkinfer.core.dtypes import DType
    from vkinfer.core.graph import Value
    from vkinfer.core.traits import Traits
    from vkinfer.kernels.base.storage import Storage, View


class Tuned(Protocol):
    """Options by problem. A dictionary will do."""

    def get(self, problem: Hashable, /) -> Any:
        """Return the option to take, or None to leave the choice to the kernel."""


@dataclass(frozen=True)
class Widened:
    """The model's nodes at which float16 precision has overflowed."""

    stored: frozenset[str] = frozenset()
    """Their results stay in float32."""
    computed: frozenset[str] = frozenset()
    """Their operands and their arithmetic do too."""
    everything: bool = False
    """Whether float16 has been given up."""

    def __or__(self, other: Widened) -> Widened:
        return Widened(self.stored | other.stored, self.computed | other.computed, self.everything or other.everything)


@dataclass(frozen=True)
class Target:
    """What a graph is compiled for."""

    traits: Traits
    half: bool = False
    """Whether float32 tensors may be stored, and multiplied, as float16."""
    fuse: bool = True
    tuned: Tuned = field(default_factory=dict[object, Any])
    """Choices that replace a kernel's own, by problem."""
    widened: Widened = Widened()


class Scalar(NamedTuple):
    """An operand of an elementwise task that travels in the parameters. `bits` is its wide form."""

    bits: int


class Binding(NamedTuple):
    """The bytes of a storage that a launch may touch."""

    storage: Storage
    start: int
    stop: int


class TuningChoice(NamedTuple):
    """A problem that `Target.tuned` may have an option for, and the option that was taken."""

    problem: Hashable
    option: Hashable


class Cost(NamedTuple):
    """What a launch does, for errors, profiles and pacing. `origins` names the model's nodes. The counts may vary."""

    name: str
    origins: tuple[str, ...]
    flops: int
    nbytes: int
    choice: TuningChoice | None = None


@dataclass(frozen=True)
class Launch:
    """One dispatch. It writes its first binding, and may read all."""

    shader: str
    constants: Mapping[str, int]
    params: Mapping[str, int | float | Sequence[int]]
    bindings: tuple[Binding, ...]
    grid: tuple[int, int, int]
    cost: Cost

    @property
    def may_overflow(self) -> bool:
        """Whether it turns float32 into float16, and so needs an overflow record after its other bindings."""
        return "OPTIONAL_BINDING" in self.constants


class Kernel:
    """A shader with all its choices made. Subclasses are frozen dataclasses."""

    @property
    def has_epilogue(self) -> bool:
        """Whether the shader can run a float program on its results."""
        return False

    @property
    def reads_output(self) -> bool:
        """Whether it changes what earlier tasks wrote to its output, so that nothing else may live there."""
        return False

    @property
    def narrow_inputs(self) -> bool:
        """Whether its inputs should be stored as float16 where the target allows."""
        return False

    @property
    def exact_inputs(self) -> bool:
        """Whether its float32 inputs must be stored as such in any precision."""
        return False

    @property
    def narrow_output(self) -> Literal["always", "never", "like inputs"]:
        """When its output should be stored as float16 where the target allows."""
        return "like inputs"

    @property
    def choice(self) -> TuningChoice | None:
        """The choice that its time counts towards, if it can be tuned."""
        return None

    @abstractmethod
    def launch(self, job: Job, traits: Traits) -> Launch:
        """Describe the dispatch."""


class ElementwiseOp(NamedTuple):
    """One elementwise function. `dtype` is that of its operands, and `result` that of its value."""

    function: str
    dtype: DType
    result: DType


@dataclass(eq=False, slots=True)
class Task:
    """A kernel, or an elementwise step, with its operands. The views of a step all have the same size."""

    work: Kernel | ElementwiseOp
    inputs: tuple[View | Scalar, ...]
    output: View
    origin: str
    views: list[View] = field(init=False)
    """The inputs that lie in memory."""

    def __post_init__(self) -> None:
        self.views = [item for item in self.inputs if not isinstance(item, Scalar)]


@dataclass(frozen=True, eq=False)
class Job:
    """A kernel, the elementwise steps fused after it, and the output of the last of them."""

    kernel: Kernel
    inputs: tuple[View, ...]
    """The kernel's own."""
    result: Storage | None
    """What the steps call the kernel's result."""
    steps: tuple[Task, ...]
    operands: tuple[View, ...]
    """What the steps read from memory."""
    output: View
    origins: tuple[str, ...]


Option = TypeVar("Option")


class Builder(Protocol):
    """What a planner may ask of the compiler."""

    target: Target

    def view(self, value: Value) -> View:
        """Return where an operand lies, with any strides. `value` may be any constant, such as repacked weights."""

    def choose(self, kind: Hashable, best: Callable[[], Option], usable: Callable[[Option], bool]) -> Option:
        """Make a choice that depends on sizes and selects a pipeline: `best()`, or one that was made for other sizes.

        `kind` and `usable` must between them rule out any earlier choice that cannot do the work.
        """

    def temporary(self, dtype: DType, shape: Sequence[int], order: Sequence[int] | None = None) -> View:
        """Return new storage whose axes lie in `order`, by default row-major."""

    def fault_record(self, name: str) -> View:
        """Return an input to which one task reports a stray index. The error calls the index `name`."""

    def copy(self, source: View | Scalar, target: View) -> None:
        """Copy between views of one shape."""

    def dense(self, view: View) -> View:
        """Return a row-major view of the same elements, copying them if they lie otherwise."""

    def aligned(self, view: View, width: int) -> View:
        """Return a view whose last axis can be loaded `width` elements at a time, copying if it lies otherwise."""

    def emit(self, work: Kernel | ElementwiseOp, inputs: Sequence[View | Scalar], output: View) -> View:
        """Add a task, and return `output`. Tasks that touch the same storage run in the order they were added."""


P = TypeVar("P", bound=Primitive)

PLANNERS: dict[type[Primitive], Callable[[Any, Value, Builder], View]] = {}


def planner(primitive: type[P]) -> Callable[[Callable[[P, Value, Builder], View]], Callable[[P, Value, Builder], View]]:
    """Register the function that computes a primitive's value and returns where it lies."""

    def register(function: Callable[[P, Value, Builder], View]) -> Callable[[P, Value, Builder], View]:
        PLANNERS[primitive] = function
        return function

    return register
