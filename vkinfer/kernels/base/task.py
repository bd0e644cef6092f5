"""The types through which a primitive becomes a launch.

1. A planner, registered with `@planner`, chooses a primitive's memory layout and emits tasks through a `Builder`.
2. A `Task` is one kernel, or one elementwise op, with the views that it reads and writes.
3. The compiler fuses elementwise tasks into the task that produces their input. The result is a `Job`.
4. The job's `Kernel` encodes it as a `Launch`: a shader, its constants and parameters, its bindings and a grid.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeVar

from vkinfer.core.primitive import Primitive
from vkinfer.kernels.base.storage import Storage, View

if TYPE_CHECKING:
    from collections.abc import Hashable, Mapping, Sequence

    from vkinfer.core.dtypes import DType
    from vkinfer.core.graph import Value
    from vkinfer.core.traits import Traits
    from vkinfer.ops.convolution import Window


class TunedConfigs(Protocol):
    """Autotuned kernel configurations, by problem. A dictionary satisfies this protocol."""

    def get(self, problem: Hashable, /) -> Any:
        """Return the configuration to use, or None to leave the choice to the kernel's heuristic.

        The problem is a dataclass, and its sizes may be symbolic. The result was then tuned for sizes near their hints,
        so a planner must treat it as it does a choice for `hinted(problem)`, and make it suit the other sizes too.
        """


@dataclass(frozen=True)
class Float32Fallback:
    """The model's nodes that must use float32, because they have overflowed in float16 precision."""

    stored: frozenset[str] = frozenset()
    """Nodes whose results are stored as float32."""
    computed: frozenset[str] = frozenset()
    """Nodes whose operands and arithmetic are float32 as well."""
    everything: bool = False
    """Whether the whole model falls back to float32."""

    def __or__(self, other: Float32Fallback) -> Float32Fallback:
        return Float32Fallback(
            self.stored | other.stored, self.computed | other.computed, self.everything or other.everything
        )


@dataclass(frozen=True)
class Target:
    """What a graph is compiled for."""

    traits: Traits
    half: bool = False
    """Whether float32 tensors may be stored, and multiplied, as float16."""
    fuse: bool = True
    tuned: TunedConfigs = field(default_factory=dict[object, Any])
    """Autotuned configurations, which take precedence over the kernels' heuristics."""
    fallback: Float32Fallback = Float32Fallback()


class Scalar(NamedTuple):
    """An elementwise operand that is passed in the launch's parameters, and so needs no buffer.

    `bits` is a wide value, as common/wide.glsl defines it.
    """

    bits: int


class Binding(NamedTuple):
    """The bytes of a storage that a launch may touch."""

    storage: Storage
    start: int
    stop: int


class TuningChoice(NamedTuple):
    """A problem that can be autotuned, which is the key in `Target.tuned`, and the configuration chosen for it."""

    problem: Hashable
    option: Hashable


class Cost(NamedTuple):
    """Describes a launch for error messages, profiles and the splitting of submissions.

    `origins` names the model's nodes that it computes. `flops` and `nbytes` are for one repeat, and may be symbolic.
    """

    name: str
    origins: tuple[str, ...]
    flops: int
    nbytes: int
    choice: TuningChoice | None = None
    repeats: int = 1
    """How often the launch runs, with a barrier between. It may be symbolic, and zero.

    Every repeat has the same parameters, so a kernel must count them itself, in its output.
    """


@dataclass(frozen=True)
class Launch:
    """An encoded job: one dispatch, with storages in place of buffers. It writes only its first binding."""

    shader: str
    constants: Mapping[str, int]
    params: Mapping[str, int | float | Sequence[int]]
    bindings: tuple[Binding, ...]
    grid: tuple[int, int, int]
    cost: Cost

    @property
    def may_overflow(self) -> bool:
        """Whether it converts float32 to float16, and so needs an overflow record after its other bindings."""
        return "OPTIONAL_BINDING" in self.constants


class Kernel:
    """A shader and its configuration. Subclasses are frozen dataclasses, whose properties guide the compiler."""

    @property
    def has_epilogue(self) -> bool:
        """Whether float elementwise ops can be fused after it, to run on its results before they are stored."""
        return False

    @property
    def reads_output(self) -> bool:
        """Whether it rearranges what earlier tasks wrote to its output, so that no other tensor may be stored there."""
        return False

    @property
    def narrow_inputs(self) -> bool:
        """Whether its inputs should be stored as float16 where the target allows."""
        return False

    @property
    def exact_inputs(self) -> bool:
        """Whether its float32 inputs must be stored as float32, even in float16 precision."""
        return False

    @property
    def narrow_output(self) -> Literal["always", "never", "like inputs"]:
        """When its output should be stored as float16 where the target allows."""
        return "like inputs"

    @property
    def is_plain_product(self) -> bool:
        """Whether it is the whole product of two matrices of floats, with a fixed K."""
        return False

    @property
    def stem(self) -> Window | None:
        """Its window, if it is a convolution that gathers an input of few channels one element at a time."""
        return None

    @property
    def choice(self) -> TuningChoice | None:
        """The tuning choice to which autotuning attributes this kernel's time, or None if it has none."""
        return None

    def absorb(self, producer: Job, job: Job, traits: Traits) -> Job | None:
        """Return a job that does the work of both this kernel's `job` and `producer`, or None if there is none.

        `producer` writes all of the job's first input, in the order in which the job reads it.
        """
        return None

    @abstractmethod
    def launch(self, job: Job, traits: Traits) -> Launch:
        """Encode a job of this kernel, usually with an `Encoder`."""


