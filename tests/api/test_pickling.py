import copy
import multiprocessing
import pickle

import onnx
import pytest
from dask.base import tokenize

import flowrt
from flowrt import errors
from tests.schedule.models import WIDTH, layers, through_layers
from tests.support import assert_match, normal, options

X = normal(6, WIDTH)


class Labelled(flowrt.InferenceSession):
    def __init__(self, model, label):
        super().__init__(model)
        self.label = label


def test_a_pickle_carries_the_weights_and_the_options(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(layers(), path, save_as_external_data=True, location="weights")
    payload = pickle.dumps(flowrt.InferenceSession(path, options(stages=2, num_threads=3)))
    for file in tmp_path.iterdir():
        file.unlink()
    twin = pickle.loads(pickle.dumps(pickle.loads(payload)))
    assert_match(twin.run(None, {"v0": X}), [through_layers(X)])
    assert (twin.get_session_options().num_threads, len(twin.plan().summary()["partitions"])) == (
        3,
        2,
    )


def test_a_model_given_as_bytes_is_pickled_once():
    model = layers().SerializeToString()
    assert len(pickle.dumps(flowrt.InferenceSession(model))) < 1.1 * len(model)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))]
)
def test_a_copy_keeps_its_subclass_and_outlives_the_original(clone):
    with Labelled(layers(), "first") as session:
        twin = clone(session)
    assert (type(twin), twin.label) == (Labelled, "first")
    assert_match(twin.run(None, {"v0": X}), [through_layers(X)])
    with pytest.raises(errors.Fail, match="closed"):
        clone(session).run(None, {"v0": X})


def test_another_versions_pickle_is_refused(monkeypatch):
    payload = pickle.dumps(flowrt.InferenceSession(layers()))
    monkeypatch.setattr("flowrt.api.serialized_model.__version__", "99.0")
    with pytest.raises(errors.Fail, match=r"this is flowrt 99\.0"):
        pickle.loads(payload)


def test_dask_tells_sessions_apart_without_hashing_their_weights():
    one, other = Labelled(layers(), "a"), Labelled(layers(3), "a")
    before = tokenize(one)
    assert tokenize(one) == before != tokenize(other)
    one.label = "b"
    assert tokenize(one) != before


@pytest.mark.parametrize("method", [pytest.param("fork", marks=pytest.mark.linux), "spawn"])
def test_a_used_session_works_in_a_child_process(method):
    session = flowrt.InferenceSession(layers(), options(num_threads=2, shards=2, stages=2))
    session.run(None, {"v0": X})
    with multiprocessing.get_context(method).Pool(1) as pool:
        results = pool.apply_async(session.run, (None, {"v0": X})).get(120)
    assert_match(results, [through_layers(X)])
