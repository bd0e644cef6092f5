"""Lays every value out as a strided view, and lists the tasks that compute them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from vkinfer.compiler.codegen.inplace import Geometry, StridedInput
from vkinfer.compiler.codegen.sensitivity import Sensitive
from vkinfer.compiler.rewrites.rebuild import runtime_values
from vkinfer.core.dtypes import INT32, DType
from vkinfer.core.errors import Error, UnsupportedError
from vkinfer.core.graph import Value, digest
from vkinfer.core.shapes import MAX_ELEMENTS, same_shape
from vkinfer.core.symbolic import NotSymbolicError, always_equal, upper_bound
from vkinfer.core.tracing import ORIGIN
from vkinfer.kernels.base.storage import Storage, View
from vkinfer.kernels.base.task import PLANNERS, ElementwiseOp, Kernel, Scalar, Target, Task
from vkinfer.kernels.map.elementwise import operand
from vkinfer.ops.views import Broadcast, Reshape

_RECORD_WORDS = 8


class IndexCheck(NamedTuple):
    """The node whose indices a kernel checks, and the name of those indices in an error message."""

    origin: str
    name: str


def with_origin(error: Error, origin: str) -> Error:
    """Return an error of the same class that names the model's node."""
    return type(error)(f"{origin}: {error}") if origin else error


class TaskBuilder:
    """Runs each primitive's planner, and collects the tasks. Implements `kernels.base.task.Builder`."""

    def __init__(self, target: Target, sensitive: Sensitive) -> None:
        self.target = target
        self._sensitive = sensitive
        self.tasks: list[Task] = []
        self.inputs: dict[Value, Storage] = {}
        self.staging: set[Storage] = set()
        self.checks: dict[Storage, IndexCheck] = {}
        self._views: dict[Value, View] = {}
        self._constants: dict[bytes, Storage] = {}
        self._copies: dict[View, View] = {}
        self._origin = ""
        self._epilogue_end: Storage | None = None
        self._largest = 0
        """The most elements in any storage so far."""

    def export(self, value: Value, geometry: Geometry | None = None, *, staged: bool = False) -> Storage:
        """Copy a value to an output storage, which is row-major unless `geometry` is given.

        Fusion usually removes the copy. If `staged`, the value first goes to a temporary, which is added to `staging`
        so that fusion keeps it.
        """
        source = operand(value, self)
        self._origin = value.origin
        if staged:
            stage = self.temporary(value.dtype, value.shape)
            self.staging.add(stage.storage)
            self.copy(source, stage)
            source = stage
        output = self.temporary(value.dtype, value.shape) if geometry is None else self._strided(geometry)
        self.copy(source, output)
        return output.storage

    def view(self, value: Value) -> View:
        """Return the view that holds a value, first emitting the tasks that compute it if need be."""
        views = self._views
        if value not in views:
            outer = self._origin
            if not value.is_constant:
                for needed in runtime_values(value.inputs, views):
                    if needed not in views:
                        views[needed] = self._in_precision(needed)
            views[value] = self._in_precision(value)
            self._origin = outer
        return views[value]

    def _in_precision(self, value: Value) -> View:
        """Lay out a value. If it is sensitive, keep its storage or its whole computation in float32."""
        target, first = self.target, len(self.tasks)
        if value not in self._sensitive.computed:
            view = self._lay_out(value)
            view.storage.sensitive |= value in self._sensitive.stored
            return view
        self.target = replace(target, half=False)
        view = self._lay_out(value)
        self.target = target
        for touched in (view, *[x for task in self.tasks[first:] for x in (*task.views, task.output)]):
            touched.storage.sensitive = True
        return view

    def _lay_out(self, value: Value) -> View:
        if value.size > MAX_ELEMENTS:
            raise with_origin(UnsupportedError(f"{list(value.shape)} is past the limit of 2^31 elements"), value.origin)
        if value.is_constant and not isinstance(value.op, Broadcast):
            flat = value.inputs[0] if isinstance(value.op, Reshape) else value  # Reshapes share one upload.
            storage = self._constants.setdefault(digest(flat), self._storage(value.dtype, value.size, flat))
            return View.dense(storage, value.shape)
        if value.op is None:
            view = (
                self._strided(value.geometry)
                if isinstance(value, StridedInput)
                else self.temporary(value.dtype, value.shape)
            )
            self.inputs[value] = view.storage
            return view
        self._origin = value.origin
        if upper_bound(value.size) == 0:  # A guard that came after the value has made it empty in every call.
            view = self.temporary(value.dtype, value.shape)
            self.copy(Scalar(0), view)
            return view
        token = ORIGIN.set(value.origin)  # A planner may build values of its own.
        try:
            return PLANNERS[type(value.op)](value.op, value, self)
        except Error as error:
            raise with_origin(error, value.origin) from None
        except NotSymbolicError as error:
            error.origin = error.origin or value.origin
            raise
        finally:
            ORIGIN.reset(token)

    def _strided(self, geometry: Geometry) -> View:
        self._largest = max(self._largest, geometry.size)
        return geometry.view()

    def _storage(self, dtype: DType, size: int, constant: Value | None = None) -> Storage:
        if upper_bound(size) > self._largest:
            self._largest = upper_bound(size)
        return Storage(dtype, size, constant)

    def temporary(self, dtype: DType, shape: Sequence[int], order: Sequence[int] | None = None) -> View:
        """Return a view of new storage, with its axes in memory in `order`."""
        return View.dense(self._storage(dtype, math.prod(shape)), shape, order)

    def ends_epilogue(self, view: View) -> bool:
        """Tell whether a view is of the last kernel's result, or of the ops after it."""
        return view.storage is self._epilogue_end

    def index_check_record(self, name: str) -> View:
        """Return a record, which the runtime puts in host memory, for reporting an index out of range."""
        record = self.temporary(INT32, (_RECORD_WORDS,))
        self.checks[record.storage] = IndexCheck(self._origin, name)
        return record

    def copy(self, source: View | Scalar, target: View) -> None:
        """Emit a copy between views of one shape.

        It iterates in the source's memory order, so that it can fuse with the source's producer, unless that would
        scatter the writes.
        """
        order = target.memory_order
        if isinstance(source, View):
            own = source.memory_order
            if source.transposed(own).is_whole and always_equal(target.transposed(own).merged().strides[-1], 1):
                order = own
            source = source.transposed(order).merged()
        dtype = target.storage.dtype
        self.emit(ElementwiseOp("copy", dtype, dtype), [source], target.transposed(order).merged())

    def dense(self, view: View) -> View:
        """Return a row-major view of the same elements."""
        if same_shape(view.merged().strides, (1,)):
            return View.dense(view.storage, view.shape)._replace(offset=view.offset)
        if view not in self._copies:
            self._copies[view] = self.temporary(view.storage.dtype, view.shape)
            self.copy(view, self._copies[view])
        return self._copies[view]

    def aligned(self, view: View, width: int) -> View:
        """Return a view of the same elements whose last axis has chunks of `width`, which divides its size."""
        if view.has_chunks(-1, width):
            return view
        copy = self.temporary(view.storage.dtype, view.shape)
        self.copy(view, copy)
        return copy

    def emit(self, work: Kernel | ElementwiseOp, inputs: Sequence[View | Scalar], output: View) -> View:
        """Add a task."""
        task = Task(work, tuple(inputs), output, self._origin)
        self.tasks.append(task)
        if work.has_epilogue if isinstance(work, Kernel) else any(map(self.ends_epilogue, task.views)):
            self._epilogue_end = output.storage
        return output
