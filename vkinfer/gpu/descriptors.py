"""The parameter buffer and the descriptor sets of a recording."""

from collections.abc import Sequence
from dataclasses import dataclass

from vkinfer.core.errors import Error
from vkinfer.core.shapes import round_up
from vkinfer.gpu.api import Handle, check, struct, vk
from vkinfer.gpu.commands import Dispatch
from vkinfer.gpu.features import BINDING_GRANULE
from vkinfer.gpu.frames import Frame
from vkinfer.gpu.memory import ALIGNMENT, Buffer
from vkinfer.gpu.pipelines import Pipeline
from vkinfer.gpu.validation import launch_error

_DUMMY_BYTES = ALIGNMENT


@dataclass(frozen=True)
class Parameters:
    """The contents of a recording's own buffer. Its first bytes are zeros, which stand in for absent inputs."""

    data: bytes
    blocks: list[tuple[int, int]]
    """The offset and size of each dispatch's uniform block."""
    empty_outputs: int
    """How many written bindings have no bytes. Vulkan cannot bind that, so each gets scratch space after `data`."""

    @property
    def buffer_bytes(self) -> int:
        return len(self.data) + self.empty_outputs * _DUMMY_BYTES


def pack_parameters(dispatches: Sequence[Dispatch], pipelines: Sequence[Pipeline], alignment: int) -> Parameters:
    data, blocks, empty_outputs = bytearray(_DUMMY_BYTES), [], 0
    packed: dict[tuple[str, int], bytes] = {}  # The layers of a model often share one mapping.
    for dispatch, pipeline in zip(dispatches, pipelines, strict=True):
        key = (dispatch.shader, id(dispatch.params))
        if key not in packed:
            try:
                packed[key] = pipeline.kernel.shader.pack_params(dispatch.params)
            except Error as error:
                raise launch_error(dispatch, str(error).rstrip(".")) from error
        block = packed[key]
        size = round_up(len(block), alignment) or alignment
        blocks.append((len(data), size))
        data += block.ljust(size, b"\0")
        for span, written in zip(dispatch.bindings, pipeline.kernel.writable, strict=False):
            if written and span and not span.size:
                empty_outputs += 1
    return Parameters(bytes(data) + bytes(-len(data) % ALIGNMENT), blocks, empty_outputs)


def allocate_sets(device: Handle, frame: Frame, pipelines: Sequence[Pipeline]) -> Handle:
    count = len(pipelines)
    storage_count = sum(len(pipeline.kernel.writable) for pipeline in pipelines)
    sizes = [(vk.VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER, count), (vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, storage_count or 1)]
    pool = frame.create("DescriptorPool", maxSets=count, poolSizeCount=len(sizes), pPoolSizes=sizes)
    layouts = vk.ffi.new("VkDescriptorSetLayout[]", [pipeline.set_layout for pipeline in pipelines])
    info = struct("VkDescriptorSetAllocateInfo", descriptorPool=pool, descriptorSetCount=count, pSetLayouts=layouts)
    sets = vk.ffi.new("VkDescriptorSet[]", count)
    check(vk.vkAllocateDescriptorSets(device, info, sets), "allocate descriptor sets")
    return sets


def write_sets(
    device: Handle,
    sets: Handle,
    launches: Sequence[tuple[Dispatch, Pipeline]],
    parameters: Parameters,
    own: Buffer,
) -> None:
    """Fill every set in one call. `own` is the buffer that holds `parameters`."""
    dummy = (own.block.handle, own.start, _DUMMY_BYTES)
    scratch = own.start + len(parameters.data)
    ranges = []
    for (dispatch, pipeline), (offset, size) in zip(launches, parameters.blocks, strict=True):
        ranges.append((own.block.handle, own.start + offset, size))
        writable = pipeline.kernel.writable
        for span, written in zip(dispatch.bindings, writable, strict=False):
            if span and span.size:
                buffer, offset, size = span
                ranges.append((buffer.block.handle, buffer.start + offset, size + -size % BINDING_GRANULE))
            elif written:
                ranges.append((own.block.handle, scratch, _DUMMY_BYTES))
                scratch += _DUMMY_BYTES
            else:
                ranges.append(dummy)
        ranges += [dummy] * (len(writable) - len(dispatch.bindings))

    infos = vk.ffi.new("VkDescriptorBufferInfo[]", ranges)
    kind, null = vk.VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET, vk.ffi.NULL
    uniform, storage = vk.VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER, vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
    writes, position = [], 0
    for descriptor_set, (_, pipeline) in zip(sets, launches, strict=True):
        count = len(pipeline.kernel.writable)
        writes.append((kind, null, descriptor_set, 0, 0, 1, uniform, null, infos + position))
        if count:  # A write that is longer than its binding runs on into the next ones.
            writes.append((kind, null, descriptor_set, 1, 0, count, storage, null, infos + (position + 1)))
        position += 1 + count
    vk.vkUpdateDescriptorSets(device, len(writes), vk.ffi.new("VkWriteDescriptorSet[]", writes), 0, null)
