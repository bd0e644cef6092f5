"""The base of all primitives."""

from abc import ABC, abstractmethod

from vkinfer.core.dtypes import Array


class Primitive(ABC):
    """An operation that kernels implement. Subclasses are frozen dataclasses that hold its attributes."""

    @abstractmethod
    def reference(self, *arrays: Array) -> Array:
        """Compute the result with NumPy. It folds constants, and is what the kernels are tested against.

        Floats narrower than float32 may be answered in a wider type: the caller rounds the result.
        """
