"""Small networks, trained on the device. See docs/training.md."""

from vkinfer.nn.layers import (
    BatchNorm,
    Conv2d,
    Dense,
    Dropout,
    Embedding,
    Flatten,
    LayerNorm,
    MaxPool2d,
    ReLU,
    Sequential,
)
from vkinfer.nn.losses import MSE, CrossEntropy
from vkinfer.nn.model import Model
from vkinfer.nn.optimizers import SGD, AdamW

__all__ = [
    "MSE",
    "SGD",
    "AdamW",
    "BatchNorm",
    "Conv2d",
    "CrossEntropy",
    "Dense",
    "Dropout",
    "Embedding",
    "Flatten",
    "LayerNorm",
    "MaxPool2d",
    "Model",
    "ReLU",
    "Sequential",
]
