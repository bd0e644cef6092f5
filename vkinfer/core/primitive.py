"""The base of all primitives."""

from abc import abstractmethod

from vkinfer.core.dtypes import Array


class Primitive:
    """An operation that kernels implement. Subclasses are frozen dataclasses that hold its attributes.

    It is no `ABC`, whose `isinstance` is several times slower: the passes ask little else.
    """

    takes_objects = False
    """Whether `reference` also works on arrays of Python objects, such as sizes that vary."""

    @property
    def is_symbolic(self) -> bool:
        """Whether a size that varies, and that the result's shape may not show, is among its attributes."""
        return False

    @abstractmethod
    def reference(self, *arrays: Array) -> Array:
        """Compute the result with NumPy. It folds constants, and is what the kernels are tested against.

        Floats narrower than float32 may be answered in a wider type: the caller rounds the result.
        """
