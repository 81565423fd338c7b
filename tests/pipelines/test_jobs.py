"""Pipelines over data sets: in this process, from the command line, and on a cluster."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from flowrt.errors import Fail, InvalidArgument
from flowrt.pipelines import pipeline
from tests.cli.conftest import flowrt_command  # noqa: F401
from tests.clusters import Cluster
from tests.pipelines.folders import (
    LABELS,
    embeddings_of,
    image_folder,
    sentences,
    text_folder,
    write,
)
from tests.pipelines.test_images import plain, saved
from tests.support import options

TEXTS = sentences(40, longest=8)
OWN = """
import os
import re
from flowrt.pipelines.embed import Embed

WORDS = {"cat", "dog", "sofa"}

def scaled(values):
    return 2 * values

class Mine(Embed):
    gives = ["first", "process", "words"]

    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, **settings)
        self.steps = [self.preprocess, self.postprocess, re.compile("a+")]

    def postprocess(self, outputs, inputs, **settings):
        first = scaled(super().postprocess(outputs, inputs, **settings)["embedding"][:, 0])
        words = [{"count": len(WORDS)}] * len(first)
        return {"first": first, "process": [os.getpid()] * len(first), "words": words}
"""


class Crash(BaseException):
    pass


def crash(rows, total):
    if rows >= 16:
        raise Crash


def assert_embeddings(frame, texts):
    np.testing.assert_allclose(np.stack(frame["embedding"]), embeddings_of(texts), atol=1e-5)


@pytest.fixture
def table(tmp_path):
    pd.DataFrame({"id": range(len(TEXTS)), "text": TEXTS}).to_parquet(tmp_path / "in.parquet")
    return tmp_path / "in.parquet"


@pytest.fixture
def own(tmp_path, monkeypatch):
    """`own(source)` writes the module anew, and gives the name of its class."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def module(source):
        sys.modules.pop("own_steps", None)
        return f"{write(tmp_path / 'code', {'own_steps.py': source.encode()})}/own_steps.py:Mine"

    yield module
    sys.modules.pop("own_steps", None)


def test_a_frame_with_a_setting_for_the_job(tmp_path, table):
    embed = pipeline("embed", text_folder(tmp_path))
    result = embed.map_dataset(pd.read_parquet(table), keep=["id"], prompt="query ")
    assert list(result["id"]) == list(range(len(TEXTS)))
    assert_embeddings(result, [f"query {text}" for text in TEXTS])
    assert_embeddings(embed.map_dataset(table), TEXTS)


def test_the_command_skips_bad_rows_and_counts_long_ones(flowrt_command, tmp_path, caplog):  # noqa: F811
    rows = [{"id": n, "body": text} for n, text in enumerate(["a cat", None, "dog " * 9, ""])]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command = ["map", text_folder(tmp_path / "m"), "--pipeline", "embed", "--set", "max_length=5"]
    command += ["-i", "in.jsonl:body", "--keep", "id"]
    failed = flowrt_command(*command, "-o", "failed.parquet")
    assert failed.code != 0
    assert "(line 2), column 'body': 'text' is null" in failed.err
    done = flowrt_command(*command, "-o", "out.parquet", "--on-error", "skip")
    assert done.code == 0
    assert "1 of 4 texts was cut short" in done.err + caplog.text
    result = pd.read_parquet("out.parquet")
    assert list(result["id"][result["error"].notna()]) == [1]
    assert_embeddings(result.drop(1), ["a cat", "dog dog dog", ""])


def test_a_bad_setting_is_not_a_bad_row(tmp_path, table):
    embed = pipeline("embed", text_folder(tmp_path), dimensions=99)
    with pytest.raises(InvalidArgument, match=r"^dimensions is 99"):
        embed.map_dataset(table, tmp_path / "out.parquet", on_error="skip")


