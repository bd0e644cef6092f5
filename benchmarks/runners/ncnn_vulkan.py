"""ncnn's Vulkan back end. Its Python binding cannot keep an input on the device."""

import ncnn
import numpy as np

from benchmarks.cases import Array, Case, Feeds, with_float_mask
from benchmarks.runners import Loaded


def check() -> str:
    return f"ncnn {ncnn.__version__}"


def load(case: Case, *, precision: str, half_arithmetic: bool) -> Loaded:
    if ncnn.get_gpu_count() == 0:
        raise RuntimeError("ncnn finds no Vulkan device")
    net = ncnn.Net()
    # Winograd, packing, subgroup operations and cooperative matrices are on by default.
    net.opt.use_vulkan_compute = True
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = precision == "float16"
    net.opt.use_fp16_arithmetic = half_arithmetic
    if net.load_param(str(case.file("ncnn.param"))) != 0 or net.load_model(str(case.file("ncnn.bin"))) != 0:
        raise RuntimeError("ncnn cannot load the model that pnnx wrote: it has layers that ncnn lacks")

    def run(feeds: Feeds) -> Array:
        # ncnn reads tokens as 32-bit integers. The clone gives each channel the alignment that ncnn expects.
        arrays = [x.astype(np.int32) if x.dtype == np.int64 else x for x in with_float_mask(feeds).values()]
        with net.create_extractor() as extractor:
            for index, array in enumerate(arrays):
                extractor.input(f"in{index}", ncnn.Mat(array, batch_index=0).clone())
            status, output = extractor.extract("out0")
            if status != 0:
                raise RuntimeError(f"ncnn's extract returned {status}")
            return np.array(output.numpy(batch_index=0))

    return Loaded(ncnn.get_gpu_info(ncnn.get_default_gpu_index()).device_name(), run)
