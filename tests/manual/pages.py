"""What each page of the manual assumes that its reader has, and which blocks cannot be run.

With `online`, a page gets the real models that it names. Otherwise it gets small stand-ins, and
the blocks that would download are left out.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx

import flowrt
from tests.manual.reader import ROOT, Reader, blocks
from tests.support import normal, parse

DIGITS = "flowrt/demo/digits.onnx"

NOT_RUN = {
    r"python3 -m venv|\bpytest ": "it runs the tests, or sets up what `.ci/run` does",
    "examples/benchmarks/": "it times large models",
}
DOWNLOADS = "hf://|hf download|minilm.onnx|all-MiniLM|import tritonclient|A.kgraph"

SETUPS = {}


def page(*names):
    return lambda setup: SETUPS.update(dict.fromkeys(names, setup))


def follow(name, online):
    shutil.copytree(ROOT / "flowrt/demo", "flowrt/demo")
    shutil.copytree(ROOT / "examples", "examples")
    with Reader() as reader:
        # A setup may return a check of what the page has left behind.
        check = SETUPS[name](reader, online)
        for block in blocks(name):
            if not re.search("|".join([*NOT_RUN, *[DOWNLOADS] * (not online)]), block.text):
                reader.follow(block)
        if check:
            check()


def digit_images():
    return np.load("flowrt/demo/test_digits.npz")["images"][:, None].astype(np.float32)


def real_model(name, path):
    models = os.environ["FLOWRT_TEST_MODELS"]
    subprocess.run([sys.executable, "examples/benchmarks/models.py", models, name], check=True)
    Path(path).symlink_to(Path(models, f"{name}.onnx"))


def resnet(online):
    if online:
        return real_model("resnet50", "resnet50.onnx")
    model = """g (float[batch,3,224,224] pixel_values) => (float[batch,8] logits) {
        a = Conv <strides = [8, 8]> (pixel_values, w)  b = GlobalAveragePool(a)  logits = Flatten(b)
    }"""
    return onnx.save(parse(model, w=normal(8, 3, 8, 8)), "resnet50.onnx")


def exported(repository, task, folder, stand_in, online):
    """With the command that the page on pipelines gives."""
    if not online:
        return stand_in(Path(folder))
    kept = Path(os.environ["FLOWRT_TEST_MODELS"], "manual", folder)
    if not (kept / "model.onnx").exists():
        command = ["optimum-cli", "export", "onnx", "--model", repository, "--task", task, kept]
        subprocess.run(command, check=True)
    return Path(folder).symlink_to(kept)


def smollm2(online):
    from tests.pipelines.generation.models import genai_folder

    repository, task = "HuggingFaceTB/SmolLM2-135M-Instruct", "text-generation-with-past"
    exported(repository, task, "smollm2", genai_folder, online)


def articles():
    import pandas

    Path("articles").mkdir()
    texts = [f"Article {number} is about cats." for number in range(300)]
    pandas.DataFrame({"id": range(300), "text": texts}).to_parquet("articles/0.parquet")


def bucket(reader):
    """The test has made one, on a mock."""
    reader.replacements["s3://bucket"] = os.environ["BUCKET"]
    return os.environ["BUCKET"]


def upload(path, url):
    import fsspec

    fsspec.filesystem("s3").put_file(path, url)


@page(
    "docs/tutorial.md",
    "docs/development/adding-a-rewrite.md",
    "docs/guides/custom-operators.md",
    "docs/guides/debugging.md",
    "docs/guides/export-c.md",
    "docs/reference/webnn.md",
)
def _(reader, online):
    pass


@page("README.md")
def _(reader, online):
    articles()


@page("docs/guides/back-ends.md")
def _(reader, online):
    if online:
        install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", "site"]
        subprocess.run([*install, "./examples/flowrt-ort"], check=True)
        os.environ["PYTHONPATH"] = str(Path("site").resolve())

    def check():
        options = flowrt.SessionOptions(placement={"*": "negating"})
        session = flowrt.InferenceSession(parse("g (float[1] x) => (y) { y = Neg(x) }"), options)
        assert session.run(None, {"x": np.float32([2])})[0] == -2
        assert "negating" in repr(session.plan().graph.nodes["Neg_0"]["device"])

    return check


@page("docs/clusters.md")
def _(reader, online):
    shutil.copy(DIGITS, "model.onnx")
    reader.names["batches"] = [{"images": part} for part in np.split(digit_images(), 4)]


@page("docs/from-onnxruntime.md")
def _(reader, online):
    model = parse("g (float[1,4] past) => (float[1,4] present) { present = Neg(past) }")
    reader.names |= {"session": flowrt.InferenceSession(model), "cache_shape": (1, 4)}


@page("docs/development/wafer-contest.md")
def _(reader, online):
    if online:
        shutil.copy(Path(os.environ["FLOWRT_TEST_DATA"], "wse/ispd2020/A.kgraph"), ".")


def local_client(reader):
    from distributed import Client

    local = {"host": "127.0.0.1", "dashboard_address": None, "processes": False, "protocol": "tcp"}
    client = Client(n_workers=1, threads_per_worker=1, **local)
    reader.names["client"] = reader.enter_context(client)
    reader.replacements["tcp://HOST:8786"] = client.scheduler.address


@page("docs/guides/data-sets.md")
def _(reader, online):
    import pandas

    model = parse("g (float[N] clicks) => (float[N] score) { score = Sigmoid(clicks) }")
    onnx.save(model, "model.onnx")
    pandas.DataFrame({"id": [7, 8], "clicks": np.float32([0, 99])}).to_parquet("events.parquet")
    upload("events.parquet", f"{bucket(reader)}/events/0.parquet")
    local_client(reader)
    # The two ways to run the job would otherwise meet in one folder.
    reader.replacements["/scores/ "] = "/by-command/ "

    def check():
        assert reader.names["scores"].compute().to_dict("list") == {"id": [7, 8], "score": [0.5, 1]}

    return check


@page("docs/guides/generation.md")
def _(reader, online):
    smollm2(online)
    reader.names["messages"] = [{"role": "user", "content": "Hello"}]


@page("docs/guides/gpu.md")
def _(reader, online):
    """On torch's CPU device, whose values are bound as those of "cpu"."""
    import torch

    model = parse("g (float[N,4] images) => (float[N,4] logits) { logits = Relu(images) }")
    onnx.save(model, "model.onnx")
    reader.names |= {"torch": torch, "images": torch.ones(2, 4)}
    reader.replacements |= {'device="cuda"': 'device="torch:cpu"', '"cuda")': '"cpu")'}


