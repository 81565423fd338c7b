import os
import subprocess
import sys

PROGRAM = """
import importlib.metadata, importlib.util, multiprocessing, sys

import neighbour
import onnxruntime as ort
import onnxruntime.backend
from onnxruntime.capi import _pybind_state
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, NoSuchFile
from onnxruntime.transformers.io_binding_helper import TypeHelper


def report():
    print(ort.InferenceSession.__module__.split(".")[0], flush=True)


if __name__ == "__main__":
    assert sys.argv[1:] == ["--flag", "two words"]
    assert importlib.util.find_spec("onnxruntime").name == "onnxruntime"
    assert importlib.metadata.version("onnxruntime") == ort.__version__ == "1.32.0"
    assert TypeHelper.ort_type_to_numpy_type("tensor(int64)").__name__ == "int64"
    assert ort.backend.supports_device("CPU") and ort.package_name == "onnxruntime"
    ort.disable_telemetry_events()
    ort.preload_dlls(cuda=False)
    arena = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    memory = ort.OrtMemoryInfo("Cpu", arena, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg(0, -1, -1, -1))
    try:
        ort.InferenceSession("missing.onnx", ort.SessionOptions())
    except NoSuchFile:
        report()
    child = multiprocessing.get_context("spawn").Process(target=report)
    child.start()
    child.join()
    sys.exit(3)
"""


def python(*arguments, **variables):
    command, environment = [sys.executable, *arguments], os.environ | variables
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


def test_an_unchanged_script_and_its_children_get_flowrt(tmp_path):
    (tmp_path / "script.py").write_text(PROGRAM)
    (tmp_path / "neighbour.py").touch()
    done = python("-m", "flowrt.as_onnxruntime", tmp_path / "script.py", "--flag", "two words")
    assert (done.returncode, done.stdout.split()) == (3, ["flowrt", "flowrt"]), done.stderr


def test_the_alias_takes_over_from_an_imported_onnxruntime_and_keeps_its_tools():
    code = """
import onnxruntime as real, flowrt, onnx.parser
flowrt.install_as_onnxruntime()
flowrt.install_as_onnxruntime()
import onnxruntime
from onnxruntime.quantization import quantize_dynamic
assert onnxruntime.InferenceSession is flowrt.InferenceSession is not real.InferenceSession

model = onnx.parser.parse_model(
    '<ir_version: 10, opset_import: ["": 18]>'
    'g () => (float[4] y) { y = RandomNormal<shape=[4]>() }'
)
def draw(seed):
    onnxruntime.set_seed(seed)
    return onnxruntime.InferenceSession(model).run(None, {})[0].tolist()
assert draw(1) == draw(1) != draw(2)
"""
    done = python("-c", code)
    assert done.returncode == 0, done.stderr


def test_the_stand_in_lists_no_wafer_and_has_the_inner_names():
    code = """
import flowrt
flowrt.install_as_onnxruntime()
import onnxruntime as ort
from onnxruntime.capi import _pybind_state as C
from onnxruntime.capi.onnxruntime_inference_collection import OrtDevice
from onnxruntime.capi.onnxruntime_pybind11_state import (
    DeviceReset, ModelLoadCanceled, ModelRequiresCompilation, OrtValueVector
)
for module in (ort, C):
    assert module.get_available_providers() == ["CPUExecutionProvider"]
    assert module.get_all_providers() == ["CPUExecutionProvider"]
    assert module.OrtDevice is OrtDevice is flowrt.OrtDevice
assert flowrt.get_available_providers()[-1] == "WSEExecutionProvider"
"""
    done = python("-c", code)
    assert done.returncode == 0, done.stderr


FIND_LIBRARY = """
import importlib.resources, importlib.util, subprocess, sys
from pathlib import Path

# As onnxruntime-genai does, perhaps before anything has imported onnxruntime.
folders = [importlib.util.find_spec("onnxruntime").submodule_search_locations[0]]
import onnxruntime as ort
folders += [ort.__path__[0], Path(ort.__file__).parent, Path(ort.capi.__file__).parents[1]]
folders.append(importlib.resources.files("onnxruntime"))
assert all(any(Path(folder, "capi").glob("*onnxruntime_providers_shared*")) for folder in folders)
assert ort.capi.onnxruntime_pybind11_state.InferenceSession.__module__.startswith("flowrt")
print(sys.customized, flush=True)
if not sys.argv[1:]:
    subprocess.run([sys.executable, __file__, "child"], check=True)
"""


def test_programs_and_their_children_find_the_real_packages_files(tmp_path):
    (tmp_path / "script.py").write_text(FIND_LIBRARY)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.customized = 'kept'")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    done = python("-m", "flowrt.as_onnxruntime", tmp_path / "script.py", PYTHONPATH=path)
    assert (done.returncode, done.stdout.split()) == (0, ["kept", "kept"]), done.stderr


def test_the_stand_in_needs_no_real_package():
    code = """
import sys, flowrt, flowrt.backend
sys.path[:] = [entry for entry in sys.path if "-packages" not in entry]
flowrt.install_as_onnxruntime()
import onnxruntime.backend, onnxruntime.transformers.io_binding_helper
assert "alias" in onnxruntime.__path__[0] and "alias" in onnxruntime.__file__
"""
    done = python("-c", code)
    assert done.returncode == 0, done.stderr


def test_the_quantizers_preprocessing_works_through_the_stand_in(tmp_path):
    code = """
import sys, flowrt, numpy as np, onnx, onnx.parser
flowrt.install_as_onnxruntime()
from onnxruntime.quantization.shape_inference import quant_pre_process

source, saved = sys.argv[1] + "/source.onnx", sys.argv[1] + "/saved.onnx"
model = onnx.parser.parse_model(
    '<ir_version: 10, opset_import: ["": 18]>'
    'g (float[1,40] x) => (float[1,40] y) { y = MatMul(x, w) }'
)
w = np.arange(1600, dtype="f").reshape(40, 40)
model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
onnx.save(model, source)
for given, external in [(source, False), (source, True), (model, False)]:
    quant_pre_process(given, saved, skip_symbolic_shape=True, save_as_external_data=external)
    assert (onnx.numpy_helper.to_array(onnx.load(saved).graph.initializer[0]) == w).all()
"""
    done = python("-c", code, tmp_path)
    assert done.returncode == 0 and "Failed" not in done.stderr, done.stderr