class ElementwiseOp(NamedTuple):
    """One elementwise function. `dtype` is that of its operands, and `result` that of its result."""

    function: str
    dtype: DType
    result: DType


@dataclass(eq=False, slots=True)
class Task:
    """One kernel or elementwise op, with its operands. The views of an elementwise op all have the same size."""

    work: Kernel | ElementwiseOp
    inputs: tuple[View | Scalar, ...]
    output: View
    origin: str
    views: list[View] = field(init=False)
    """The inputs that lie in memory."""

    def __post_init__(self) -> None:
        self.views = [item for item in self.inputs if not isinstance(item, Scalar)]

    def with_views(self, new: Mapping[View, View]) -> Task:
        """Return the task with other views in place of those that `new` has."""
        inputs = tuple(x if isinstance(x, Scalar) else new.get(x, x) for x in self.inputs)
        return replace(self, inputs=inputs, output=new.get(self.output, self.output))


class Prologue(NamedTuple):
    """Elementwise ops that a kernel applies to some values before its main work."""

    source: Storage
    """The storage by which the ops refer to those values."""
    steps: tuple[Task, ...]
    input_count: int
    """The ops read this many views from memory, which are the last of the job's inputs."""
    result: Storage


@dataclass(frozen=True, eq=False)
class Job:
    """A kernel with its fused epilogue. Each job becomes one launch."""

    kernel: Kernel
    inputs: tuple[View, ...]
    """The inputs that the kernel itself reads."""
    result: Storage | None
    """The storage by which the fused ops refer to the kernel's result, or None if the job has only elementwise ops."""
    steps: tuple[Task, ...]
    """The fused elementwise ops, in order."""
    operands: tuple[View, ...]
    """The views that the fused ops read from memory."""
    output: View
    """Where the last op's result, or else the kernel's, is stored."""
    origins: tuple[str, ...]
    prologue: Prologue | None = None
    right_result: Storage | None = None
    """If set, the fused ops combine the halves of a matmul's columns. `result` is the left one, and this the right."""

    @property
    def own_inputs(self) -> tuple[View, ...]:
        """The inputs without those of the prologue."""
        return self.inputs[: len(self.inputs) - (self.prologue.input_count if self.prologue else 0)]

    @property
    def prologue_inputs(self) -> tuple[View, ...]:
        """The inputs that only the prologue reads."""
        return self.inputs[len(self.own_inputs) :]

    def after(self, other: Job) -> Job:
        """Return the job with the epilogue of `other` as its prologue."""
        assert other.result is not None
        result = other.steps[-1].output.storage if other.steps else other.result
        prologue = Prologue(other.result, other.steps, len(other.operands), result)
        origins = tuple(dict.fromkeys([*other.origins, *self.origins]))
        return replace(self, inputs=self.inputs + other.operands, origins=origins, prologue=prologue)

    def from_registers(self, views: Sequence[View]) -> tuple[Job, list[Storage]]:
        """Return the job without these operands, and the storages by which its ops now refer to each."""
        new = {view: View.dense(Storage(view.storage.dtype, view.size), view.shape) for view in views}
        others = tuple(view for view in self.operands if view not in new)
        return replace(self.with_views(new), operands=others), [view.storage for view in new.values()]

    def with_views(self, new: Mapping[View, View]) -> Job:
        """Return the job with other views in place of those that `new` has."""
        inputs, operands = (tuple(new.get(view, view) for view in views) for views in (self.inputs, self.operands))
        prologue = self.prologue and self.prologue._replace(steps=tuple(x.with_views(new) for x in self.prologue.steps))
        steps, output = tuple(task.with_views(new) for task in self.steps), new.get(self.output, self.output)
        return replace(self, inputs=inputs, steps=steps, operands=operands, output=output, prologue=prologue)


class Builder(Protocol):
    """The compiler's interface for planners."""

    target: Target

    def view(self, value: Value) -> View:
        """Return the view of an operand, which may have any strides.

        `value` may also be one that the planner has just built, such as repacked weights.
        """

    def temporary(self, dtype: DType, shape: Sequence[int], order: Sequence[int] | None = None) -> View:
        """Return a view of new storage. `order` lists the axes from outermost in memory; the default is row-major."""

    def ends_epilogue(self, view: View) -> bool:
        """Tell whether a view is of the last kernel's result, or of the ops after it, which the next op could join."""

    def index_check_record(self, name: str) -> View:
        """Return an input in which one task can report an out-of-range index. The error calls the index `name`."""

    def copy(self, source: View | Scalar, target: View) -> None:
        """Copy between views of one shape."""

    def dense(self, view: View) -> View:
        """Return a row-major view of the same elements, copying them if necessary."""

    def aligned(self, view: View, width: int) -> View:
        """Return a view whose last axis can be loaded `width` elements at a time, copying if necessary."""

    def emit(self, work: Kernel | ElementwiseOp, inputs: Sequence[View | Scalar], output: View) -> View:
        """Add a task, and return `output`. Tasks that touch the same storage run in the order they were added."""


P = TypeVar("P", bound=Primitive)

PLANNERS: dict[type[Primitive], Callable[[Any, Value, Builder], View]] = {}


def planner(primitive: type[P]) -> Callable[[Callable[[P, Value, Builder], View]], Callable[[P, Value, Builder], View]]:
    """Register the planner of a primitive: a function that emits its tasks, and returns the view of its result."""

    def register(function: Callable[[P, Value, Builder], View]) -> Callable[[P, Value, Builder], View]:
        PLANNERS[primitive] = function
        return function

    return register
