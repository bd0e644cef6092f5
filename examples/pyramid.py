"""Build the Gaussian pyramid of a 16-bit image on the GPU, and check every level against NumPy.

    python examples/pyramid.py [image.png]

Without a file it makes up a 1536 x 2560 image. Reading one needs Pillow.
"""

import argparse
import sys
from typing import Any

import numpy as np

import vkinfer

TAPS = (1, 4, 6, 4, 1)
SHAPE = (1536, 2560)


def halve(image: Any) -> Any:
    """Blur with repeated edges, and keep every second row and column. In integers, every device gives the same bits."""
    height, width = image.shape
    padded = np.pad(image, 2, mode="edge")
    rows = sum(tap * padded[start : start + height : 2].astype(np.uint32) for start, tap in enumerate(TAPS))
    both = sum(tap * rows[:, start : start + width : 2] for start, tap in enumerate(TAPS))
    return ((both + 128) >> 8).astype(image.dtype)


def pyramid(image: Any, levels: int = 6) -> list[Any]:
    """Return the levels below an image. It may be an array or a tensor."""
    return [image := halve(image) for _ in range(levels)]


def made_up_image() -> Any:
    rows, columns = np.ogrid[: SHAPE[0], : SHAPE[1]]
    pattern = 32768 + 30000 * np.sin(rows / 37) * np.cos(columns / 53)
    return np.random.default_rng(0).normal(pattern, 3000).clip(0, 65535).astype(np.uint16)


def read_image(path: str) -> Any:
    try:
        from PIL import Image

        with Image.open(path) as file:
            sixteen_bits = file.mode.startswith("I")
            return np.asarray(file).astype(np.uint16) if sixteen_bits else np.asarray(file.convert("L"))
    except (ImportError, OSError) as error:
        sys.exit(f"Cannot read {path}: {error}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Build an image's Gaussian pyramid on the GPU.")
    parser.add_argument("image", nargs="?", help="an 8- or 16-bit image, which is read as grey")
    path = parser.parse_args().image
    image = read_image(path) if path else made_up_image()

    on_device = vkinfer.tensor(image)
    print(f"{image.dtype}{list(image.shape)}: {vkinfer.memory().live_bytes:,} bytes on {on_device.device.name}")
    for level, expected in zip(vkinfer.jit(pyramid)(on_device), pyramid(image), strict=True):
        if not np.array_equal(level.numpy(), expected):
            sys.exit(f"The level of shape {list(level.shape)} differs from NumPy's.")
        brightness = (level.astype(np.float32) / np.iinfo(image.dtype).max).mean()
        print(f"{list(level.shape)}: mean brightness {brightness:.4f}, exact")


if __name__ == "__main__":
    main()