@page("docs/guides/parallelism.md")
def _(reader, online):
    local_client(reader)

    def check():
        assert reader.names["future"].result()[0].shape == (360, 10)

    return check


@page("docs/guides/pipelines.md")
def _(reader, online):
    from PIL import Image

    from tests.pipelines.folders import image_folder, text_folder

    articles()
    Path("photos").mkdir()
    for path in ("dahlia.jpg", "photos/a.jpg", "photos/b.jpg"):
        Image.new("RGB", (40, 30), "red").save(path)
    upload("dahlia.jpg", f"{bucket(reader)}/temple.jpg")
    exported("microsoft/resnet-50", "image-classification", "resnet-50", image_folder, online)
    name, task = "ms-marco-MiniLM-L6-v2", "text-classification"
    exported(f"cross-encoder/{name}", task, name, lambda path: text_folder(path, "score"), online)
    onnx.save(parse("g (float[N,H,W,3] x) => (float[N,H,W,3] y) { y = Relu(x) }"), "model.onnx")
    [own] = (b.text for b in blocks("docs/guides/pipelines.md") if "class Peak" in b.text)
    Path("peak.py").write_text(own)
    reader.names["passages"] = ["Click on the link.", "A cat sleeps."]


@page("docs/guides/profiling.md")
def _(reader, online):
    if online:
        real_model("minilm", "minilm.onnx")


@page("docs/guides/pytorch.md")
def _(reader, online):
    import torch

    class Net(torch.nn.Linear):
        def forward(self, images):
            return super().forward(images).relu()

    images = torch.ones(2, 4)
    reader.names |= {"torch": torch, "model": Net(4, 3), "images": images, "batch": images.numpy()}


@page("docs/guides/quantized-models.md")
def _(reader, online):
    if online:
        real_model("smollm2-int4", "model.onnx")
    else:
        smollm2(online)
        shutil.copy("smollm2/model.onnx", ".")
        reader.replacements |= {"3, 2048, 64": "2, 256, 8", "504, 3575, 282, 4649, 314": "5, 6, 7"}


@page("docs/guides/serving.md")
def _(reader, online):
    from tests.pipelines.folders import text_folder

    resnet(online)
    smollm2(online)
    exported("intfloat/e5-small-v2", "feature-extraction", "e5", text_folder, online)
    subprocess.run([sys.executable, "examples/train_churn_model.py"], check=True)
    Path("models/digits/1").mkdir(parents=True)
    shutil.copy(DIGITS, "models/digits/1/model.onnx")
    reader.names["images"] = normal(2, 3, 224, 224)


@page("docs/guides/wafer.md")
def _(reader, online):
    resnet(online)
    if online:
        real_model("smollm2", "smollm2.onnx")
    else:
        reader.replacements["smollm2.onnx"] = "examples/benchmarks/llama3-8b.json"
        reader.unchecked = "flowrt place"


@page("docs/reference/api.md")
def _(reader, online):
    onnx.save(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"), "model.onnx")
    reader.names["x"] = normal(2)


@page("docs/reference/models.md")
def _(reader, online):
    shutil.copy(DIGITS, "model.onnx")
    upload("model.onnx", f"{bucket(reader)}/model.onnx")
    reader.names |= {"model_bytes": Path(DIGITS).read_bytes(), "model_proto": onnx.load(DIGITS)}
    reader.names |= {"options": flowrt.SessionOptions(), "folder": "."}
    model = "Xenova/all-MiniLM-L6-v2@main/onnx/model.onnx"
    for placeholder in ("owner/repo@v2/model.onnx", "owner/repo@refs/pr/7/model.onnx"):
        reader.replacements[placeholder] = model


@page("docs/reference/wafer-model.md")
def _(reader, online):
    def check():
        options = flowrt.SessionOptions(placement={"*": "wse"}, fabric="block.toml")
        [floorplan] = flowrt.InferenceSession(DIGITS, options).plan().floorplans.values()
        assert "40 x 40 cores" in floorplan.lines()[0]

    return check
