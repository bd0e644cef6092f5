"""A network whose shapes have been inferred from the shape of one input sample."""

from collections.abc import Sequence

from vkinfer import ops
from vkinfer.core.arguments import check_integer
from vkinfer.core.dtypes import BFLOAT16, FLOAT32, INT32, DType
from vkinfer.core.errors import InputError, ShapeError, UnsupportedError
from vkinfer.core.graph import Value, placeholder
from vkinfer.core.shapes import MAX_ELEMENTS
from vkinfer.core.tracing import ORIGIN
from vkinfer.nn.data import SampleSpec
from vkinfer.nn.layers import Embedding, Sequential, named_layers
from vkinfer.nn.scope import Scope
from vkinfer.nn.variables import Packing

STORAGES = {"float32": FLOAT32, "bfloat16": BFLOAT16}


class Network:
    """Layers for samples of one shape, with weights and activations in `dtype`. It needs no device."""

    def __init__(self, layers: Sequential, input_shape: Sequence[int], dtype: DType) -> None:
        if not isinstance(layers, Sequential):
            raise InputError(f"the network must be a Sequential, not {layers!r}")
        if not isinstance(input_shape, tuple | list) or not input_shape:
            raise InputError(f"input_shape must be the shape of one sample, such as (1, 28, 28), not {input_shape!r}")
        shape = tuple(check_integer("each size of input_shape", size) for size in input_shape)
        self.layers = layers
        self.dtype = dtype
        first = next((layer for _, layer in named_layers(layers)), None)
        self.input = (
            SampleSpec(shape, INT32, first.count) if isinstance(first, Embedding) else SampleSpec(shape, FLOAT32)
        )
        scope = Scope(dtype)
        self.output_shape = self.forward(placeholder(self.input.dtype, (1, *shape)), scope).shape[1:]
        self.parameters, self.statistics = Packing(scope.parameters), Packing(scope.statistics)
        if not self.parameters.size:
            raise InputError("the network has no parameters to train")
        if self.parameters.size > MAX_ELEMENTS:
            raise UnsupportedError(f"{self.parameters.size:,} parameters are past the limit of 2^31")

    @property
    def variables(self) -> dict[str, tuple[tuple[int, ...], DType]]:
        """The shape and dtype of every parameter and statistic."""
        packings = (self.parameters, self.dtype), (self.statistics, FLOAT32)
        return {v.name: (v.shape, dtype) for packing, dtype in packings for v in packing.variables}

    def forward(self, x: Value, scope: Scope) -> Value:
        """Return the outputs for a batch, in float32."""
        x = ops.cast(x, self.dtype) if x.dtype == FLOAT32 else x
        for scope.layer, layer in named_layers(self.layers):
            origin = f"layer {scope.layer} ({type(layer).__name__})"
            token = ORIGIN.set(origin)
            try:
                x = layer._forward(x, scope)
            except ShapeError as error:
                raise ShapeError(f"{origin}: {error}") from None
            finally:
                ORIGIN.reset(token)
        return ops.cast(x, FLOAT32)
