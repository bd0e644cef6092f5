import re
import struct

import numpy as np
import pytest

from vkinfer.core.errors import LaunchError
from vkinfer.gpu.shaders.manifest import Constant, ShaderBinding

TARGETS = ["vulkan1.0", "vulkan1.1", "vulkan1.3"]


@pytest.mark.parametrize("target", TARGETS)
def test_a_binding_is_writable_unless_every_alias_is_read_only(project, target):
    shader = project.shader(
        """
        layout(binding = 0) uniform Params { uint count; };
        layout(binding = 1) readonly buffer A { float a[]; };
        layout(binding = 1) readonly buffer A4 { vec4 a4[]; };
        layout(binding = 2) readonly buffer B { float b[]; };
        layout(binding = 2) buffer B4 { vec4 b4[]; };
        layout(binding = 4) writeonly buffer C { float c[]; };
        layout(binding = 5) buffer D { readonly uint size; float d[]; };
        """,
        "c[count] = a[0] + b[0];",
        target,
    )
    assert shader.bindings == (
        ShaderBinding(0, "uniform", False),
        ShaderBinding(1, "storage", False),
        ShaderBinding(2, "storage", True),
        ShaderBinding(4, "storage", True),
        ShaderBinding(5, "storage", True),
    )


def test_constants_have_their_ids_and_defaults(project):
    shader = project.shader("""
        layout(constant_id = 0) const uint MASK = 0xFFFFFFFFu;
        layout(constant_id = 7) const int SHIFT = -3;
        layout(constant_id = 2) const bool ON = true;
        layout(constant_id = 3) const bool OFF = false;
    """)
    expected = {"MASK": Constant(0, 2**32 - 1), "SHIFT": Constant(7, -3), "ON": Constant(2, 1), "OFF": Constant(3, 0)}
    assert shader.constants == expected


def test_capabilities_are_named(project):
    shader = project.shader(
        """
        #extension GL_KHR_cooperative_matrix : require
        #extension GL_KHR_memory_scope_semantics : require
        #extension GL_KHR_shader_subgroup_arithmetic : require
        #extension GL_EXT_shader_explicit_arithmetic_types : require
        layout(binding = 1) buffer A { float16_t halves[]; };
        """,
        "coopmat<float16_t, gl_ScopeSubgroup, 8, 8, gl_MatrixUseA> tile;"
        "coopMatLoad(tile, halves, 0, 8, gl_CooperativeMatrixLayoutRowMajor);"
        "halves[0] = halves[1] * float16_t(subgroupAdd(1.0));",
        "vulkan1.3",
    )
    assert shader.capabilities >= {"CooperativeMatrixKHR", "Float16", "GroupNonUniformArithmetic"}
    assert "StorageBuffer16BitAccess" in shader.capabilities
    assert "Int64" not in shader.capabilities


@pytest.mark.parametrize("target", TARGETS)
def test_a_literal_workgroup_size(project, target):
    shader = project.shader("layout(local_size_x = 8, local_size_y = 4) in;", target=target)
    assert shader.workgroup_size({}) == (8, 4, 1)
    assert (shader.shared_bytes({}), shader.params_size, shader.pack_params({})) == (0, 0, b"")


@pytest.mark.parametrize("target", TARGETS)
def test_a_workgroup_size_follows_its_constants(project, target):
    shader = project.shader(
        """
        layout(local_size_x_id = 0, local_size_y_id = 1, local_size_z = 2) in;
        layout(constant_id = 0) const uint THREADS = 64;
        shared float partial[gl_WorkGroupSize.x * gl_WorkGroupSize.y];
        """,
        target=target,
    )
    assert shader.workgroup_size({}) == (64, 1, 2)
    assert shader.workgroup_size({"THREADS": 16, "local_size_y": 3}) == (16, 3, 2)
    assert shader.shared_bytes({"THREADS": 16, "local_size_y": 3}) == 16 * 3 * 4


@pytest.mark.parametrize("target", TARGETS)
def test_the_driver_sees_the_same_default_workgroup_size_as_the_host(project, target):
    shader = project.shader(
        "layout(local_size_x_id = 0) in; layout(constant_id = 0) const uint THREADS = 77;", "", target
    )
    op_spec_constant = struct.pack("<HH", 50, 4)
    defaults = re.findall(op_spec_constant + b".{8}(.{4})", shader.code, re.DOTALL)
    assert len(defaults) >= 2
    assert set(defaults) == {struct.pack("<I", 77)}


