"""examples/ray_dataset.py, on a Ray instance of its own that talks only to this machine."""

import importlib.util
import json
import os
import select
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from tests.dropin.support import MODEL, W

pytestmark = [
    pytest.mark.device,
    pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="needs Ray, from the extra clients"),
]

EXAMPLE = Path(__file__).parents[2] / "examples" / "ray_dataset.py"
# Ray asks a cloud's metadata service about any TPU that it thinks it has found.
LAUNCHER = """
import runpy, sys, ray, vkinfer
count = min(len(vkinfer.devices()), 2)
print(count)
ray.init("local", num_cpus=1, num_gpus=count, resources={"TPU": 0}, include_dashboard=False, object_store_memory=2**28)
try:
    runpy.run_path(sys.argv.pop(1), run_name="__main__")
finally:
    ray.shutdown()
"""


def second_driver(manifest, folder):
    """The loader takes a copy of a software driver for another one, which makes two devices."""
    contents = json.loads(manifest.read_text())
    library = manifest.parent / contents["ICD"]["library_path"]
    if "lvp" in library.name and library.is_file():
        contents["ICD"]["library_path"] = str(shutil.copy(library, folder / "second.so"))
    (folder / "second.json").write_text(json.dumps(contents))
    return folder / "second.json"


@pytest.fixture
def environment(tmp_path):
    # Even with usage statistics off, Ray asks the metadata services which cloud it is on, unless it finds this file.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    variables = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    variables.pop("CUDA_VISIBLE_DEVICES", None)
    if os.path.isfile(variables.get("VK_DRIVER_FILES", "")):
        variables["VK_DRIVER_FILES"] += os.pathsep + str(second_driver(Path(variables["VK_DRIVER_FILES"]), tmp_path))
    # Ray's sockets need a short path. The proxy catches any request that a later Ray might still send.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short,
        socket.create_server(("127.0.0.1", 0)) as proxy,
    ):
        yield variables | {
            **dict.fromkeys(["HOME", "USERPROFILE"], str(tmp_path)),
            **dict.fromkeys(["http_proxy", "https_proxy"], f"http://127.0.0.1:{proxy.getsockname()[1]}"),
            "no_proxy": "127.0.0.1,localhost",
            "AWS_EC2_METADATA_DISABLED": "true",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On every system, this keeps Ray to loopback.
            "RAY_DATA_DEFAULT_WAIT_FOR_MIN_ACTORS_S": "200",  # Or the first to start might take every row.
            "RAY_TMPDIR": short,
            "RAY_memory_monitor_refresh_ms": "0",
        }
        assert not select.select([proxy], [], [], 0)[0], "Ray tried to reach another host"


def test_every_row_is_computed_once_and_every_device_works(tmp_path, environment):
    import pyarrow
    from pyarrow import parquet

    x = np.random.default_rng(0).normal(size=(1000, 3)).astype(np.float32)
    (tmp_path / "model.onnx").write_bytes(MODEL)
    (tmp_path / "inputs").mkdir()
    for part, rows in enumerate(np.array_split(np.arange(len(x)), 3)):
        parquet.write_table(pyarrow.table({"id": rows, "x": list(x[rows])}), tmp_path / "inputs" / f"{part}.parquet")

    paths = [tmp_path / name for name in ("model.onnx", "inputs", "results")]
    command = [sys.executable, "-c", LAUNCHER, EXAMPLE, *paths, "--batch-size", "7"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400, check=False)
    assert done.returncode == 0, done.stderr

    results = parquet.read_table(tmp_path / "results").sort_by("id").to_pydict()
    assert results["id"] == list(range(len(x)))
    np.testing.assert_array_equal(results["sum"], x + W)
    np.testing.assert_array_equal(results["negated"], -x)
    assert len(set(results["device"])) == int(done.stdout.split()[0])
