"""The base of all primitives."""

from abc import abstractmethod

from vkinfer.core.dtypes import Array


class Primitive:
    """An operation that kernels implement. Subclasses are frozen dataclasses that hold its attributes.

    It does not derive from `ABC`, because that makes `isinstance` several times slower, and the compiler's passes call
    it all the time.
    """

    takes_objects = False
    """Whether `reference` also works on arrays of Python objects, such as symbolic sizes."""

    @property
    def is_symbolic(self) -> bool:
        """Whether an attribute is a symbolic size. The result is then not a constant, even if its shape is fixed."""
        return False

    @abstractmethod
    def reference(self, *arrays: Array) -> Array:
        """Compute the result with NumPy. This is used to fold constants, and to test the kernels.

        For floats narrower than float32 the result may have a wider dtype, and the caller rounds it.
        """
