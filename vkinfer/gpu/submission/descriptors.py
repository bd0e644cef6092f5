"""The descriptor sets of a recording."""

from collections.abc import Sequence

from vkinfer.gpu.memory.allocator import Buffer
from vkinfer.gpu.submission.commands import Dispatch
from vkinfer.gpu.submission.frames import Frame
from vkinfer.gpu.submission.parameters import DUMMY_BYTES, Parameters
from vkinfer.gpu.submission.pipelines import Pipeline
from vkinfer.gpu.vulkan.api import Handle, check, struct, vk
from vkinfer.gpu.vulkan.features import BINDING_GRANULE


def allocate_sets(device: Handle, frame: Frame, pipelines: Sequence[Pipeline]) -> Handle:
    count = len(pipelines)
    storage_count = sum(len(pipeline.specialised.writable) for pipeline in pipelines)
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
    parameter_buffer: Buffer,
) -> None:
    """Fill every descriptor set with one Vulkan call. `parameter_buffer` holds the data of `parameters`."""
    dummy = (parameter_buffer.block.handle, parameter_buffer.start, DUMMY_BYTES)
    scratch = parameter_buffer.start + len(parameters.data)
    ranges = []
    for (dispatch, pipeline), (offset, size) in zip(launches, parameters.blocks, strict=True):
        ranges.append((parameter_buffer.block.handle, parameter_buffer.start + offset, size))
        writable = pipeline.specialised.writable
        for span, written in zip(dispatch.bindings, writable, strict=False):
            if span and span.size:
                buffer, offset, size = span
                ranges.append((buffer.block.handle, buffer.start + offset, size + -size % BINDING_GRANULE))
            elif written:
                ranges.append((parameter_buffer.block.handle, scratch, DUMMY_BYTES))
                scratch += DUMMY_BYTES
            else:
                ranges.append(dummy)
        ranges += [dummy] * (len(writable) - len(dispatch.bindings))

    infos = vk.ffi.new("VkDescriptorBufferInfo[]", ranges)
    kind, null = vk.VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET, vk.ffi.NULL
    uniform, storage = vk.VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER, vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
    writes, position = [], 0
    for descriptor_set, (_, pipeline) in zip(sets, launches, strict=True):
        count = len(pipeline.specialised.writable)
        writes.append((kind, null, descriptor_set, 0, 0, 1, uniform, null, infos + position))
        if count:  # A write that is longer than its binding runs on into the next ones.
            writes.append((kind, null, descriptor_set, 1, 0, count, storage, null, infos + (position + 1)))
        position += 1 + count
    vk.vkUpdateDescriptorSets(device, len(writes), vk.ffi.new("VkWriteDescriptorSet[]", writes), 0, null)
