"""ImageDecoder, which runs on the host with Pillow."""

import io

import numpy as np

from vkinfer import ops
from vkinfer.core.errors import InputError, ModelError, UnsupportedError
from vkinfer.onnx.ir.registry import Host, lowering
from vkinfer.ops import Value

_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")
"""The formats that ONNX names. No others are allowed, because Pillow starts external programs for some."""


@lowering("ImageDecoder", host=True)
def image_decoder(encoded: Host, *, pixel_format: str = "RGB") -> Value:
    if pixel_format not in ("RGB", "BGR", "Grayscale"):
        raise ModelError(f"pixel_format must be RGB, BGR or Grayscale, not {pixel_format!r}")
    try:
        from PIL import Image
    except ImportError:
        raise UnsupportedError('decoding images needs Pillow: pip install "vkinfer[images]"') from None
    try:
        with Image.open(io.BytesIO(encoded.tobytes()), formats=_FORMATS) as image:
            pixels = np.atleast_3d(np.array(image.convert("L" if pixel_format == "Grayscale" else "RGB")))
    except Image.DecompressionBombError as error:
        raise InputError(f"the image is too large: {error}") from None
    except (OSError, ValueError, SyntaxError):
        # The specification asks for an empty image where the stream cannot be decoded.
        pixels = np.empty((0, 0, 1 if pixel_format == "Grayscale" else 3), np.uint8)
    return ops.constant(np.ascontiguousarray(pixels[..., ::-1]) if pixel_format == "BGR" else pixels)
