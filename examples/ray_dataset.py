"""Run a model over a Parquet dataset on every GPU of a Ray cluster, with one session in each actor.

    pip install "ray[data]"
    python examples/ray_dataset.py model.onnx inputs/ results/

The dataset has a column for each of the model's inputs, and a row for each sample. The results have its other columns,
the model's outputs, and the device that computed them; their rows come in any order. Set RAY_ADDRESS to use a running
cluster, whose machines all need vkinfer and both folders. Where Ray does not count a machine's GPUs, start it there
with `ray start --num-gpus N`.
"""

import argparse
import socket
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import vkinfer

try:
    import ray
except ImportError:
    sys.exit('This example needs Ray: pip install "ray[data]"')


class Predictor:
    """An actor's state. Ray makes one on each GPU, and calls it with one batch after another."""

    def __init__(self, model: Any, precision: Any) -> None:
        # Ray sets CUDA_VISIBLE_DEVICES, which Vulkan ignores. Its GPU ids count from zero on each machine, as ours do.
        index = int(ray.get_gpu_ids()[0])
        self.session = vkinfer.InferenceSession(ray.get(model), device=index, precision=precision)
        self.device = f"{socket.gethostname()}, {self.session.device.index}: {self.session.device.name}"

    def __call__(self, batch: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        names = [entry.name for entry in self.session.get_inputs() if entry.name in batch]
        # A column of lists arrives as an array of arrays.
        feeds = {name: np.array(batch[name].tolist()) if batch[name].dtype == object else batch[name] for name in names}
        outputs = self.session.run(None, feeds)
        results = {entry.name: output for entry, output in zip(self.session.get_outputs(), outputs, strict=True)}
        others = {name: column for name, column in batch.items() if name not in feeds}
        return {**others, **results, "device": np.full(len(outputs[0]), self.device)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="an ONNX file without external data, whose first axes are free")
    parser.add_argument("inputs")
    parser.add_argument("results")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--precision", choices=["float32", "float16"], default="float32")
    arguments = parser.parse_args()
    try:
        model = arguments.model.read_bytes()
    except OSError as error:
        sys.exit(f"Cannot read {arguments.model}: {error.strerror}")

    if not ray.is_initialized():
        ray.init()
    gpus = int(ray.cluster_resources().get("GPU", 0))
    if not gpus:
        sys.exit("Ray knows of no GPU. Start it first, with: ray start --head --num-gpus N")
    # An actor gets a block at a time, and Ray would make one block of a small dataset.
    blocks = ray.data.read_parquet(arguments.inputs).repartition(target_num_rows_per_block=8 * arguments.batch_size)
    blocks.map_batches(
        Predictor,
        fn_constructor_args=(ray.put(model), arguments.precision),
        batch_size=arguments.batch_size,
        compute=ray.data.ActorPoolStrategy(size=gpus),
        num_gpus=1,
        num_cpus=0,  # Actors that held every core would leave none to read the dataset.
    ).write_parquet(arguments.results)


if __name__ == "__main__":
    main()
