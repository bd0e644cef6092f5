"""Encodes a job's views and fused elementwise ops as the constants and parameters that shaders/glsl/common/ reads."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from functools import lru_cache

import numpy as np

from vkinfer.core import dtypes
from vkinfer.core.dtypes import Array, DType
from vkinfer.core.elementwise import FUNCTIONS
from vkinfer.core.errors import UnsupportedError
from vkinfer.core.shapes import ceil_div, round_up, same_shape
from vkinfer.core.symbolic import (
    always_equal,
    depends_on_data,
    derived_size,
    divides,
    hint,
    is_symbolic,
    lower_bound,
    unguarded_max,
    unguarded_min,
    upper_bound,
)
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.storage import PADDING, Storage, View
from vkinfer.kernels.base.task import Binding, Cost, ElementwiseOp, Job, Launch, Scalar, Task
from vkinfer.kernels.base.wide import WIDE_SHADERS, precision_variant

DTYPE_CODES: dict[DType, int] = {
    dtypes.FLOAT32: 0,
    dtypes.FLOAT16: 1,
    dtypes.BFLOAT16: 2,
    dtypes.FLOAT64: 3,
    dtypes.BOOL: 4,
    dtypes.UINT8: 5,
    dtypes.INT8: 6,
    dtypes.UINT16: 7,
    dtypes.INT16: 8,
    dtypes.UINT32: 9,
    dtypes.INT32: 10,
    dtypes.UINT64: 11,
    dtypes.INT64: 12,
    **{dtype: code for code, dtype in enumerate(dtypes.NARROW_INTEGERS + dtypes.NARROW_FLOATS, 13)},
}
OPCODES = {name: code for code, name in enumerate(["none", "cast", "bitcast", *FUNCTIONS])}

SMALL_INPUTS, SMALL_STEPS = 3, 4
"""The input slots and the elementwise ops that a shader's `small` variant has. It compiles faster than `large`."""
LARGE_INPUTS, LARGE_STEPS = 7, 16
"""The same limits for the `large` variant."""
FIRST_INPUT, FIRST_STEP, FIRST_SCALAR = 1, 8, 24
"""The first register of each kind in a fused program. See common/program.glsl."""
MAX_AXES = 15
_FLOAT16_SHADERS = ("_coopmat", "_coopmat_regs", "_direct", "_half", "_stream", "_wide_heads")
"""The endings of the names of the shaders that convert float32 operands to float16 as they load them."""


class Mode(IntEnum):
    """How a quad (four consecutive elements of a view, from a multiple of four) lies in memory.

    It takes four separate addresses, one aligned vector, or one broadcast element. The numbers match common/views.glsl.
    """

    SCATTERED = 0
    CONTIGUOUS = 1
    REPEATED = 2


def dtype_code(dtype: DType) -> int:
    """Return the number that identifies a dtype in the shaders."""
    if dtype not in DTYPE_CODES:
        raise UnsupportedError(f"no kernel computes on {dtype} tensors")
    return DTYPE_CODES[dtype]


def scalar(array: Array) -> Scalar:
    """Encode a one-element array as a scalar operand, in the form that the wide shaders hold in registers."""
    if array.dtype in dtypes.SINGLE_OR_LESS:
        return Scalar(int(array.astype(np.float32).view(np.uint32).item()))
    if dtypes.is_float(array.dtype):
        return Scalar(int(array.view(f"u{array.itemsize}").item()))
    return Scalar(int(array.item()) % (1 << 64))


def _as_float(operand: Scalar, dtype: DType) -> Scalar:
    if is_symbolic(operand.bits):  # Only booleans get here, since float programs do not read the dtypes of sizes.
        return Scalar(operand.bits * scalar(np.ones((), np.float32)).bits)
    return scalar(np.array(operand.bits, np.uint64).astype(dtype).astype(np.float32))


@lru_cache(maxsize=4096)
def divisor(size: int) -> tuple[int, int, int]:
    """Return `size`, and the multiplier and shift with which a shader divides any number below 2^31 by it.

    A size of zero gets those of one.
    """
    return size, derived_size(_multiplier, size), derived_size(_shift, size)


# A symbolic plan calls these two for each of its divisors in every run.
@lru_cache(maxsize=4096)
def _shift(size: int) -> int:
    return max(size - 1, 0).bit_length()


@lru_cache(maxsize=4096)
def _multiplier(size: int) -> int:
    size = max(size, 1)
    return ((1 << _shift(size)) - size << 32) // size + 1


def quad_mode(flat: View, *, aligned: bool = True, writes: bool = False) -> Mode:
    """Return how the quads of a merged view lie in memory.

    `aligned` says that the kernel's quads start at multiples of four, and `writes` that the view is its output.
    """
    if not writes and same_shape(flat.strides, (0,)):
        return Mode.REPEATED
    # A partial last quad may be read whole. It may be written whole only if the excess falls in the storage's padding.
    spills_safely = len(flat.shape) == 1 and (not writes or always_equal(flat.bounds[1], flat.storage.size))
    if not aligned or not (divides(4, flat.shape[-1]) or spills_safely):
        return Mode.SCATTERED
    if always_equal(flat.strides[-1], 0):
        return Mode.REPEATED
    return Mode.CONTIGUOUS if flat.has_chunks(-1, 4) else Mode.SCATTERED


