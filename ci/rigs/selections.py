"""What each rig runs by default, and the part of that which CI has time for."""

_SMALL_NETWORKS = "tests/models/test_small_networks.py"

KERNELS = [
    _SMALL_NETWORKS,
    *(f"tests/kernels/{name}" for name in ("attention", "int8", "matmul", "recurrent", "reduce")),
]
"""The kernels that use subgroups, or whose tiles depend on the family."""

_FUSED_KERNELS = [
    "tests/compiler/codegen/test_pooling.py",
    "tests/compiler/codegen/test_producers.py",
    "tests/compiler/rewrites/test_upsampling.py",
]
MATRIX_UNITS = [*_FUSED_KERNELS, "tests/kernels/attention", "tests/kernels/matmul"]
"""The kernels that need NVIDIA's layout of cooperative matrices, and so run on no software driver."""
QUICK_MATRIX_UNITS = [
    *_FUSED_KERNELS,
    "tests/kernels/attention/test_flash.py::test_splits_of_the_keys_that_are_hidden_or_empty",
    "tests/kernels/matmul/test_bf16x6.py::test_infinities_and_nan",
    "tests/kernels/matmul/test_bf16x6.py::test_numbers_of_another_scale_keep_their_digits",
    "tests/kernels/matmul/test_stream.py::test_a_stem_gathers_its_windows_without_a_copy",
    "tests/kernels/matmul/test_direct.py::test_infinities_stay_in_their_windows_and_sizes_may_change",
]

WINDOWS = [
    *("tests/cli", "tests/dropin", "tests/faults", "tests/generation", "tests/gpu", "tests/launcher"),
    *("tests/nn/test_files.py", "tests/onnx/reading", "tests/test_session.py", _SMALL_NETWORKS),
]
"""The code that meets files, processes, threads and the driver."""

QUICK_WINDOWS = [
    "tests/cli/test_streams.py",
    "tests/launcher/test_windows.py",
    f"{_SMALL_NETWORKS}::test_a_product_of_bytes_is_exact",
]

QUICK_KERNELS = [_SMALL_NETWORKS]
QUICK_SWIFTSHADER = [
    _SMALL_NETWORKS,
    "tests/compiler/codegen/test_long_programs.py",
    "tests/kernels/attention/test_ragged_heads.py",
    "tests/onnx/lowerings/vision/test_sampling.py::test_suppression_is_not_repeated_after_its_count_is_read",
]
"""All but the first have long series of choices, which that compiler cannot take as branches."""
REPEATS = ("family-nvidia", "family-software")
"""These run Hopper's kernels, and those of the ordinary tests."""


def quick_models(gpu: str) -> list[str]:
    """A decoder needs twice as many pipelines as ViT does, so only the quickest compiler gets one."""
    return ["vit:float32:1", "vit:float16:1", *(["gpt2:int4:1", "llama-8b:Q4_K_M:1"] if gpu == "battlemage" else [])]
