"""`compile_graph`, and the ordered lists of the passes that it runs.

Graph passes rewrite values. The planners then turn the values into tasks, and fusion groups the tasks into jobs. Job
passes rewrite those. Last, the jobs are encoded as launches and scheduled into barrier groups.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from vkinfer.compiler.arena import Lifetimes, lifetimes_of
from vkinfer.compiler.codegen.concat import elide_concat_copies
from vkinfer.compiler.codegen.fusion import fuse
from vkinfer.compiler.codegen.inplace import Destination, hazardous_outputs, in_phases
from vkinfer.compiler.codegen.launches import launches_of
from vkinfer.compiler.codegen.min_max import fuse_min_max
from vkinfer.compiler.codegen.oversize import BoundedTaskBuilder
from vkinfer.compiler.codegen.permutations import fuse_across_permutations
from vkinfer.compiler.codegen.pooling import fuse_pooling
from vkinfer.compiler.codegen.precision import saturating, store_as_float16
from vkinfer.compiler.codegen.producers import fuse_producers
from vkinfer.compiler.codegen.sensitivity import Sensitive, sensitive_values
from vkinfer.compiler.codegen.task_builder import IndexCheck, TaskBuilder
from vkinfer.compiler.rewrites.concats import has_long_concats, nest_concats
from vkinfer.compiler.rewrites.graph import ValueGraph
from vkinfer.compiler.rewrites.group_norms import has_reshaped_norms, recognise_group_norms
from vkinfer.compiler.rewrites.leaky_residuals import has_leaky_inputs, recover_leaky_residuals
from vkinfer.compiler.rewrites.patterns import needs_rewriting, rewrite_patterns
from vkinfer.compiler.rewrites.prologues import fuse_prologues, has_gemv
from vkinfer.compiler.rewrites.quantized import fold_quantization, has_quantized_values
from vkinfer.compiler.rewrites.rebuild import eliminate_duplicates
from vkinfer.compiler.rewrites.statistics import has_16_bit_sums, widen_statistics
from vkinfer.compiler.rewrites.weight_only import pack_weights
from vkinfer.compiler.schedule import schedule
from vkinfer.core.graph import Value
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.storage import Storage
from vkinfer.kernels.base.task import Float32Fallback, Job, Launch, Target


class GraphPass(NamedTuple):
    """A function from a graph to a graph, and the condition under which it runs."""

    run: Callable[[ValueGraph], ValueGraph]
    when: Callable[[ValueGraph], bool]


class JobPass(NamedTuple):
    """A function from jobs to jobs, and the condition under which it runs.

    `run` also gets the storages that it must keep as they are, such as the plan's inputs and outputs.
    """

    run: Callable[[Sequence[Job], Collection[Storage], Traits], Sequence[Job]]
    when: Callable[[Target], bool]


GRAPH_PASSES = (
    GraphPass(fold_quantization, when=lambda graph: graph.target.fuse and has_quantized_values(graph)),
    GraphPass(pack_weights, when=lambda _: True),
    GraphPass(rewrite_patterns, when=needs_rewriting),
    GraphPass(widen_statistics, when=has_16_bit_sums),
    GraphPass(fuse_prologues, when=lambda graph: graph.target.fuse and has_gemv(graph)),
    GraphPass(recognise_group_norms, when=lambda graph: graph.target.fuse and has_reshaped_norms(graph)),
    GraphPass(nest_concats, when=lambda graph: graph.target.fuse and has_long_concats(graph)),
    GraphPass(recover_leaky_residuals, when=lambda graph: graph.target.fuse and has_leaky_inputs(graph)),
)

JOB_PASSES = (
    JobPass(elide_concat_copies, when=lambda target: target.fuse),
    JobPass(fuse_across_permutations, when=lambda target: target.fuse),
    JobPass(store_as_float16, when=lambda target: target.half),
    JobPass(fuse_min_max, when=lambda target: target.fuse),
    JobPass(fuse_producers, when=lambda target: target.fuse),
    JobPass(fuse_pooling, when=lambda target: target.fuse),
)


@dataclass(frozen=True)
class Plan:
    """The launches that compute a graph, and when its activations are live."""

    inputs: Mapping[Value, Storage]
    outputs: tuple[Storage, ...]
    barrier_groups: Sequence[Sequence[Launch]]
    lifetimes: Lifetimes
    """The storages of the arena, which `lay_out` places once their sizes are known. Inputs and outputs are outside."""
    checks: Mapping[Storage, IndexCheck] = field(default_factory=dict)
    """The records to which launches report an index out of range, in the graph's order. They are outside the arena."""
    fallback: Float32Fallback = field(default_factory=Float32Fallback)
    """The nodes that this plan keeps in float32 because they overflowed float16, as in `Target.fallback`."""

    @property
    def launches(self) -> list[Launch]:
        """All launches, in order."""
        return [launch for group in self.barrier_groups for launch in group]


