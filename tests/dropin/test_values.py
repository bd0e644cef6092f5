"""`OrtValue` and IO binding. Where vkinfer is given a device, onnxruntime runs the same program on its CPU."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node

import vkinfer
from tests.dropin.support import MODEL, W, X, raises
from tests.support.models import make_model, single_node, value_info

pytestmark = pytest.mark.device


@pytest.fixture(params=["cpu", "cuda"])
def device_type_for(request):
    return lambda ort: request.param if ort is vkinfer else "cpu"


def facts(value):
    kinds = value.has_value(), value.is_tensor(), value.is_tensor_sequence(), value.is_sparse_tensor()
    sizes = value.shape(), value.tensor_size_in_bytes()
    return kinds, sizes, value.data_type(), value.element_type(), value.numpy(), np.asarray(value)


def test_values_describe_themselves(both, device_type_for):
    def program(ort):
        for array in (X, X.T, X[:0], X > 0, X.astype("f8"), X.astype("f2"), X.astype("i1"), np.array(3)):
            yield facts(ort.OrtValue.ortvalue_from_numpy(array, device_type_for(ort), 0))
        for kind in (np.int32, TensorProto.INT32):
            value = ort.OrtValue.ortvalue_from_shape_and_type([2, 3], kind, device_type_for(ort))
            value.update_inplace(X.astype(np.int32))
            yield facts(value)
        value.update_inplace(ort.OrtValue.ortvalue_from_numpy(X.T.astype(np.int32, order="C"), device_type_for(ort)))
        yield value.numpy()
        yield raises(RuntimeError, value.update_inplace, np.int32([1])), raises(TypeError, value.update_inplace, [1])

    both(program)


def test_values_on_the_host_share_memory(both):
    def program(ort):
        array = X.copy()
        for value in (ort.OrtValue.ortvalue_from_numpy(array), ort.OrtValue.from_dlpack(array)):
            array += 1
            yield value.numpy(), value.device_name(), value.data_ptr() == array.ctypes.data
            value.update_inplace(X)
            yield array
        yield ort.OrtValue.from_dlpack(array.__dlpack__()).numpy()
        bits = X.astype(ml_dtypes.bfloat16).view(np.uint16)
        value = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, TensorProto.BFLOAT16)
        yield value.data_type(), value.shape(), value.data_ptr() == bits.ctypes.data

    both(program)


def test_values_are_fed_and_returned(both, device_type_for):
    nodes = [make_node("SplitToSequence", ["x"], ["rows"])]
    sequences = make_model(nodes, {"x": X}, [value_info("rows", [X])]).SerializeToString()

    def program(ort):
        feeds = {"x": ort.OrtValue.ortvalue_from_numpy(X, device_type_for(ort))}
        session = ort.InferenceSession(MODEL)
        yield session.run(None, feeds)
        yield [(value.device_name(), facts(value)) for value in session.run_with_ort_values(None, feeds)]
        (rows,) = ort.InferenceSession(sequences).run_with_ort_values(["rows"], feeds)
        yield rows.is_tensor(), rows.is_tensor_sequence(), rows.data_type()

    both(program)


def test_a_binding_makes_outputs_in_the_order_bound(both, device_type_for):
    def program(ort):
        session = ort.InferenceSession(MODEL)
        binding = session.io_binding()
        binding.bind_cpu_input("x", X)
        yield raises(RuntimeError, session.run_with_iobinding, binding)
        binding.bind_output("negated", device_type_for(ort))
        binding.bind_output("sum")
        yield [value.has_value() for value in binding.get_outputs()]
        binding.synchronize_inputs()
        yield session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        yield [facts(value) for value in binding.get_outputs()]
        copies = binding.copy_outputs_to_cpu()
        copies[1][...] = 0
        yield copies, binding.copy_outputs_to_cpu()
        yield raises(RuntimeError, binding.bind_cpu_input, "absent", X)
        yield raises(ValueError, ort.InferenceSession(MODEL).run_with_iobinding, binding)
        yield raises(ValueError, binding.bind_output, "sum", buffer_ptr=X.ctypes.data)
        binding.clear_binding_outputs()
        binding.clear_binding_inputs()
        binding.bind_output("sum")
        yield raises(Exception, session.run_with_iobinding, binding), len(binding.get_outputs())

    both(program)


def test_a_binding_feeds_an_output_back_into_the_same_values(both, device_type_for):
    def program(ort):
        session = ort.InferenceSession(MODEL)
        binding = session.io_binding()
        first, second = (ort.OrtValue.ortvalue_from_numpy(X.copy(), device_type_for(ort)) for _ in range(2))
        for _ in range(3):
            binding.bind_ortvalue_input("x", first)
            binding.bind_ortvalue_output("sum", second)
            session.run_with_iobinding(binding, ort.RunOptions())
            yield first.numpy(), second.numpy()
            first, second = second, first
        second.update_inplace(-X)
        session.run_with_iobinding(binding)
        yield first.numpy()
        binding.bind_cpu_input("x", X[:1])
        yield raises(RuntimeError, session.run_with_iobinding, binding), first.numpy()

    both(program)


@pytest.mark.parametrize("rows", [2, 1])
def test_a_binding_follows_pointers(both, device_type_for, rows):
    def program(ort):
        session = ort.InferenceSession(MODEL)
        binding = session.io_binding()
        x, y = (ort.OrtValue.ortvalue_from_numpy(X.copy(), device_type_for(ort)) for _ in range(2))
        host = np.zeros_like(X)
        binding.bind_input("x", x.device_name(), 0, np.float32, (rows, 3), x.data_ptr())
        binding.bind_output("sum", y.device_name(), 0, TensorProto.FLOAT, [rows, 3], y.data_ptr())
        binding.bind_output("negated", element_type=np.float32, shape=[rows, 3], buffer_ptr=host.ctypes.data)
        for factor in (2, 3):
            x.update_inplace(X * factor)
            session.run_with_iobinding(binding)
            yield y.numpy(), host, binding.copy_outputs_to_cpu()

    both(program)


def test_an_out_of_range_index_fails_a_bound_run(both, device_type_for):
    proto, _ = single_node("Gather", [W, np.int64([0])], constants=[0])

    def program(ort):
        session = ort.InferenceSession(proto.SerializeToString())
        binding = session.io_binding()
        binding.bind_ortvalue_output(
            "y0", ort.OrtValue.ortvalue_from_shape_and_type([1], np.float32, device_type_for(ort))
        )
        for index in (7, 1):
            binding.bind_cpu_input("x1", np.int64([index]))
            yield raises(Exception, session.run_with_iobinding, binding)
        yield binding.copy_outputs_to_cpu()

    both(program)


def test_bound_values_never_cross_the_bus(device):
    session = vkinfer.InferenceSession(MODEL)
    tensor, binding = vkinfer.tensor(X), session.io_binding()
    result = vkinfer.OrtValue.ortvalue_from_shape_and_type(X.shape, np.float32, "cuda")
    binding.bind_ortvalue_input("x", vkinfer.OrtValue(tensor))
    binding.bind_ortvalue_output("sum", result)
    binding.bind_output("negated", "cuda")
    session.run_with_iobinding(binding)
    tensor += 1
    before = vkinfer.memory()
    session.run_with_iobinding(binding)
    after = vkinfer.memory()
    assert (after.uploads, after.downloads) == (before.uploads, before.downloads)
    assert [value.device_name() for value in binding.get_outputs()] == ["vulkan", "vulkan"]
    np.testing.assert_array_equal(result.numpy(), X + 1 + W)


def test_values_are_exported_and_copied(device_type_for):
    value = vkinfer.OrtValue.ortvalue_from_numpy(X, device_type_for(vkinfer))
    np.testing.assert_array_equal(np.from_dlpack(value), X)
    assert value.data_ptr() != pickle.loads(pickle.dumps(value)).data_ptr()


def test_strings_pass_through_a_binding():
    proto, feeds = single_node("StringConcat", [np.array(["a"], object), np.array(["é"], object)])
    session = vkinfer.InferenceSession(proto)
    binding = session.io_binding()
    for name, feed in feeds.items():
        binding.bind_cpu_input(name, feed)
    binding.bind_output("y0", "cuda")
    session.run_with_iobinding(binding)
    assert binding.copy_outputs_to_cpu()[0].tolist() == ["aé"]


def test_bad_pointers_and_values_are_refused():
    binding = vkinfer.InferenceSession(MODEL).io_binding()
    value = vkinfer.OrtValue.ortvalue_from_numpy(X, "cuda")
    dead = vkinfer.OrtValue.ortvalue_from_numpy(X, "cuda").data_ptr()
    turned = vkinfer.OrtValue(vkinfer.tensor(X).T)
    for device_type, kind, shape, pointer, message in [
        ("cuda", np.float32, X.shape, X.ctypes.data, "cannot reach the memory of CUDA"),
        ("cuda", np.float32, X.shape, dead, "living OrtValue"),
        ("cuda", np.float32, (1, 3), value.data_ptr() + 12, "living OrtValue"),
        ("cuda", np.float32, (3, 3), value.data_ptr(), "cannot hold"),
        ("cuda", np.float32, (1, 3), turned.data_ptr(), "not row-major"),
        ("cuda", np.int32, X.shape, value.data_ptr(), "cannot hold"),
        ("cpu", np.float32, X.shape, value.data_ptr(), "not an address"),
        ("cpu", np.float32, X.shape, 0, "not an address"),
        ("cpu", np.float32, X.shape, X, "must be an integer"),
        ("cpu", np.float32, (-1, 3), X.ctypes.data, "negative"),
        ("cpu", object, X.shape, X.ctypes.data, "cannot hold object"),
        ("tpu", np.float32, X.shape, X.ctypes.data, "device_type"),
    ]:
        with pytest.raises(vkinfer.Error, match=message):
            binding.bind_input("x", device_type, 0, kind, shape, pointer)
    with pytest.raises(vkinfer.InputError, match="ortvalue_from_numpy"):
        binding.bind_ortvalue_input("x", X)
    with pytest.raises(vkinfer.InputError, match="no output 'absent'"):
        binding.bind_output("absent")
    with pytest.raises(vkinfer.InputError, match="cannot write int32"):
        value.update_inplace(X.astype(np.int32))
