"""Makes an outline of a model's file: a copy without the large tensors, which protobuf would parse, copy and keep.

In the outline, each large tensor is external data that points at its `raw_data` in the original file. Only enough of
the protobuf wire format is decoded to find them: fields, their lengths, and the few kinds of message that can hold a
tensor.
"""

import secrets
from collections.abc import Iterator
from itertools import islice
from typing import BinaryIO, NamedTuple

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto

LARGE_BYTES = 1 << 14

OWN_FILE = secrets.token_hex(16)
"""The external data location that stands for the model's own file. It is random, so that no model can use it."""

_VARINT, _LENGTH = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_NESTED_MESSAGES: dict[type, dict[int, type]] = {
    ModelProto: {ModelProto.GRAPH_FIELD_NUMBER: GraphProto},
    GraphProto: {GraphProto.NODE_FIELD_NUMBER: NodeProto, GraphProto.INITIALIZER_FIELD_NUMBER: TensorProto},
    NodeProto: {NodeProto.ATTRIBUTE_FIELD_NUMBER: AttributeProto},
    AttributeProto: {AttributeProto.T_FIELD_NUMBER: TensorProto, AttributeProto.G_FIELD_NUMBER: GraphProto},
}
_MAX_DEPTH = 100
_MAX_FIELDS = 100_000
"""The most fields that are scanned. The rest are copied as they are, so that an oversized graph is refused quickly."""
_MAX_TENSOR_FIELDS = 100
"""A tensor with this many fields stores its elements one by one, and so has no `raw_data` to leave out."""


class _Field(NamedTuple):
    number: int
    start: int
    payload: int
    """The offset of the contents of a string or message. For a number, it equals `stop`."""
    stop: int


def outline(file: BinaryIO, size: int) -> bytes | None:
    """Return the serialised copy, or None if the file is not well formed."""
    try:
        return _message(file, ModelProto, 0, size, 0, iter(range(_MAX_FIELDS)))
    except ValueError:
        return None


def _message(file: BinaryIO, kind: type, start: int, stop: int, depth: int, budget: Iterator[int]) -> bytes:
    if kind is TensorProto:
        return _tensor(file, start, stop)
    if depth > _MAX_DEPTH:
        raise ValueError("messages are nested too deep")
    parts: list[bytes] = []
    copied = start
    for _, field in zip(budget, _fields(file, start, stop), strict=False):
        if field.stop - field.payload >= LARGE_BYTES and field.number in _NESTED_MESSAGES[kind]:
            inner = _message(file, _NESTED_MESSAGES[kind][field.number], field.payload, field.stop, depth + 1, budget)
            parts += _read(file, copied, field.start), _varint(field.number << 3 | _LENGTH), _varint(len(inner)), inner
            copied = field.stop
    return b"".join([*parts, _read(file, copied, stop)])


def _tensor(file: BinaryIO, start: int, stop: int) -> bytes:
    fields = list(islice(_fields(file, start, stop), _MAX_TENSOR_FIELDS))
    raw = [field for field in fields if field.number == TensorProto.RAW_DATA_FIELD_NUMBER]
    external = any(field.number == TensorProto.EXTERNAL_DATA_FIELD_NUMBER for field in fields)
    if external or len(fields) == _MAX_TENSOR_FIELDS or len(raw) != 1 or raw[0].stop - raw[0].payload < LARGE_BYTES:
        return _read(file, start, stop)
    reference = TensorProto(data_location=TensorProto.EXTERNAL)
    for key, value in {"location": OWN_FILE, "offset": raw[0].payload, "length": raw[0].stop - raw[0].payload}.items():
        reference.external_data.add(key=key, value=str(value))
    return _read(file, start, raw[0].start) + _read(file, raw[0].stop, stop) + bytes(reference.SerializeToString())


def _fields(file: BinaryIO, start: int, stop: int) -> Iterator[_Field]:
    while start < stop:
        file.seek(start)
        tag = _read_varint(file)
        wire = tag & 7
        if wire in _FIXED_BYTES:
            payload = end = file.tell() + _FIXED_BYTES[wire]
        elif wire in (_VARINT, _LENGTH):
            number = _read_varint(file)
            payload = file.tell()
            end = payload + (number if wire == _LENGTH else 0)
        else:
            raise ValueError("a field has no known type")
        if end > stop or tag >> 3 == 0:
            raise ValueError("a field has no number, or runs past its message")
        yield _Field(tag >> 3, start, payload, end)
        start = end


def _read(file: BinaryIO, start: int, stop: int) -> bytes:
    file.seek(start)
    return file.read(stop - start)


def _read_varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)
        if not byte:
            break
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return number
    raise ValueError("a number does not end")


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])