def repeats_in_rows(view: View, columns: int) -> bool:
    """Tell whether a view is the same in all rows of this length, as a bias is."""
    flat = view.merged()
    if len(flat.shape) != 2 or not always_equal(flat.strides[0], 0):
        return False
    period = flat.shape[1]
    return always_equal(period, columns) or (not is_symbolic(period) and divides(period, columns))


def column_operands(job: Job, columns: int, prologue_columns: int = 0) -> int:
    """Return a bit for the slot of each operand of the fused ops that is the same in all rows.

    The epilogue's rows have `columns` elements, and the prologue's `prologue_columns`.
    """
    slots = list(enumerate((*job.inputs, *job.operands)))[len(job.own_inputs) :]
    return sum(
        repeats_in_rows(view, prologue_columns if slot < len(job.inputs) else columns) << slot for slot, view in slots
    )


def threads_for(traits: Traits, wanted: int = 256) -> int:
    """Return a workgroup size: a power of two up to `wanted`, but at least one subgroup, within the device's limit."""
    limit = min(max(wanted, traits.subgroup_size or 1), traits.max_threads)
    return 1 << limit.bit_length() - 1


def binding_of(view: View, traits: Traits) -> Binding:
    """Return the smallest aligned byte range that holds a view, for every value of its symbolic sizes."""
    (first, end), storage = view.bounds, view.storage
    itemsize = storage.stored_dtype.itemsize
    low, high = max(lower_bound(first), 0) * itemsize, min(upper_bound(end), upper_bound(storage.size)) * itemsize
    return Binding(view.storage, low - low % max(traits.offset_alignment, PADDING), round_up(high, PADDING))


