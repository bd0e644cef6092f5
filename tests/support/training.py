"""Small models that between them use every layer, with data to fit."""

import numpy as np

from tests.support.graphs import normal, whole
from vkinfer import nn

IMAGES = nn.Sequential(
    nn.Sequential(nn.Conv2d(4, (3, 2), stride=(1, 2), padding=1, groups=2, bias=False), nn.BatchNorm(), nn.ReLU()),
    nn.MaxPool2d(2),
    nn.Flatten(),
    nn.Dense(3),
)
TOKENS = nn.Sequential(nn.Embedding(9, 4), nn.LayerNorm(), nn.Dense(2))
NOISY = nn.Sequential(nn.Dense(8), nn.BatchNorm(), nn.ReLU(), nn.Dropout(0.25), nn.Dense(3))


def labels(count):
    return whole(count, dtype=np.int64, low=0, high=2)


def image_model(**options):
    options = {"optimizer": nn.SGD(0.05, momentum=0.9, weight_decay=0.01), **options}
    return nn.Model(IMAGES, (2, 6, 7), loss=nn.CrossEntropy(), **options), normal(20, 2, 6, 7), labels(20)


def token_model(**options):
    model = nn.Model(TOKENS, (5,), loss=nn.MSE(), optimizer=nn.AdamW(0.02, weight_decay=0.1), **options)
    return model, whole(20, 5, dtype=np.int64, low=0, high=8), normal(20, 5, 2)


def noisy_model(**options):
    model = nn.Model(NOISY, (4,), loss=nn.CrossEntropy(), optimizer=nn.AdamW(0.02), **options)
    x = normal(20, 4)
    return model, x, x[:, :3].argmax(1)


def fit(model, x, y, **options):
    """Two batches of eight and one of four, unless told otherwise."""
    return model.fit(x, y, **{"batch_size": 8, "progress": False, **options})


def contents(model):
    return {name: array.tobytes() for name, array in model.get_weights().items()}
