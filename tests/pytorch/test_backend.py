"""`torch.compile` on the device behaves as eager PyTorch does, or raises."""

import copy
import dataclasses

import numpy as np
import pytest

import vkinfer
from tests.support.compiling import check, compiled, torch
from tests.support.numbers import skip_without_float64

pytestmark = pytest.mark.device
nn, functional = torch.nn, torch.nn.functional


def test_the_entry_point_and_the_precision(monkeypatch):
    monkeypatch.delenv("VKINFER_PRECISION", raising=False)
    model, x = nn.Linear(64, 16), torch.randn(3, 64)
    exact = check(model, torch.compile(model, backend="vkinfer"), x, tolerance=1e-5)
    half = check(model, torch.compile(model, backend="vkinfer", options={"precision": "float16"}), x, tolerance=5e-3)
    assert (half - exact).abs().max() > 1e-5


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"half": True}, vkinfer.InputError, "no option 'half'"),
        ({"precision": "int8"}, vkinfer.InputError, "not 'int8'"),
        ({"device": "no such card"}, vkinfer.NoDeviceError, "no such card"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        compiled(lambda x: x + 1, options=options)(torch.ones(2))


def test_a_call_that_needs_gradients_raises_and_the_next_one_runs():
    model, x = nn.Linear(64, 16), torch.randn(3, 64)
    fast = compiled(model)
    with torch.enable_grad():
        with pytest.raises(vkinfer.UnsupportedError, match=r"needs gradients.*weight.*no_grad"):
            fast(x)
        with torch.no_grad():
            check(model, fast, x)
        model.requires_grad_(False)
        check(model, fast, x)
        with pytest.raises(vkinfer.UnsupportedError, match="needs gradients"):
            fast(x.clone().requires_grad_())
        model.bias.requires_grad_()
        with pytest.raises(vkinfer.UnsupportedError, match="needs gradients.*bias"):
            fast(x)


def test_a_write_that_needs_gradients_raises():
    def accumulate(total, x):
        total.add_(x)

    with torch.enable_grad(), pytest.raises(vkinfer.UnsupportedError, match="needs gradients"):
        compiled(accumulate)(torch.zeros(2), torch.ones(2, requires_grad=True))


def test_unsupported_operators_are_all_named_even_if_pytorch_suppresses_errors():
    with torch._dynamo.config.patch(suppress_errors=True), pytest.raises(vkinfer.UnsupportedError) as caught:
        compiled(lambda x: x.lgamma() + x.erfinv(), fullgraph=False)(torch.rand(2))
    assert caught.match(r"aten.lgamma.* at .*test_backend.py:\d+.*\n.*aten.erfinv")


@pytest.mark.parametrize(
    ("function", "x", "message"),
    [
        (nn.Dropout(), torch.ones(2), r"native_dropout.*model.eval\(\)"),
        (lambda x: x + torch.randn_like(x), torch.ones(2), "randn_like.*random"),
        (lambda x: x + 1, torch.ones(2, dtype=torch.complex64), "torch.complex64"),
        (lambda x: x + 1, torch.ones(2, device="meta"), "on the CPU.*meta"),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), torch.ones(2), "cond"),
    ],
)
def test_refusals(function, x, message):
    with pytest.raises(vkinfer.UnsupportedError, match=message):
        compiled(function)(x)


def test_an_index_out_of_range_raises():
    model = nn.Embedding(5, 4)
    fast = compiled(model)
    for index in (5, -1):
        with pytest.raises(IndexError, match=f"embedding.*index {index} is out of range"):
            fast(torch.tensor([0, index]))
    check(model, fast, torch.tensor([0, 4]))


def test_a_failed_assertion_raises():
    def checked(x):
        torch._assert_async(x[0] > 0, "x must start positive")
        return x + 1

    fast = compiled(checked)
    check(checked, fast, torch.ones(2))
    with pytest.raises(vkinfer.InputError, match="x must start positive"):
        fast(-torch.ones(2))


def test_new_sizes_need_no_new_plans(traces):
    model = nn.Linear(64, 16)

    def function(x, start):
        return model(x).flatten(0, 1)[1:] * torch.arange(start, start + x.shape[1] * 2 - 1)[:, None], x.shape[1] * 2

    fast = compiled(function)
    for length in (20, 24, 28, 22):
        check(function, fast, torch.randn(2, length, 64), length * 3 % 7 + 2)
    count = len(traces)
    for length in (21, 30, 17, 25):
        check(function, fast, torch.randn(2, length, 64), length * 5 % 11 + 2)
    assert len(traces) == count


def test_a_float_that_changes_needs_no_new_plans(traces, device):
    skip_without_float64(device, np.float64)
    fast, x = compiled(lambda x, scale: x * scale), torch.randn(4)
    for scale in (0.5, 1.5, 2.5, 3.5):
        torch.testing.assert_close(fast(x, scale), x * scale)
    assert len(traces) == 2


def test_floats_that_change_need_no_float64_on_the_device(device, monkeypatch):
    def function(x, scale):
        return x * ((1 - scale) / x.shape[0])

    monkeypatch.setattr(device, "traits", dataclasses.replace(device.traits, float64=False))
    fast = compiled(function, dynamic=True)
    for length, scale in [(4, 0.5), (6, 1 - 1e-9), (7, 2.5)]:
        x = torch.randn(length)
        torch.testing.assert_close(fast(x, scale), function(x, scale), rtol=1e-6, atol=0)