class Encoder:
    """Builds a job's launch. Call `read` or `read_batches` for each of the kernel's own inputs in order, then `launch`.

    The encoder itself binds the output and the operands of the fused ops. `aligned` says that the quads which the
    kernel writes start at multiples of four. `wide` says that the shader handles every dtype, and so holds integers and
    booleans as integers, not as floats.
    """

    def __init__(self, job: Job, traits: Traits, *, aligned: bool = True, wide: bool = False) -> None:
        self._job = job
        self._traits = traits
        self._aligned = aligned
        self._constants: dict[str, int] = {}
        self._table: list[int] = []
        self._bindings: list[Binding] = []
        self._steps = self._scalars = 0
        self._nbytes = 0
        self._encode_programs(wide)
        output = job.output.merged()
        self._bind("OUTPUT_VIEW", output, output, quad_mode(output, aligned=aligned, writes=True))

    def read(self, view: View, *, aligned: bool = True) -> None:
        """Bind the next input slot to a view that the shader walks in row-major order."""
        flat = view.merged()
        self._bind(f"VIEW{len(self._bindings) - 1}", flat, flat, quad_mode(flat, aligned=aligned))

    def read_batches(self, view: View, batch_axes: int, *, chunks: bool) -> None:
        """Bind the next input slot to a view of which only the first `batch_axes` axes are encoded.

        The shader finds the start of a batch with `address`, and needs the other strides as parameters of its own.
        `chunks` says that it may use aligned vector loads.
        """
        mode = Mode.CONTIGUOUS if chunks else Mode.SCATTERED
        self._bind(f"VIEW{len(self._bindings) - 1}", view, view.transposed(range(batch_axes)).merged(), mode)

    def launch(
        self,
        shader: str,
        *,
        threads: int,
        groups: int,
        constants: Mapping[str, int] | None = None,
        params: Mapping[str, int | float | Sequence[int]],
        name: str | None = None,
        flops: int = 0,
        program: bool = False,
        narrows: bool = False,
    ) -> Launch:
        """Return the launch of `groups` workgroups of `threads` invocations.

        `name` is shown in profiles, and defaults to the shader's. `program` says that the shader includes
        common/program.glsl; `.small` or `.large` is then appended to `shader`, as the fused ops require. `narrows`
        says that it converts values of its own to float16.
        """
        job = self._job
        for operand in job.prologue_inputs:
            self.read(operand)
        for operand in job.operands:
            self.read(operand, aligned=self._aligned)
        name = name or shader.partition(".")[0]
        # A launch that converts float32 to float16 reports overflows, in a record that the runtime binds last.
        converts = shader.partition(".")[0].endswith(_FLOAT16_SHADERS)
        loaded = [view.storage.stored_dtype for view in job.inputs[:3]] if converts else []
        if narrows or job.output.storage.narrowed or dtypes.FLOAT32 in loaded:
            self._constants["OPTIONAL_BINDING"] = len(self._bindings) + 1
        if program:
            small = len(self._bindings) - 1 <= SMALL_INPUTS and max(self._steps, self._scalars) <= SMALL_STEPS
            shader += ".small" if small else ".large"
        if shader.partition(".")[0] in WIDE_SHADERS:
            shader += f".{precision_variant(job, self._traits)}"
        if depends_on_data(job.output.size):  # No kernel runs if its result is empty.
            groups *= unguarded_min(job.output.size, 1)
        height = unguarded_max(ceil_div(groups, self._traits.max_groups[0]), 1)
        return Launch(
            shader,
            {"THREADS": threads, "SOFTWARE": self._traits.family.cpu_code, **self._constants, **(constants or {})},
            {**params, "table": self._table},
            tuple(self._bindings),
            (ceil_div(groups, height), height, 1),
            Cost(name, job.origins, flops + self._steps * job.output.size, self._nbytes, job.kernel.choice),
        )

    def _bind(self, constant: str, touched: View, flat: View, mode: Mode) -> None:
        """Bind the bytes of `touched`, and encode the geometry of `flat` as common/views.glsl describes."""
        storage = touched.storage
        if len(flat.shape) > MAX_AXES:
            raise UnsupportedError(f"a view with {len(flat.shape)} separate axes is past the limit of {MAX_AXES}")
        itemsize = storage.stored_dtype.itemsize
        low, high = touched.bounds
        binding = binding_of(touched, self._traits)
        self._bindings.append(binding)
        self._nbytes += min(high - low, touched.size, key=hint) * itemsize
        form = mode << 5 | len(flat.shape) << 7 | len(self._table) // 4 << 11
        narrowed = storage.narrowed and constant == "OUTPUT_VIEW"
        self._constants[constant] = dtype_code(storage.stored_dtype) | form | narrowed << 19
        self._table += (flat.offset - binding.start // itemsize, 0, 0, flat.strides[0])
        for size, stride in zip(flat.shape[:0:-1], flat.strides[:0:-1], strict=True):
            self._table += (*divisor(size), stride)

    def _encode_programs(self, wide: bool) -> None:
        """Encode the fused ops and their scalar operands as common/program.glsl describes."""
        job, prologue, own = self._job, self._job.prologue, len(self._job.own_inputs)
        scalars: list[int] = []
        if prologue:
            registers = self._encode_steps(prologue.steps, prologue.source, job.prologue_inputs, own, scalars, wide)
            self._constants |= {"PROLOGUE_STEPS": self._steps, "PROLOGUE_INPUTS": prologue.input_count}
            self._constants["PROLOGUE_REGISTER"] = registers[prologue.result]
        if job.steps:
            registers = self._encode_steps(job.steps, job.result, job.operands, len(job.inputs), scalars, wide)
            self._constants["OUTPUT_REGISTER"] = registers[job.steps[-1].output.storage]
        self._scalars = len(scalars)
        for bits in scalars + [0] * (len(scalars) % 2):
            self._table += (bits % (1 << 32), bits // (1 << 32))

    def _encode_steps(
        self,
        steps: Sequence[Task],
        source: Storage | None,
        operands: Sequence[View],
        first_slot: int,
        scalars: list[int],
        wide: bool,
    ) -> dict[Storage | None, int]:
        """Encode ops that follow `source`, and append their scalars. Return the register of each result."""
        slots = {view: slot for slot, view in enumerate(operands, FIRST_INPUT + first_slot)}
        registers: dict[Storage | None, int] = {self._job.right_result: FIRST_INPUT, source: 0}

        def register(operand: View | Scalar, dtype: DType) -> int:
            if not isinstance(operand, Scalar):
                return slots[operand] if operand in slots else registers[operand.storage]
            if not wide and not dtypes.is_float(dtype):  # A float program holds booleans and integers as floats.
                operand = _as_float(operand, dtype)
            scalars.append(operand.bits)
            return FIRST_SCALAR + len(scalars) - 1

        for task in steps:
            op = task.work
            assert isinstance(op, ElementwiseOp)
            kinds = [dtypes.BOOL if op.function == "where" else op.dtype, op.dtype, op.dtype]
            fields = [register(operand, kind) for operand, kind in zip(task.inputs, kinds, strict=False)]
            # The store itself converts a float to a byte, so a final cast to int8 or uint8 needs no op.
            stores_byte = not wide and task is steps[-1] and op.result in (dtypes.INT8, dtypes.UINT8)
            if op.function == "copy" or stores_byte:
                registers[task.output.storage] = fields[0]
                continue
            if op.function in ("cast", "bitcast"):
                fields.append(dtype_code(op.result))
            code = OPCODES[op.function] | dtype_code(op.dtype) << 8
            self._constants[f"STEP{self._steps}"] = code + sum(field << 13 + 6 * i for i, field in enumerate(fields))
            registers[task.output.storage] = FIRST_STEP + self._steps
            self._steps += 1
        return registers
