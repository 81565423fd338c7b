"""A user's own pipeline, and the requests of many callers in one run."""

import gc
import json
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from flowrt import RunOptions
from flowrt.errors import Fail, InvalidArgument
from flowrt.pipelines import Pipeline, pipeline
from flowrt.pipelines.steps import prepare, run
from tests.pipelines.folders import embeddings_of, sentences, text_folder
from tests.support import options, parse

SUM = """g (float[b, n] x) => (float[b] y) <int64[1] axes = {1}>
    { y = ReduceSum <keepdims = 0> (x, axes) }"""
SHARE = "g (float[b, 1] x) => (float[b, 1] y) { y = Softmax <axis = 0> (x) }"


class Total(Pipeline):
    reads, gives = ["numbers"], ["total", "line"]

    def preprocess(self, columns, scale=1):
        rows = [[scale * float(n) for n in line.split()] for line in columns["numbers"]]
        return {"x": rows, "line": columns["numbers"]}

    def postprocess(self, outputs, inputs, *, offset=0):
        return {"total": outputs["y"] + offset, "line": inputs["line"]}


def counting_runs(opened, monkeypatch):
    runs, real = [], opened.session.run
    monkeypatch.setattr(opened.session, "run", lambda *given: runs.append(given) or real(*given))
    return runs


@pytest.mark.parametrize(("padding", "count"), [({}, 3), ({"x": 0}, 1)])
def test_rows_are_padded_only_if_that_is_allowed(monkeypatch, padding, count):
    total, lines = Total(parse(SUM), scale=2), ["1 2", "3", "4 5", "6 7 8"]
    total.padding, runs = padding, counting_runs(total, monkeypatch)
    result = total(lines, offset=1)
    assert (result["total"].tolist(), result["line"], len(runs)) == ([7, 7, 19, 43], lines, count)
    assert total(lines, scale=1)["total"].tolist() == [3, 3, 9, 21]
    assert total([]) == {"total": [], "line": []}


def test_a_subclass_inherits_settings_through_keywords():
    class Negated(Total):
        def postprocess(self, outputs, inputs, **settings):
            return {"total": -super().postprocess(outputs, inputs, **settings)["total"]}

    assert Negated(parse(SUM))(["1 2"], offset=4)["total"].tolist() == [-7]


def test_rows_on_another_axis_and_an_input_without_rows():
    model = parse("g (float[2, b] x, float k) => (float[2, b] y) { y = Mul(x, k) }")

    class Scaled(Pipeline):
        reads = ("x",)

        def preprocess(self, columns, k=1):
            return {"x": columns["x"], "k": np.array(k, np.float32)}

    scaled, x = Scaled(model), np.arange(6, dtype=np.float32).reshape(3, 2)
    first, second = run(scaled, [prepare(scaled, x, k=2), prepare(scaled, x, k=3)])
    np.testing.assert_array_equal([first["y"], second["y"]], [2 * x, 3 * x])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([[1], [2, 3]], "not a tensor"),
        (json.loads("[" * 150 + "]" * 150), "not a tensor"),
        (3, "one value"),
        ([1.5], "int8 cannot hold 1.5"),
        ([300], "int8 cannot hold 300"),
        (["1"], "must be numbers"),
        ([None], "must be numbers"),
    ],
    ids=range(7),
)
def test_a_list_must_hold_values_of_the_inputs_type(row, message):
    plain = Pipeline(parse("g (int8[b, n] x) => (int8[b, n] y) { y = Neg(x) }"))
    plain.padding = {"x": 0}
    assert plain({"x": [[1.0, 2], []]})["y"].tolist() == [[-1, -2], [0, 0]]
    with pytest.raises(InvalidArgument, match=f"row 1: input 'x' .*{message}"):
        prepare(plain, {"x": [[1], row]})


@pytest.mark.parametrize("form", [list, lambda texts: [*np.array(texts)], np.array])
def test_a_model_that_takes_strings(form):
    plain = Pipeline(parse("g (string[b] x) => (string[b] y) { y = Identity(x) }"))
    assert plain({"x": form(["a", "longer"])})["y"].tolist() == ["a", "longer"]


