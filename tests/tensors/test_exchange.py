import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node

import vkinfer
from tests.gpu.support import private_device
from tests.support.models import make_model
from tests.tensors.support import counting
from vkinfer.runtime import DeviceArray

pytestmark = pytest.mark.device


def test_creation_keeps_an_arrays_dtype_and_gives_python_floats_32_bits():
    made = [
        (vkinfer.tensor([[1.5, 2]]), np.float32([[1.5, 2]])),
        (vkinfer.tensor([np.arange(3.0)]), np.arange(3.0)[None]),
        (vkinfer.tensor(np.arange(3.0)), np.arange(3.0)),
        (vkinfer.tensor(counting(3, 4).astype(">f4").T), counting(3, 4).T),
        (vkinfer.tensor(3, "u1"), np.uint8(3)),
        (vkinfer.zeros((2, 0)), np.zeros((2, 0), np.float32)),
        (vkinfer.ones(300, bool), np.ones(300, bool)),
        (vkinfer.full((2, 2), [7, 8]), np.full((2, 2), [7, 8])),
        (vkinfer.arange(5, 0, -2), np.arange(5, 0, -2)),
        (vkinfer.arange(0, 1, 0.25), np.arange(0, 1, 0.25, np.float32)),
    ]
    for tensor, expected in made:
        np.testing.assert_array_equal(tensor.numpy(), expected, strict=True)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: vkinfer.tensor(["a"]), "cannot hold"),
        (lambda: vkinfer.tensor(None), "cannot hold"),
        (lambda: vkinfer.tensor([[1], [1, 2]]), "inhomogeneous"),
        (lambda: vkinfer.tensor(np.ma.masked_array([1])), "mask"),
        (lambda: vkinfer.zeros(-1), "negative"),
        (lambda: vkinfer.zeros((1 << 20, 1 << 20)), "limit"),
        (lambda: vkinfer.ones((1 << 16, 1)) + vkinfer.ones(1 << 16), "limit"),
        (lambda: vkinfer.zeros(2, "float33"), "float33"),
        (lambda: vkinfer.zeros(2, device="no such card"), "No device matches"),
        (lambda: vkinfer.arange(1e18), "no tensor"),
        (lambda: vkinfer.Tensor(np.ones(2)), "vkinfer.tensor"),
        (lambda: vkinfer.from_dlpack([1]), "DLPack"),
        (lambda: vkinfer.zeros(2).fill_([1, 2]), "one number"),
        (lambda: vkinfer.zeros(2).copy_from(np.ones(3)), "cannot broadcast"),
        (lambda: vkinfer.zeros(2, int).copy_from(np.ones(2)), "astype"),
        (lambda: bool(vkinfer.zeros(2)), "not one number"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(vkinfer.Error, match=message):
        make()


def test_repr_reads_like_numpys_and_downloads_only_what_it_shows():
    small, large = vkinfer.arange(4).reshape(2, 2), vkinfer.arange(1_000_000)
    where, before = f"device={small.device.index})", vkinfer.memory().downloaded_bytes
    assert repr(small) == f"Tensor([[0, 1],\n        [2, 3]], dtype=int64, {where}"
    shown = "[     0,      1,      2, ..., 999997, 999998, 999999]"
    assert repr(large) == f"Tensor({shown}, shape=(1000000,), dtype=int64, {where}"
    assert vkinfer.memory().downloaded_bytes - before < 100
    assert f"{small.max().astype(np.float32) / 2:.2f}" == "1.50"


@pytest.mark.parametrize("dtype", [np.uint16, ml_dtypes.bfloat16, bool])
@pytest.mark.parametrize("through", [lambda t: pickle.loads(pickle.dumps(t)), copy.deepcopy, vkinfer.from_dlpack])
def test_copies_have_the_contents_and_their_own_storage(dtype, through):
    class Foreign:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    x = counting(3, 4, dtype=dtype)
    view = vkinfer.tensor(x)[:, ::-2]
    other = through(Foreign(view) if through is vkinfer.from_dlpack else view)
    view.fill_(0)
    assert (other.dtype, other.shape, other.numpy().tobytes()) == (x.dtype, (3, 2), x[:, ::-2].tobytes())


def test_pickles_name_only_the_public_interface():
    assert b"cvkinfer\ntensor\n" in pickle.dumps(vkinfer.ones(1), 2)


def test_numpy_takes_a_tensor_by_dlpack():
    assert np.from_dlpack(vkinfer.arange(3)).tolist() == [0, 1, 2]
    with pytest.raises(BufferError):
        vkinfer.arange(3).__dlpack__(copy=False)


def open_sum(**options):
    a, b, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 3]) for name in "aby")
    return vkinfer.InferenceSession(make_model([make_node("Add", ["a", "b"], ["y"])], [a, b], [y]), **options)


def test_sessions_chain_on_the_device():
    session, x = open_sum(), counting(3, 3)
    t = y = vkinfer.tensor(x)
    before = vkinfer.memory()
    for _ in range(3):
        (y,) = session.run(None, {"a": y, "b": t.T}, as_tensors=True)
    after = vkinfer.memory()
    assert (after.uploads, after.downloads) == (before.uploads, before.downloads)
    session.close()
    np.testing.assert_array_equal(y.numpy(), x + 3 * x.T)


@pytest.mark.parametrize("options", [{}, {"tune": True}, {"profile": True}, {"precision": "float16"}])
def test_sessions_take_a_mix_of_arrays_and_tensors(options):
    session, x = open_sum(**options), counting(2, 3)
    (y,) = session.run(None, {"a": x, "b": vkinfer.tensor(x)})
    np.testing.assert_array_equal(y, 2 * x, strict=True)
    assert session.run(None, {"a": x, "b": x}, as_tensors=True)[0].tolist() == y.tolist()
    if "profile" in options:
        assert len(session.profile().kernels) == 1


def test_sessions_refuse_tensors_that_do_not_fit(device):
    session, good, disposed = open_sum(), vkinfer.ones((2, 3)), vkinfer.ones((2, 3))
    session.run(None, {"a": good, "b": good})
    disposed.dispose()
    foreign = vkinfer.Tensor(DeviceArray.upload(private_device(device), counting(2, 3)))
    faults = {"has dtype int32": good.astype("i4"), "has shape": good.T, "disposed": disposed, "on device": foreign}
    for message, bad in faults.items():
        with pytest.raises(vkinfer.InputError, match=message):
            session.run(None, {"a": good, "b": bad})
    with pytest.raises(vkinfer.InputError, match="on device"):
        good + foreign
