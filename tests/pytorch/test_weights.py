"""Weights stay on the device, and are never stale."""

import copy
import gc
import io
import warnings
import weakref

import numpy as np
import pytest

import vkinfer
from tests.support.compiling import check, compiled, torch

pytestmark = pytest.mark.device
WIDTH = 128  # The host keeps no copy of a matrix this large.


def layer():
    return torch.nn.Linear(WIDTH, WIDTH)


@pytest.fixture
def x():
    return torch.randn(2, WIDTH)


def add_through_data(model):
    model.weight.data += 1


def assign_data(model):
    model.weight.data = torch.randn(WIDTH, WIDTH)


def transpose_data(model):
    model.weight.data = model.weight.data.t()


def write_one_element(model):
    model.weight.data[5, 7] = 9


def write_through_numpy(model):
    model.weight.detach().numpy()[6, 7] = 9


def replace_parameter(model):
    model.weight = torch.nn.Parameter(torch.randn(WIDTH, WIDTH))


def step_optimiser(model):
    model.weight.grad = torch.ones(WIDTH, WIDTH)
    torch.optim.SGD([model.weight], lr=0.1).step()


def test_every_kind_of_change_is_seen(x):
    model = layer()
    fast = compiled(model)
    before = check(model, fast, x)
    for change in (
        lambda model: model.weight.mul_(2),
        lambda model: model.bias.data.zero_(),
        lambda model: model.load_state_dict(layer().state_dict()),
        lambda model: model.load_state_dict(layer().state_dict(), assign=True),
        *(add_through_data, write_one_element, assign_data, assign_data, write_through_numpy, replace_parameter),
        *(step_optimiser, transpose_data),
    ):
        fast(x), fast(x)
        change(model)
        after = check(model, fast, x)
        assert not torch.allclose(before, after)
        before = after


def test_weights_are_uploaded_once_and_reading_them_makes_no_new_plan(x, device, traces):
    model = layer()
    fast = compiled(model)
    fast(x)
    uploaded = device.stats.uploads.nbytes
    for read in (
        lambda: model(x),
        lambda: torch.save(model.state_dict(), io.BytesIO()),
        lambda: copy.deepcopy(model),
        model.weight.data_ptr,
        lambda: model.load_state_dict(copy.deepcopy(model.state_dict())),
        lambda: model.weight.detach().numpy(),
    ):
        read()
        check(model, fast, x)
    assert len(traces) == 1
    model.bias.add_(1)
    check(model, fast, x)
    assert device.stats.uploads.nbytes - uploaded < model.weight.nbytes


def test_instances_of_one_class_keep_their_own_weights_and_plans(x, traces):
    models = [layer(), layer()]
    fast = list(map(compiled, models))
    for index in (0, 1, 0, 1):
        check(models[index], fast[index], x)
    models[0].weight.data, models[1].weight.data = models[1].weight.data, models[0].weight.data
    assert len(traces) == 2
    for index in (0, 1):
        check(models[index], fast[index], x)


def test_a_write_that_one_graph_has_seen_is_seen_by_the_others(x):
    model = layer()
    functions = [lambda x: -model(x), lambda x: model(x * 1)]
    fast = list(map(compiled, functions))
    for _ in range(2):
        for pair in zip(functions, fast, strict=True):
            check(*pair, x)
        model.weight.data[5, 7] += 9


def test_weights_in_memory_that_pytorch_does_not_own(x):
    model, array = layer(), np.ones((WIDTH, WIDTH), np.float32)
    model.weight = torch.nn.Parameter(torch.from_numpy(array))
    model.bias.share_memory_()
    fast = compiled(model)
    for change in (
        lambda: None,
        lambda: np.negative(array, out=array),
        lambda: array[9, 3:4].fill(50),
        lambda: model.weight.data[6, 2].add_(9),
        lambda: model.weight[5, 7].add_(9),
        lambda: model.bias.data[77].add_(9),
    ):
        change()
        check(model, fast, x)


