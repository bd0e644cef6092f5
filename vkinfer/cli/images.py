"""Turns an image file into the tensor that a model's input declares."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from vkinfer.core.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

Shape = Sequence[int | str | None]

NORMALIZATIONS = ("unit", "imagenet", "none")
IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)
MODES = {1: "L", 3: "RGB", 4: "RGBA"}
DTYPES = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(double)": np.float64,
    "tensor(uint8)": np.uint8,
}


@dataclass(frozen=True)
class ImageLayout:
    """How an input holds an image. A height or width of None takes the image's own."""

    rank: int
    channels_first: bool
    channels: int
    height: int | None
    width: int | None


def infer_layout(shape: Shape) -> ImageLayout:
    """Read [N,] C, H, W or [N,] H, W, C or H, W from a declared shape. If it is ambiguous, channels come first."""
    if not shape:  # Its rank is unknown.
        return ImageLayout(4, True, 3, None, None)
    sizes = [size if isinstance(size, int) and size > 0 else None for size in shape]
    if len(sizes) == 2:
        return ImageLayout(2, True, 1, sizes[0], sizes[1])
    if len(sizes) == 4 and sizes[0] not in (1, None):
        raise InputError(f"its shape {list(shape)} takes {sizes[0]} images at once; stack them in a .npy file")
    if len(sizes) in (3, 4):
        first, middle, last = sizes[-3:]
        if first is not None and first in MODES:
            return ImageLayout(len(sizes), True, first, middle, last)
        if last is not None and last in MODES:
            return ImageLayout(len(sizes), False, last, first, middle)
        if first is None:
            # With three axes, a free first axis is taken for the batch of a grey image.
            return ImageLayout(len(sizes), True, 3 if len(sizes) == 4 else 1, middle, last)
    raise InputError(f"its shape {list(shape)} is not that of an image with 1, 3 or 4 channels; give a .npy file")


def read_image(path: Path, shape: Shape, element_type: str, normalize: str | None) -> NDArray[Any]:
    """Return an image as an input's tensor. By default, floats range from 0 to 1 and bytes from 0 to 255."""
    image = _decode(path)
    if element_type not in DTYPES:
        raise InputError(f"it takes {element_type}, which an image cannot fill; give a .npy file")
    layout, dtype = infer_layout(shape), DTYPES[element_type]
    pixels = _pixels(image, layout)
    if dtype is np.uint8:
        if normalize not in (None, "none"):
            raise InputError(f"it takes bytes, which cannot hold the result of --normalize {normalize}")
        pixels = np.rint(pixels)
    elif normalize == "imagenet":
        if layout.channels != 3:
            raise InputError(f"--normalize imagenet needs 3 channels, and it takes {layout.channels}")
        pixels = (pixels / 255 - IMAGENET_MEAN) / IMAGENET_DEVIATION
    elif normalize != "none":
        pixels = pixels / 255
    if layout.channels_first:
        pixels = pixels.transpose(2, 0, 1)
    return np.ascontiguousarray(pixels.reshape((1, *pixels.shape)[-layout.rank :]), dtype)


def _decode(path: Path) -> "Image":
    """Return the file's first frame, turned upright as its EXIF data says."""
    try:
        from PIL import Image, ImageOps, UnidentifiedImageError
    except ImportError:
        raise InputError(f"{path} is not a NumPy file, and reading images needs Pillow: pip install pillow") from None
    try:
        with Image.open(path) as image:
            image.load()
            return ImageOps.exif_transpose(image)
    except UnidentifiedImageError:
        raise InputError(f"{path} is neither a .npy or .npz file nor an image") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot decode the image {path}: {error}") from None


def _pixels(image: "Image", layout: ImageLayout) -> NDArray[Any]:
    """Return the resized image as height x width x channels, in float32 from 0 to 255."""
    from PIL import Image

    size = (layout.width or image.width, layout.height or image.height)
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion of 16-bit and float grey images clips at 255 instead of scaling.
        white = 1 if image.mode == "F" else 65535
        levels = np.asarray(image).astype(np.float32)
        if not 0 <= levels.min() <= levels.max() <= white:
            raise InputError(f"the image's levels are not within 0 to {white}; scale them and give a .npy file")
        grey = np.asarray(Image.fromarray(levels / white * 255).resize(size, Image.Resampling.BILINEAR))
        return np.stack([grey, grey, grey, np.full_like(grey, 255)][: layout.channels], axis=-1)
    if image.mode == "LAB":
        image = image.convert("RGB")  # the only conversion that Pillow has from it
    image = image.convert("RGBA")
    if layout.channels != 4:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    image = image.convert(MODES[layout.channels]).resize(size, Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image, np.float32))
