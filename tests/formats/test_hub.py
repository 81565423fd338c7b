"""`hf://` addresses, with the hub's client replaced by a stand-in."""

from unittest.mock import MagicMock

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import errors as hub_errors

from flowrt import errors
from flowrt.formats import load_model
from tests.formats.models import WEIGHT, external_model, weight_of, write


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The stand-in. Its `files` can be downloaded, and all belong to the commit `c0ffee`."""

    def download(repository, name, repo_type, revision):
        return str(write(tmp_path / "snapshots/c0ffee" / name, client.files[name]))

    client = MagicMock(side_effect=download)
    client.files = {"onnx/m.onnx": external_model(), "onnx/w.bin": WEIGHT.tobytes()}
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", client)
    return client


@pytest.mark.parametrize(
    ("suffix", "revision"),
    [("", None), ("@v2", "v2"), ("@refs/pr/7", "refs/pr/7"), ("@a%2Fb", "a/b")],
)
def test_external_data_comes_from_the_same_commit(hub, suffix, revision):
    np.testing.assert_array_equal(weight_of(f"hf://me/net{suffix}/onnx/m.onnx").read(), WEIGHT)
    assert [(*call.args, call.kwargs["revision"]) for call in hub.call_args_list] == [
        ("me/net", "onnx/m.onnx", revision),
        ("me/net", "onnx/w.bin", "c0ffee"),
    ]


@pytest.mark.parametrize("prefix", ["", "models/", "datasets/", "spaces/"])
@pytest.mark.parametrize("suffix", ["", "@v2", "@refs/pr/7", "@refs/convert/onnx", "@a%2Fb"])
def test_addresses_mean_what_they_do_to_the_hubs_client(hub, prefix, suffix):
    address = f"hf://{prefix}me/net{suffix}/onnx/m.onnx"
    np.testing.assert_array_equal(weight_of(address).read(), WEIGHT)
    system = huggingface_hub.HfFileSystem(skip_instance_cache=True)
    system._repo_and_revision_exist = lambda *_: (True, None)
    meant = system.resolve_path(address.replace("models/", ""))
    model, data = hub.call_args_list
    assert model.args == (meant.repo_id, meant.path_in_repo)
    assert model.kwargs["repo_type"] == data.kwargs["repo_type"] == meant.repo_type
    assert (model.kwargs["revision"] or "main") == meant.revision


def test_a_bucket_is_not_mistaken_for_an_owner(hub):
    with pytest.raises(errors.InvalidArgument, match="in a bucket"):
        load_model("hf://buckets/me/net/m.onnx")


def test_data_outside_the_folder_is_never_fetched(hub):
    hub.files["onnx/m.onnx"] = external_model("../w.bin")
    with pytest.raises(errors.Fail, match="lies outside"):
        load_model("hf://me/net/onnx/m.onnx")
    assert hub.call_count == 1


@pytest.mark.parametrize(
    "address", ["", "me/net", "models/me/net", "me/net/", "me/net@/m.onnx", "me/net/../m.onnx"]
)
def test_malformed_addresses(hub, address):
    with pytest.raises(errors.InvalidArgument, match=r"hf://owner/repo\[@revision\]/path"):
        load_model(f"hf://{address}")


@pytest.mark.parametrize(
    ("raised", "kind", "message"),
    [
        (hub_errors.GatedRepoError, errors.NoSuchFile, "gated"),
        (hub_errors.RepositoryNotFoundError, errors.NoSuchFile, "no such repository"),
        (hub_errors.RevisionNotFoundError, errors.NoSuchFile, "no such revision"),
        (hub_errors.EntryNotFoundError, errors.NoSuchFile, "no such file"),
        (hub_errors.LocalEntryNotFoundError, errors.Fail, "not cached"),
        (hub_errors.HFValidationError, errors.InvalidArgument, "the cause"),
        (TimeoutError, errors.Fail, "the cause"),
    ],
)
def test_failures_name_the_address_and_the_cause(hub, raised, kind, message):
    # Their constructors differ between releases of the client.
    hub.side_effect = raised.__new__(raised, "the cause")
    with pytest.raises(kind, match=f"cannot fetch 'hf://me/net/m.onnx': .*{message}"):
        load_model("hf://me/net/m.onnx")


@pytest.mark.minilm
def test_a_real_download():
    model = load_model("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx")
    assert list(model.inputs) == ["input_ids", "attention_mask", "token_type_ids"]
