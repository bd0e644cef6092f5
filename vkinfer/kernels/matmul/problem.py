"""The description of a matmul or a convolution by which its tiling is chosen, and looked up in the tuning cache."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MatMulProblem:
    """`batches` matmuls of A [rows, K] and B [K, columns]."""

    batches: int
    rows: int
    columns: int
    size_k: int
    coopmat: bool
    """Whether it runs on cooperative matrices. Otherwise it runs on plain FMA instructions."""
    scalar_a: bool = False
    """Whether A must be loaded one element at a time, because its layout allows no vector loads."""
    implicit_gemm: bool = False
    """Whether A's rows are the windows of a convolution, which the shader gathers from the image."""
    b_k_major: bool = False
    """Whether B is K-major: its elements are consecutive along K, not along its columns."""
    allows_coopmat_regs: bool = False
    """Whether both operands allow vector loads along a fixed K, and the device's fragment layout is known."""
    taps: int = 1
    """The number of pixels in a convolution's window, which is about how often each element of the image is read."""
    patches: int = 0
    """The number of 2 x 2 output patches if the Winograd kernel can run the problem, and otherwise 0."""
    bits: int = 0
    """The size of one of B's values if B is quantised, and otherwise 0."""
    half: bool = False
    """Whether its FMA instructions work on packed float16. B is then K-major."""
    allows_bf16x6: bool = False
    """Whether it is in float32, has a fixed K, and B allows vector loads along its columns."""
    subpixel: bool = False
    """Whether the batches are the phases of a `SubpixelConv`, whose windows each lie a pixel further on."""
    is_stem: bool = False
    """Whether it is a convolution whose windows have so few elements that `matmul_stream` may gather them one by one.
    B is then K-major, with zeros up to a whole chunk."""
    images: int = 0
    height: int = 0
    width: int = 0
    """The three above are the sizes of a convolution's result if the direct kernel can run it, and otherwise 0."""

    @property
    def activations(self) -> int:
        """The elements of A and of the result, with each pixel of an image counted about once."""
        inputs = (1 if self.subpixel else self.batches) * self.rows * self.size_k // self.taps
        return inputs + self.batches * self.rows * self.columns
