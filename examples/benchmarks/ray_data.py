"""The LightGBM job of `cluster.py` in Ray Data, which starts this in an environment of its own.

    python ray_data.py MODEL WORKERS

Each line of standard input is a source and an output, with a tab between them.

Ray's usage reports and cloud detection are switched off here. Its native processes may still point
a socket at a public DNS server to learn their own address, and no setting is known to stop that.
"""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

# Have Ray listen on 127.0.0.1, and let neither library report its use.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime
import ray


def score(batch: dict[str, np.ndarray], model: str) -> dict[str, np.ndarray]:
    """Each of Ray's worker processes keeps one session."""
    if not hasattr(onnxruntime, "kept_session"):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        onnxruntime.kept_session = onnxruntime.InferenceSession(model, options)
    features = np.stack([column for name, column in batch.items() if name != "id"], 1)
    label, chances = onnxruntime.kept_session.run(None, {"features": features})
    return {"id": batch["id"], "label": label, "p0": chances[:, 0], "p1": chances[:, 1]}


def main(home: str) -> None:
    # Without this file Ray asks the clouds' metadata addresses where it runs, statistics or not.
    os.environ["HOME"] = home
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    model, workers = sys.argv[1:]
    local = {"address": "local", "_node_ip_address": "127.0.0.1", "include_dashboard": False}
    # If it found a TPU, Ray would ask Google's metadata address about it.
    ray.init(num_cpus=int(workers), resources={"TPU": 0}, logging_level="error", **local)
    ray.data.DataContext.get_current().enable_progress_bars = False
    for line in sys.stdin:
        source, output = line.rstrip("\n").split("\t")
        rows = ray.data.read_parquet(source)
        rows.map_batches(score, batch_size=None, fn_args=[model]).write_parquet(output)
        print("finished", flush=True)
    ray.shutdown()


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        main(folder)
