import os
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock
from platformdirs import user_cache_path

GET_MODELS = Path(__file__).parents[1] / "examples" / "benchmarks" / "models.py"

# The tests compare with onnxruntime, which would otherwise report its use.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("FLOWRT_TEST_MODELS", str(user_cache_path("flowrt-models")))


@pytest.fixture(scope="session")
def model_path():
    """`model_path(name)` downloads or exports a model, unless an earlier run has left it."""
    folder = Path(os.environ["FLOWRT_TEST_MODELS"])

    def get(name):
        path = folder / f"{name}.onnx"
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):  # Parallel test processes want the same models.
            if not path.exists():
                subprocess.run([sys.executable, GET_MODELS, folder, name], check=True)
        return path

    return get


def pytest_runtest_setup(item):
    if sys.platform != "linux" and item.get_closest_marker("linux"):
        pytest.skip("it needs Linux")
