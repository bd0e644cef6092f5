"""Mistakes are named, and change nothing."""

import copy

import numpy as np
import pytest

from tests.support.training import contents, fit, noisy_model, token_model
from vkinfer import Error, InputError, UnsupportedError, nn


def model(*layers, shape=(3, 8, 8), **options):
    return nn.Model(nn.Sequential(*layers), shape, **{"loss": nn.MSE(), **options})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Dense(0), "Dense's units must be an integer of at least 1, not 0"),
        (lambda: nn.Conv2d(4, (3, 3, 3)), "Conv2d's size must be an integer"),
        (lambda: nn.Conv2d(4, 3, padding="same"), "padding must be an integer of at least 0, not 'same'"),
        (lambda: nn.Dropout(1), r"rate must be a number in \[0, 1\)"),
        (lambda: nn.SGD(float("nan")), "learning_rate must be a number"),
        (lambda: nn.Dense(3, bias=None), "bias must be True or False"),
        (lambda: nn.Sequential(nn.ReLU), "Sequential takes layers"),
        (lambda: model(nn.ReLU()), "no parameters"),
        (lambda: model(nn.Dense(2), shape=4), "input_shape must be the shape of one sample"),
        (lambda: model(nn.Dense(2), shape=(None, 4)), "each size of input_shape"),
        (lambda: model(nn.Dense(2), loss="mse"), "loss must be"),
        (lambda: model(nn.Dense(2), optimizer=nn.SGD), "optimizer must be"),
        (lambda: model(nn.Dense(2), storage="float16"), "storage must be"),
        (lambda: model(nn.Dense(2), seed=-1), "seed must be"),
        (lambda: model(nn.Flatten(), nn.Conv2d(2, 3)), r"layer 1 \(Conv2d\): needs samples of \[channels"),
        (lambda: model(nn.Conv2d(2, 9)), r"layer 0 \(Conv2d\): a window of \[9, 9\] does not fit"),
        (lambda: model(nn.Conv2d(2, 3, groups=2)), "3 channels cannot form 2 groups"),
        (lambda: model(nn.MaxPool2d(2, padding=2)), "more than half of the window"),
        (lambda: model(nn.Dense(2), nn.Embedding(4, 4)), "must be the first layer"),
    ],
)
def test_bad_settings_are_refused_before_a_device_is_needed(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_too_many_parameters_are_refused_before_any_is_made():
    with pytest.raises(UnsupportedError, match="past the limit"):
        model(nn.Dense(1 << 40))


@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_run_that_diverges_raises_and_keeps_its_checkpoint(device, tmp_path, batch_size):
    line, path = model(nn.Dense(1), shape=(2,), optimizer=nn.SGD(0.01)), tmp_path / "line"
    x, y = np.ones((4, 2)), np.full((4, 1), 100)
    line.fit(x, y, batch_size=batch_size, checkpoint=path, progress=False)
    saved, line.optimizer = path.read_bytes(), nn.SGD(1e38)
    with pytest.raises(Error, match="Epoch 2 diverged.*lower learning rate"):
        line.fit(x, y, batch_size=batch_size, checkpoint=path, progress=False)
    assert path.read_bytes() == saved


def test_a_last_update_that_diverges_reaches_no_file(device, tmp_path):
    line, path = model(nn.Dense(1), shape=(2,), optimizer=nn.SGD(1e38)), tmp_path / "line"
    line.save(path)
    saved = path.read_bytes()
    line.fit(np.ones((4, 2)), np.full((4, 1), 100), progress=False)
    for write in (line.save, line.export):
        with pytest.raises(Error, match="model diverged"):
            write(path)
    assert path.read_bytes() == saved


def test_bad_data_changes_nothing(device, tmp_path):
    classifier, x, y = noisy_model()
    before, spoilt = contents(classifier), np.where(np.arange(20)[:, None] == 19, np.nan, x)
    for arguments, options, message in [
        ((x[:, :3], y), {}, r"x has shape \[20, 3\], but the model needs \[samples, 4\]"),
        ((x, y[:5]), {}, "x has 20 samples and y has 5"),
        ((x[:0], y[:0]), {}, "x has 0 samples"),
        ((x, y + 1), {}, "y holds 3, but the model takes only 0 to 2"),
        ((x, y - 1), {}, "y holds -1"),
        ((x, y + 0.5), {}, "y must hold integers from 0 to 2"),
        ((x, np.eye(3)[y]), {}, r"y has shape \[20, 3\], but the model needs \[samples\]"),
        ((spoilt, y), {}, "x holds NaN"),
        ((x.astype(np.float64) * 1e300, y), {}, "too large for float32"),
        ((x.astype(str), y), {}, "x must hold real numbers"),
        (([[1, 2], [3]], y), {}, "x is not an array"),
        ((x, y), {"batch_size": 0}, "batch_size must be"),
        ((x, y), {"epochs": 1.5}, "epochs must be"),
        ((x, y), {"validation": x}, "validation must be a pair"),
        ((x, y), {"validation": (x, y + 1)}, "validation y holds 3"),
        ((x, y), {"checkpoint": tmp_path / "no" / "file"}, "its folder is missing"),
    ]:
        with pytest.raises(InputError, match=message):
            fit(classifier, *arguments, **options)
    for weights, message in [
        ({"0.bias": np.zeros(8), "9.bias": 0}, "no weights named '9.bias'"),
        ({"0.weight": np.zeros((4, 8))}, r"0.weight has shape \[4, 8\], but the model needs \[8, 4\]"),
        ({"0.bias": np.full(8, np.inf)}, "0.bias holds NaN, an infinity"),
    ]:
        with pytest.raises(InputError, match=message):
            classifier.set_weights(weights)
    assert (contents(classifier), classifier.epochs) == (before, 0)


def test_a_token_outside_the_table_is_refused(device):
    with pytest.raises(InputError, match="x holds 9, but the model takes only 0 to 8"):
        token_model()[0].predict([[0, 1, 2, 3, 9]])


def test_data_as_people_have_it_is_taken(device):
    (plain, x, y), (other, _, _) = noisy_model(), noisy_model()
    fit(plain, x, y)
    fit(other, np.asfortranarray(x, ">f8"), y.astype(np.uint8)[:, None].tolist())
    assert contents(other) == contents(plain)
    assert plain.predict(x[:0]).shape == (0, 3)


def test_copying_a_model_points_to_checkpoints(device):
    with pytest.raises(InputError, match="use save and Model.load"):
        copy.deepcopy(noisy_model()[0])