@pytest.mark.parametrize(
    ("length", "expected"),
    [
        ("(U + 3) * U - 1", 129),
        ("U / 3 + U % 4", 5),
        ("(U << 3) + (U >> 1)", 85),
        ("(U & 6) + (U | 5) + (U ^ 3)", 26),
        ("~U >> 28", 15),
        ("(U - 11) / 0x10000000", 15),
        ("-S", 7),
        ("S / 2 + 10", 7),
        ("(S >> 1) + 10", 6),
        ("-S % 4", 3),
        ("uint(-S) + U", 17),
        ("uint(S < 1) + uint(S <= -7) * 2 + uint(S > 1) * 4 + uint(S >= 0) * 8", 3),
        ("uint(U < 10) + uint(U <= 10) * 2 + uint(U > 9) * 4 + uint(U >= 11) * 8", 6),
        ("U == 10 && !B ? 2 : 3", 2),
        ("U != 10 || B ? 2 : 3", 3),
        ("B != (U > 0) ? 5 : 6", 5),
        ("B ? 100 / (U - 10) : 4", 4),
    ],
)
def test_shared_array_lengths_are_computed_as_the_shader_would(project, length, expected):
    shader = project.shader(f"""
        layout(constant_id = 0) const uint U = 20;
        layout(constant_id = 1) const int S = -1;
        layout(constant_id = 2) const bool B = true;
        shared uint words[{length}];
    """)
    assert shader.shared_bytes({"U": 10, "S": -7, "B": 0}) == 4 * expected


def test_shared_memory_includes_padding_and_does_not_wrap(project):
    shader = project.shader("""
        layout(constant_id = 0) const uint N = 2;
        struct Pair { vec2 value; uint index; };
        shared bool flag;
        shared vec3 points[N][3];
        shared Pair pairs[N];
    """)
    assert shader.shared_bytes({}) == 16 + 2 * 3 * 16 + 2 * 16
    assert shader.shared_bytes({"N": 2**30}) == 16 + 64 * 2**30


def test_a_size_that_divides_by_zero_is_a_launch_error(project):
    shader = project.shader("layout(constant_id = 0) const uint N = 2; shared float tile[64 / N];")
    with pytest.raises(LaunchError, match="divides by zero"):
        shader.shared_bytes({"N": 0})


PARAMS = "layout(binding = 0, std140) uniform P { uint count; int step; float scale; uvec3 grid; ivec4 strides[2]; };"


def test_parameters_are_packed_by_std140_with_zero_for_the_rest(project):
    shader = project.shader(PARAMS)
    values = {"count": np.int64(-1), "scale": 0.5, "grid": (4, 2**32 - 1), "strides": np.array([1, -(2**31), 3, 4, 5])}
    expected = struct.pack("<Iif4x3I4x8i", 2**32 - 1, 0, 0.5, 4, 2**32 - 1, 0, 1, -(2**31), 3, 4, 5, 0, 0, 0)
    assert shader.params_size == 64
    assert shader.pack_params(values) == expected


def test_bad_parameters_are_refused_by_name(project):
    shader = project.shader(PARAMS)
    for name, value in [
        ("missing", 1),
        ("count", 2**32),
        ("count", 2**70),
        ("step", -(2**31) - 1),
        ("step", 1.5),
        ("step", None),
        ("scale", 1e39),
        ("scale", "1"),
        ("grid", (1, 2, 3, 4)),
        ("strides", [-1, 2**32]),
        ("strides", [[1, 2], [3, 4]]),
    ]:
        with pytest.raises(LaunchError, match=f'"one".*"{name}"'):
            shader.pack_params({name: value})


@pytest.mark.parametrize(
    ("declarations", "message"),
    [
        ("layout(binding = 0) uniform P { uint sizes[4]; };", "sizes: std140 pads"),
        ("layout(binding = 0) uniform P { mat4 transform; };", "transform must be"),
        ("layout(constant_id = 0) const float SCALE = 1.0;", "SCALE must be uint, int or bool"),
        ("layout(push_constant) uniform P { uint count; };", "push constants"),
        ("layout(set = 1, binding = 2) buffer A { float a[]; };", "descriptor set 0"),
        ("layout(binding = 0) uniform P { uint n; }; layout(binding = 0) buffer A { float a[]; };", "both"),
    ],
)
def test_an_interface_that_the_host_cannot_serve_fails_the_build(project, declarations, message):
    assert message in project.build_one(declarations).failed["one"]
