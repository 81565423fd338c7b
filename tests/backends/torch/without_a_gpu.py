"""Stand-ins for a GPU: torch's meta device, which holds no data, and a recording CUDA graph."""

from contextlib import nullcontext

import pytest

from flowrt.device.backend import RunContext
from flowrt.schedule.tasks import Run
from tests.backends.torch.support import session, torch

TorchDispatchMode = pytest.importorskip("torch.utils._python_dispatch").TorchDispatchMode
tree_leaves = torch.utils._pytree.tree_leaves
aten = torch.ops.aten
# The calls that take a NumPy array to the device.
UPLOADING = aten._to_copy.default, aten.view.dtype, aten.detach.default, aten.empty.memory_format


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class OnlyOnDevice(TorchDispatchMode):
    """Fails on a call that mixes devices, computes on the host, or waits for a value."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags}
        # Indexing has the tag for the sake of Boolean indices, which fail on the meta device.
        assert not waits or func is aten.index.Tensor, f"{func} reads a value back"
        result = func(*args, **kwargs or {})
        uploads = func in UPLOADING
        for tensor in tensors_in(args, kwargs, result):
            assert tensor.is_meta or uploads, f"{func} has a tensor on {tensor.device}"
        return result


def run_on_meta(model, feeds):
    """Run each of the device's partitions on meta tensors, and check its results' shapes."""
    real, meta = (session(model, device)._engine for device in ("torch:cpu", "torch:meta"))
    values, variant = real.feeds.check(feeds)
    run, backend = Run(RunContext(torch.get_num_threads())), meta.backends["torch:meta"]
    for task, twin in zip(
        real.executable(variant).tasks, meta.executable(variant).tasks, strict=True
    ):
        values.update(task(run, values))
        if task.device == "torch:cpu" and task.name.startswith("partition"):
            given = [backend.to_device(values[name].numpy(), "torch:meta") for name in task.inputs]
            with OnlyOnDevice():
                results = twin.run(given, run)
            for name, result in zip(task.outputs, results, strict=True):
                assert result.tensor.is_meta
                assert (result.dtype, result.shape) == (values[name].dtype, values[name].shape)


class Stream:
    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        pass

    def synchronize(self):
        pass


class RecordingGraph(TorchDispatchMode):
    """As a CUDA graph does, it repeats the captured calls on the very same memory."""

    capturing = False

    def __init__(self):
        super().__init__()
        self.calls, self.replays = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in func.tags, f"{func} waits during a capture"
        result = func(*args, **kwargs or {})
        if not func.is_view:
            self.calls.append((func, args, kwargs or {}, result))
        return result

    def capture_begin(self, pool, capture_error_mode):
        RecordingGraph.capturing = True
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        RecordingGraph.capturing = False

    def replay(self):
        self.replays += 1
        for func, args, kwargs, results in self.calls:
            new = tensors_in(func(*args, **kwargs))
            for buffer, result in zip(tensors_in(results), new, strict=True):
                if buffer.data_ptr() != result.data_ptr():
                    buffer.copy_(result)

    def pool(self):
        return 0, 1


def use_recording_graphs(monkeypatch):
    """Make `torch:cpu` capture graphs. Returns the list that they are added to."""
    from flowrt.backends.torch import backend, run_state

    graphs, upload = [], run_state.upload

    def new_graph():
        graphs.append(RecordingGraph())
        return graphs[-1]

    def checked_upload(array, device):
        assert not RecordingGraph.capturing, "a capture cannot hold a copy from the host"
        return upload(array, device)

    monkeypatch.setattr(backend, "_WITH_GRAPHS", ("cpu",))
    monkeypatch.setattr(run_state, "upload", checked_upload)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", new_graph)
    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "current_stream", Stream)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    return graphs