def test_a_step_that_loses_rows_is_refused():
    class Lossy(Total):
        def postprocess(self, outputs, inputs):
            return {"total": outputs["y"][1:]}

    with pytest.raises(
        InvalidArgument, match=r"postprocess gave 'total' as float32\[1\] for 2 rows"
    ):
        Lossy(parse(SUM))(["1", "2"])


def test_requests_share_a_run_and_keep_their_settings(tmp_path, monkeypatch):
    embed = pipeline("embed", text_folder(tmp_path))
    texts, runs = [["a cat", "the dog runs"], ["a dog"]], counting_runs(embed, monkeypatch)
    requests = [prepare(embed, texts[0]), prepare(embed, texts[1], dimensions=2)]
    first, second = run(embed, requests)
    assert (embed._merge_refusal, len(runs), [r.tokens for r in requests]) == (None, 1, [9, 4])
    np.testing.assert_allclose(first["embedding"], embeddings_of(texts[0]), atol=1e-5)
    np.testing.assert_allclose(second["embedding"], embeddings_of(texts[1])[:, :2], atol=1e-5)


def test_requests_stay_apart_where_rows_interact():
    shares, x = Pipeline(parse(SHARE)), np.zeros((2, 1), np.float32)
    first, second = run(shares, [prepare(shares, x), prepare(shares, x[:1])])
    assert (first["y"].tolist(), second["y"].tolist()) == ([[0.5], [0.5]], [[1]])
    assert "Softmax" in shares._merge_refusal


def test_many_batches_get_a_thread_each():
    meeting, failing = threading.Barrier(2, timeout=120), []

    class Met(Total):
        def postprocess(self, outputs, inputs):
            if threading.current_thread() is not caller:
                meeting.wait()
            if outputs["y"][0] in failing:
                raise KeyError(int(outputs["y"][0]))
            return {"total": outputs["y"], "thread": [threading.get_ident()]}

    met, caller = Met(parse(SUM), options(num_threads=2)), threading.current_thread()
    lines = ["1 " * count for count in range(1, 8)]
    result = met(lines)
    assert result["total"].tolist() == [1, 2, 3, 4, 5, 6, 7]
    assert [result["thread"].count(each) for each in result["thread"]] == [3] * 6 + [1]
    failing += [3, 4]
    with pytest.raises(KeyError, match="3"):
        met(lines)
    stop = RunOptions()
    stop.terminate = True
    with pytest.raises(Fail, match="terminate"):
        run(met, [prepare(met, lines)], stop)


def test_threads_and_pickles(tmp_path):
    embed = pickle.loads(pickle.dumps(pipeline("embed", text_folder(tmp_path))))
    calls = [sentences(5, longest=6, seed=seed) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        for texts, result in zip(calls, pool.map(embed, calls), strict=True):
            np.testing.assert_allclose(result["embedding"], embeddings_of(texts), atol=1e-5)


def test_calls_leave_nothing_behind(tmp_path):
    embed, texts = pipeline("embed", text_folder(tmp_path)), sentences(1500, longest=8)

    def blocks_after(some):
        for text in some:
            embed([text])
        gc.collect()
        return sys.getallocatedblocks()

    before = blocks_after(texts[:500])
    assert blocks_after(texts[500:]) - before < 500


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("embedding", "choose embed, classify, rerank, generate, or module:Class"),
        ("no_such_module:Mine", "cannot import"),
        ("json:Mine", "has no class 'Mine'"),
        ("json:JSONDecoder", "not a subclass of flowrt.Pipeline"),
    ],
)
def test_unknown_pipelines(name, message, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    with pytest.raises(InvalidArgument, match=message):
        pipeline(name, "folder")


def test_the_extras_are_imported_only_on_demand_and_named_if_missing(tmp_path):
    code = f"""if True:
        import sys, flowrt.pipelines
        print([m for m in ("tokenizers", "PIL", "huggingface_hub", "pandas") if m in sys.modules])
        sys.modules["tokenizers"] = None
        flowrt.pipelines.pipeline("embed", {str(text_folder(tmp_path))!r})"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "[]\n"
    assert "needs tokenizers: run `pip install 'flowrt[text]'`" in done.stderr