def test_a_job_takes_its_own_keywords_and_only_some_columns(flowrt_command, tmp_path, table):  # noqa: F811
    folder = text_folder(tmp_path / "m", "labels")
    command = ["map", folder, "--pipeline", "classify", "-i", table, "-o", "scores.npy", "--only"]
    assert "gives label, score, and no 'logits'" in flowrt_command(*command, "logits").err
    assert flowrt_command(*command, "score").code == 0
    classify = pipeline("classify", folder)
    np.testing.assert_allclose(np.load("scores.npy"), classify(TEXTS)["score"], atol=1e-6)
    with pytest.raises(InvalidArgument, match=r"no setting 'topk'.*top_k"):
        classify.map_dataset(table, topk=2)
    classify.gives = ["label"]
    with pytest.raises(Fail, match=r"returned the columns \['label', 'score'\]"):
        classify.map_dataset(table, on_error="skip")


def test_a_folder_of_images(tmp_path):
    files = {f"{colour}.png": saved(plain(colour)) for colour in LABELS} | {"torn.jpg": b"\xff\xd8"}
    classify = pipeline("classify", image_folder(tmp_path / "m"), top_k=2)
    classify.map_dataset(write(tmp_path / "in", files), tmp_path / "out.parquet", on_error="skip")
    result = pd.read_parquet(tmp_path / "out.parquet")
    assert list(result["path"]) == sorted(files)
    assert [labels[0] for labels in result["label"][:3]] == sorted(LABELS)
    assert "damaged" in result["error"][3]


@pytest.mark.parametrize(
    ("code", "files", "settings", "refusal"),
    [
        (f"# A comment.\nUNUSED = 1\n{OWN}", {"README.md": b"new"}, {}, None),
        (OWN.replace("2 *", "3 *"), {}, {}, "pipeline's code"),
        (OWN.replace('"sofa"', '"bed"'), {}, {}, "pipeline's code"),
        (OWN, {"tokenizer_config.json": {}}, {}, "folder's files"),
        (OWN, {}, {"pooling": "cls"}, "pipeline settings"),
        (OWN, {}, {"max_length": 9}, "pipeline settings"),
        (OWN, {}, {"prompt": "a "}, "pipeline settings"),
    ],
    ids=range(7),
)
def test_only_the_same_pipeline_resumes(tmp_path, table, own, code, files, settings, refusal):
    job = {"source": table, "output": tmp_path / "out.parquet", "batch_size": 8}
    with pytest.raises(Crash):
        pipeline(own(OWN), text_folder(tmp_path / "m")).map_dataset(**job, on_progress=crash)
    again = pipeline(own(code), text_folder(tmp_path / "moved", files=files), **settings)
    again(["Using it changes nothing."])
    if refusal:
        with pytest.raises(InvalidArgument, match=refusal):
            again.map_dataset(**job)
    else:
        assert again.map_dataset(**job).resumed_rows >= 16
        first = pd.read_parquet(job["output"])["first"]
        np.testing.assert_allclose(first, 2 * embeddings_of(TEXTS)[:, 0], atol=1e-5)


def test_another_process_has_the_same_identity(tmp_path):
    shown = f"print(pipeline_identity(Mine({str(text_folder(tmp_path))!r})))"
    script = f"from flowrt.pipelines.identity import pipeline_identity\n{OWN}\n{shown}"
    one, other = (
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": n}
        )
        for n in "12"
    )
    assert b"Mine" in one
    assert one == other


def test_workers_run_both_steps_without_the_folder_or_the_module(tmp_path, table, own):
    (tmp_path / "cluster").mkdir()
    cluster = Cluster(tmp_path / "cluster")
    try:
        [worker] = cluster.add_workers()
        folder = text_folder(tmp_path / "m")
        with pipeline(own(OWN), folder, options(scheduler=cluster.address), max_length=20) as mine:
            shutil.rmtree(folder)
            shutil.rmtree(tmp_path / "code")
            for name, parts in (("out.parquet", False), ("parts", True)):
                mine.map_dataset(table, tmp_path / name, parts=parts, batch_size=16)
                result = pd.read_parquet(tmp_path / name)
                expected = 2 * embeddings_of(TEXTS)[:, 0]
                np.testing.assert_allclose(result["first"], expected, atol=1e-5)
                assert set(result["process"]) == {cluster.workers[worker].pid} != {os.getpid()}
                assert set(result["words"]) == {'{"count": 3}'}
    finally:
        cluster.close()
