"""`flowrt.torch.session`, and `.pt2` files."""

import json
import pickle

import pytest

import flowrt
from flowrt import errors
from tests.cli.conftest import flowrt_command  # noqa: F401
from tests.support import assert_match, options

torch = pytest.importorskip("torch", reason="it needs the `torch` extra")
pytest.importorskip("onnxscript", reason="it needs the `torch` extra")

from flowrt.torch import session  # noqa: E402

nn = torch.nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
        self.head = nn.Linear(8, 4)

    def forward(self, images):
        features = self.stem(images).mean((2, 3))
        return {"logits": self.head(features), "features": features}


def check(opened, module, images):
    with torch.no_grad():
        expected = [y.numpy() for y in module(images).values()]
    assert_match(opened.run(None, {"images": images}), expected)


def test_a_session_has_the_modules_names_and_takes_any_batch():
    module = Net().eval()
    chosen = options(kernels="numpy", placement={"head*": "torch:cpu"})
    opened = session(module, torch.randn(1, 3, 8, 8), chosen)
    assert [arg.name for arg in opened.get_outputs()] == ["logits", "features"]
    assert [arg.shape for arg in opened.get_inputs()] == [["batch", 3, 8, 8]]
    assert opened.get_outputs()[0].shape == ["batch", 4]
    devices = {name: node["device"] for name, node in opened.plan().graph.nodes.items()}
    assert (devices["stem.0.Conv"], devices["head.Gemm"]) == ("cpu:0", "torch:cpu")
    before = pickle.loads(pickle.dumps(module))
    module.head.weight.data.zero_()
    for each in (opened, pickle.loads(pickle.dumps(opened))):
        check(each, before, torch.randn(5, 3, 8, 8))


def test_several_inputs_share_a_free_batch():
    module, x = nn.CosineSimilarity(), torch.randn(5, 3)
    opened = session(module, (x[:2].clone(), x[3:].clone()), options(False))
    assert [arg.shape for arg in opened.get_inputs()] == [["batch", 3]] * 2
    assert_match(opened.run(None, {"x1": x, "x2": x.exp()}), [module(x, x.exp()).numpy()])


def test_sizes_keep_the_names_that_they_are_given():
    free = {"input": {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim("batch")}}
    opened = session(nn.ReLU(), torch.zeros(2, 3), options(False), dynamic_shapes=free)
    assert opened.get_inputs()[0].shape == ["input_0", "batch"]


def test_a_floorplan_has_the_modules_names():
    example = {"images": torch.randn(1, 3, 32, 32)}
    opened = session(Net().eval(), example, options(placement={"*": "wse"}))
    assert "stem.0" in "".join(plan.svg() for plan in opened.plan().floorplans.values())


def test_a_batch_size_that_the_module_looks_at_is_fixed():
    class Choosy(nn.Module):
        def forward(self, x):
            return x + 1 if x.shape[0] > 3 else x - 1

    opened = session(Choosy(), (torch.zeros(2, 3),), options(False))
    with pytest.raises(errors.InvalidArgument, match="must have size 2 on axis 0"):
        opened.run(None, {"x": torch.zeros(5, 3)})


def test_a_module_that_cannot_be_exported_is_refused_with_the_cause():
    class Branching(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    with pytest.raises(errors.NotImplemented, match=r"cannot export it: .*data-dependent"):
        session(Branching(), torch.zeros(2))
    with pytest.raises(errors.NotImplemented, match=r"changes 'stem.1.*call eval\(\)"):
        session(Net(), torch.zeros(2, 3, 8, 8))


def test_the_commands_take_a_pt2_file_and_say_that_it_can_run_code(flowrt_command, caplog):  # noqa: F811
    module, images = Net().eval(), torch.randn(2, 3, 8, 8)
    free = ({0: torch.export.Dim("batch")},)
    torch.export.save(torch.export.export(module, (images,), dynamic_shapes=free), "net.pt2")
    check(flowrt.InferenceSession("net.pt2", options(False)), module, torch.randn(3, 3, 8, 8))
    assert "'net.pt2' can run code" in caplog.text
    planned = flowrt_command("plan", "net.pt2", "--kernels", "numpy", "--json")
    assert json.loads(planned.out)["partitions"]
    assert "can run code" in planned.err


def test_only_a_file_named_pt2_is_given_to_torch(tmp_path, monkeypatch):
    torch.save({"weights": torch.zeros(2)}, path := tmp_path / "checkpoint.pt2")
    with pytest.raises(errors.Fail, match=r"is not a file of torch.export.save"):
        flowrt.InferenceSession(path)
    monkeypatch.setattr(torch.export, "load", lambda *_: pytest.fail("it was loaded"))
    for source in (path.read_bytes(), path.rename(tmp_path / "model.onnx")):
        with pytest.raises(errors.InvalidProtobuf, match="PyTorch checkpoint"):
            flowrt.InferenceSession(source)
