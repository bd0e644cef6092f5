"""The kernels of `ArgSort`: blocks are sorted in shared memory, and then merged several at a time."""

from dataclasses import dataclass

from vkinfer.core.dtypes import INT32, UINT64
from vkinfer.core.graph import Value
from vkinfer.core.shapes import ceil_div, next_power_of_two
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.encoding import Encoder, divisor, threads_for
from vkinfer.kernels.base.storage import View
from vkinfer.kernels.base.task import Builder, Job, Kernel, Launch, planner
from vkinfer.ops.sorting import ArgSort

BLOCK = 1024
"""The entries that one workgroup sorts. They take 8 KiB of shared memory."""

MERGE_WAYS = 4
"""The runs that one merge joins. More would save launches, but every entry needs a binary search in each run."""


@dataclass(frozen=True)
class SortStage(Kernel):
    """Turns each `span` of a row's `size` entries into a sorted run, and keeps at most the first `count` of each."""

    size: int
    span: int
    count: int
    sorted: int | None = None
    """The length of the runs to merge, or None if the input is unsorted keys."""

    @property
    def runs(self) -> int:
        """The number of runs in a row of the result."""
        return ceil_div(self.size, self.span)

    @property
    def keep(self) -> int:
        """The length of every run but a row's last, which may be shorter."""
        return min(self.span, self.count)

    @property
    def kept(self) -> int:
        """The number of entries in a row of the result."""
        return self.size // self.span * self.keep + min(self.size % self.span, self.keep)

    def launch(self, job: Job, traits: Traits) -> Launch:
        (source,) = job.inputs
        encoder = Encoder(job, traits)
        encoder.read(source)
        common = {"span": self.span, "keep": self.keep, "kept": self.kept}
        if self.sorted is None:
            spans = source.size // self.size * self.runs
            return encoder.launch(
                "sort",
                threads=threads_for(traits, 128 if traits.software else BLOCK // 2),
                groups=ceil_div(spans, BLOCK // self.span),
                constants={"BLOCK": BLOCK},
                params={**common, "runs": divisor(self.runs), "spans": spans, "size": self.size},
            )
        threads = threads_for(traits, 128)
        return encoder.launch(
            "merge",
            threads=threads,
            groups=ceil_div(source.size, threads),
            params={**common, "size": divisor(self.size), "total": source.size, "sorted": self.sorted},
        )


@planner(ArgSort)
def plan_arg_sort(op: ArgSort, value: Value, builder: Builder) -> View:
    """Sort blocks, and then merge until every row is a single sorted run."""
    source = builder.view(value.inputs[0])
    size = source.shape[-1]
    rows = source.size // size
    stage = SortStage(size, min(next_power_of_two(size), BLOCK), op.count)
    while stage.runs > 1:
        source = builder.emit(stage, [source], builder.temporary(UINT64, (rows, stage.kept)))
        stage = SortStage(stage.kept, min(stage.keep * MERGE_WAYS, stage.kept), op.count, stage.keep)
    return builder.emit(stage, [source], builder.temporary(INT32, value.shape))