def compile_graph(
    roots: Sequence[Value],
    target: Target,
    given: Mapping[Value, Value] | None = None,
    into: Sequence[Destination] = (),
    growing: Sequence[Value] = (),
) -> Plan:
    """Plan the computation of `roots`.

    `given` maps values that have already been computed to the placeholders that hold them. The last
    `len(into)` roots are written to those destinations, and the others to row-major storages of their own. `growing`
    lists KV caches: concatenations that are not outputs, but extend their first operand, an input, in place.
    """
    merged, order = eliminate_duplicates([*roots, *growing], given)
    graph = ValueGraph(merged, order, len(roots), target)
    for graph_pass in GRAPH_PASSES:
        if graph_pass.when(graph):
            graph = graph_pass.run(graph)

    builder, outputs, phases = _generate_jobs(graph, into)

    outside = _outside_arena(builder, outputs)
    first, *later = (launches_of(jobs, target.traits) for jobs in phases)
    groups = schedule(first, outside, [launch for launches in later for launch in launches])
    groups += [group for launches in later for group in schedule(launches, outside)]
    if target.fallback != Float32Fallback():
        groups = [list(map(saturating, group)) for group in groups]
    return Plan(builder.inputs, outputs, groups, lifetimes_of(groups, outside), builder.checks, target.fallback)


def _generate_jobs(
    graph: ValueGraph, into: Sequence[Destination]
) -> tuple[TaskBuilder, tuple[Storage, ...], list[Sequence[Job]]]:
    """Build tasks, fuse them and run the job passes. Return the builder, the outputs, and the jobs of each phase.

    If an output cannot safely be written in place, this starts again with that output staged through a temporary.
    """
    target = graph.target
    sensitive = sensitive_values(graph.roots, target.fallback) if target.half else Sensitive()
    first_in_place = graph.output_count - len(into)
    geometries = [*[None] * first_in_place, *[destination.geometry for destination in into]]
    staged: set[int] = set()
    while True:
        builder = BoundedTaskBuilder(target, sensitive)
        outputs = tuple(builder.export(x, geometries[n], staged=n in staged) for n, x in enumerate(graph.outputs))
        for cache in graph.kv_caches:
            builder.view(cache)
        kept = _outside_arena(builder, outputs) | builder.staging

        jobs: Sequence[Job] = fuse(builder.tasks, kept, target)
        for job_pass in JOB_PASSES:
            if job_pass.when(target):
                jobs = job_pass.run(jobs, kept, target.traits)

        destinations = dict(zip(outputs[first_in_place:], into, strict=True))
        hazards = hazardous_outputs(jobs, destinations, builder.inputs)
        if not hazards:
            return builder, outputs, in_phases(jobs, destinations)
        staged.update(map(outputs.index, hazards))


def _outside_arena(builder: TaskBuilder, outputs: Sequence[Storage]) -> set[Storage]:
    return {*builder.inputs.values(), *outputs, *builder.checks}