def test_one_element_of_a_buffer_or_of_an_array_that_was_kept(x, monkeypatch):
    monkeypatch.setattr("vkinfer.pytorch.weights._COPIED_BYTES", 4 * WIDTH * WIDTH - 1)
    model = torch.nn.Sequential(layer(), layer())
    del model[1].weight
    model[1].register_buffer("weight", torch.randn(WIDTH, WIDTH))
    array, fast = model[0].weight.detach().numpy(), compiled(model)
    check(model, fast, x)
    for target in (array, array, model[1].weight.data):
        target[9, 3] += 5
        check(model, fast, x)
    array[8, 3] += 5
    del array
    check(model, fast, x)


@pytest.mark.parametrize("keeps_array", [False, True])
def test_weights_from_a_mapped_file_are_read_in_every_call_only_if_shared(x, tmp_path, monkeypatch, keeps_array):
    monkeypatch.setattr("vkinfer.pytorch.weights.SLOW_BYTES", 4 * WIDTH)
    model = layer()
    torch.save(layer().state_dict(), tmp_path / "weights.pt")
    model.load_state_dict(torch.load(tmp_path / "weights.pt", mmap=True), assign=True)
    array, fast = model.weight.detach().numpy() if keeps_array else None, compiled(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", vkinfer.PerformanceWarning)
        check(model, fast, x)
        (array if keeps_array else model.weight.data)[9, 3] += 5
        check(model, fast, x)
    assert any("every call reads" in str(warning.message) for warning in caught) == keeps_array


def test_an_error_that_only_the_earlier_weights_cause_is_not_raised():
    class Lookup(torch.nn.Embedding):
        def forward(self, x):
            return super().forward(x + self.shift)

    model, indices = Lookup(4, 2), torch.tensor([0, 1])
    model.register_buffer("shift", torch.tensor([2, 2]))
    fast = compiled(model)
    for _ in range(3):
        check(model, fast, indices)
    with pytest.raises(vkinfer.InputError):
        fast(indices + 2)
    model.shift.data.zero_()
    check(model, fast, indices + 2)


def test_a_model_made_in_inference_mode(x):
    with torch.inference_mode():
        model = layer()
        fast = compiled(model)
        check(model, fast, x)
        model.weight[5, 7] = 9
        check(model, fast, x)


def test_a_buffer_that_keeps_changing_is_fed(x, traces):
    class Shifted(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) + self.shift

    model = Shifted(WIDTH, WIDTH)
    model.register_buffer("shift", torch.zeros(WIDTH))
    fast = compiled(model)
    for _ in range(3):
        check(model, fast, x)
        model.shift += 1
        check(model, fast, x)
        model.shift = torch.randn(WIDTH)
    assert len(traces) == 2


def test_weights_can_be_resized(x):
    models = [layer(), layer()]
    del models[1].weight
    models[1].register_buffer("weight", torch.randn(WIDTH, WIDTH))
    for model in models:
        check(model, fast := compiled(model), x)
        models[0].weight.data_ptr()  # The manual asks for this, but only for a parameter.
        for tensor in (model.weight, model.bias):
            tensor.untyped_storage().resize_(1 << 20)
            tensor.data.add_(1)
        check(model, fast, x)


@pytest.mark.slow
def test_dropping_a_model_frees_its_weights_on_the_host_and_the_device(x, device):
    from vkinfer.pytorch.execution import _weights_on

    gc.collect()
    first, second = layer(), layer()
    compiled(first)(x)
    held = len(_weights_on(device).buffers())
    compiled(second)(x)
    assert len(_weights_on(device).buffers()) > held
    storage = weakref.ref(second.weight.untyped_storage())
    del second
    gc.collect()
    gc.collect()
    assert storage() is None
    assert len(_weights_on(device).buffers()) == held