def test_inputs_are_changed_in_place():
    def function(x, y):
        x[1:].add_(y)
        return x, x * 2

    ours, theirs, y = torch.ones(3, 4), torch.ones(3, 4), torch.randn(4)
    results = compiled(function)(ours, y)
    torch.testing.assert_close(results, function(theirs, y))
    assert results[0] is ours


@pytest.mark.slow
def test_batch_norm_in_training_mode_updates_its_statistics(traces):
    theirs = nn.BatchNorm1d(4)
    ours = copy.deepcopy(theirs)
    fast = compiled(ours)
    for _ in range(3):
        check(theirs, fast, torch.randn(6, 4))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert len(traces) == 1
    ours.eval()
    check(theirs.eval(), fast, torch.randn(6, 4))


def test_outputs_share_memory_and_have_strides_as_in_eager_pytorch():
    def function(x):
        y = x + 1
        return x[1:], x.clone(), x.clone(), y, y.t()[1:], y.clone(), x.t() * 2, torch.ones(3)

    def layout(tensors):
        storages = [tensor.untyped_storage().data_ptr() for tensor in tensors]
        return [(storages.index(a), b.stride(), b.storage_offset()) for a, b in zip(storages, tensors, strict=True)]

    fast, x = compiled(function), torch.randn(3, 4)
    for _ in range(2):
        ours = check(function, fast, x)
        assert layout([x, *ours]) == layout([x, *function(x)])
        for tensor in ours:
            tensor.add_(1)


@pytest.mark.slow
def test_inputs_of_any_layout_and_dtype():
    def function(*tensors):
        return [~x if x.dtype == torch.bool else x + x for x in tensors]

    x = torch.randn(4, 6)
    inputs = [x.t(), x[1:, ::2], x[0].expand(2, 6), x[0, 0], x[:0], x > 0, (x * 2**40).long(), x.half(), x.bfloat16()]
    check(function, compiled(function), *inputs, tolerance=0)
    assert x.untyped_storage().resizable()


def test_a_graph_break_is_reported():
    def function(x):
        y = x + 1
        return y * 2 if y[0] > 0 else y * 3

    fast = compiled(function, fullgraph=False)
    with pytest.warns(vkinfer.PerformanceWarning, match=r"broke the graph at .*test_backend.py:\d+.* on the CPU"):
        check(function, fast, torch.ones(2))
    check(function, fast, torch.full([2], -5.0))


def test_code_of_which_nothing_is_captured_is_reported():
    lstm, x = nn.LSTM(2, 2), torch.ones(3, 2)
    disabled = torch.compiler.disable(torch.sin)
    for function, cause in [(lambda x: lstm(x)[0], "LSTM"), (lambda x: disabled(x) + 1, "disable")]:
        with pytest.warns(vkinfer.PerformanceWarning, match=f"on the CPU.*{cause}"):
            check(function, compiled(function, fullgraph=False), x)
    with pytest.raises(vkinfer.UnsupportedError, match=r"cannot capture this module: .*LSTM"):
        compiled(lstm, fullgraph=False)(x)
    with pytest.raises(vkinfer.InputError, match="no option"):
        compiled(nn.ReLU(), fullgraph=False, options={"still": "reaches the backend"})(x)


@pytest.mark.parametrize("entry", [lambda model: model, lambda model: model.forward], ids=["module", "method"])
def test_a_module_that_another_backend_skips_leaves_ours_on_the_device(entry, traces):
    lstm, linear, x = nn.LSTM(2, 2), nn.Linear(2, 2), torch.ones(3, 2)
    early = compiled(entry(linear), fullgraph=False)
    assert torch.equal(torch.compile(lstm, backend="eager")(x)[0], lstm(x)[0])
    check(linear, early, x)
    assert len(traces) == 1
    check(torch.relu, compiled(entry(nn.ReLU()), fullgraph=False), x)
    assert len(traces) == 2


@pytest.mark.slow
def test_sizes_from_data(traces):
    def function(x):
        kept = x[x > 0]
        return kept * 2, x.nonzero()

    fast = compiled(function)
    for count in (5, 2, 0, 8, 1):
        check(function, fast, (torch.arange(8) < count).float())
    assert len(traces) == 1


@pytest.mark.slow
def test_a_convolutional_network_at_changing_sizes(traces):
    layers = [nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.SiLU(), nn.MaxPool2d(2), nn.GroupNorm(2, 8)]
    model = nn.Sequential(*layers, nn.Upsample(scale_factor=2), nn.ReflectionPad2d(1), nn.AdaptiveAvgPool2d(1)).eval()

    def function(x):
        return model(x), functional.interpolate(x, (x.shape[2] * 2 - 1, 9))

    fast = compiled(function, dynamic=True)
    for height, width in [(16, 20), (18, 24), (22, 18), (20, 14), (14, 26)]:
        check(function, fast, torch.randn(2, 3, height, width))
    assert len(traces) == 2
