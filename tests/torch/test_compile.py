"""`torch.compile(module, backend="flowrt")` against eager PyTorch."""

import copy
import gc
import tomllib
import warnings
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

torch = pytest.importorskip("torch", reason="it needs the `torch` extra")
pytest.importorskip("onnxscript", reason="it needs the `torch` extra")

from flowrt.torch import captured, compile_graph, weights  # noqa: E402
from tests.backends.torch.support import DEVICE  # noqa: E402

nn = torch.nn
PLACE = DEVICE.removeprefix("torch:")

pytestmark = pytest.mark.filterwarnings("error:flowrt leaves a graph")


@pytest.fixture(autouse=True)
def inference():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def counts(monkeypatch):
    """How many exports and sessions have been made."""
    made = {"to_model": 0, "InferenceSession": 0}

    def count(module, name):
        original = getattr(module, name)

        def counted(*args):
            made[name] += 1
            return original(*args)

        monkeypatch.setattr(module, name, counted)

    count(captured, "to_model")
    count(weights, "InferenceSession")
    return made


def compiled(function, dynamic=None, **options):
    options = {"kernels": "numpy"} | options
    return torch.compile(function, backend=compile_graph, dynamic=dynamic, options=options)


def randn(*shape):
    return torch.randn(shape, device=PLACE)


def check(fast, function, *args):
    expected = function(*args)
    torch.testing.assert_close(results := fast(*args), expected, rtol=1e-4, atol=1e-4)
    return results, expected


def dense():
    return nn.Sequential(nn.Linear(9, 16), nn.BatchNorm1d(16), nn.ReLU()).to(PLACE).eval()


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.norm, self.qkv = nn.Embedding(20, 16), nn.LayerNorm(16), nn.Linear(16, 48)
        self.drop, self.scale = nn.Dropout(0.1), 0.5

    def forward(self, ids):
        batch, length = ids.shape
        qkv = self.qkv(self.drop(self.norm(self.words(ids)))).view(batch, length, 3, 2, 8)
        y = nn.functional.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True)
        return y.transpose(1, 2).reshape(batch, length, 16) * self.scale


def test_the_entry_point_names_the_back_end():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    target = project["entry-points"]["torch_dynamo_backends"]["flowrt"]
    assert EntryPoint("flowrt", target, "torch_dynamo_backends").load() is compile_graph


@pytest.mark.parametrize(("dynamic", "exports"), [(None, 2), (True, 1)])
def test_batch_sizes_and_lengths_may_change(dynamic, exports, counts):
    module = Encoder().to(PLACE).eval()
    fast = compiled(module, dynamic)
    for shape in ((2, 5), (3, 7), (4, 4), (6, 2)):
        check(fast, module, torch.randint(20, shape, device=PLACE))
    assert counts == {"to_model": exports, "InferenceSession": exports}
    if PLACE == "cpu":
        with pytest.raises(IndexError, match="out of range"):
            fast(torch.full((2, 5), 20))


@pytest.mark.parametrize("newer", [False, True])
def test_torchs_own_encoder_layer_is_taken(newer):
    kind = {"activation": "gelu", "norm_first": True} if newer else {}
    module = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, **kind).to(PLACE).eval()
    padding = torch.arange(5, device=PLACE) >= torch.tensor([[5], [3]], device=PLACE)
    causal = torch.ones(5, 5, dtype=torch.bool, device=PLACE).triu(1) if newer else None
    check(compiled(module), module, randn(2, 5, 16), causal, padding)


def test_numbers_may_change():
    def function(x, count, factor):
        return x[:count] * factor + count, count + len(x)

    fast = compiled(function, dynamic=True)
    for count, factor in ((2, 0.5), (3, 0.5), (3, 2.5)):
        check(fast, function, randn(6, 3), count, factor)


def test_no_change_to_a_weight_gives_a_stale_answer(counts):
    module, x = dense(), randn(4, 9)
    linear, norm, _ = module
    earlier_view = linear.weight.detach().numpy() if PLACE == "cpu" else linear.weight.data
    changes = [
        lambda: linear.weight.mul_(2),
        lambda: linear.weight.data.neg_(),
        lambda: linear.weight.data.copy_(linear.weight.flip(0)),
        lambda: earlier_view.__setitem__((5, 5), 7),
        lambda: setattr(linear.bias, "data", randn(16)),
        lambda: setattr(linear, "weight", nn.Parameter(randn(16, 9))),
        lambda: norm.running_mean.data.add_(1),
        lambda: module.load_state_dict(dense().state_dict()),
    ]
    fast = compiled(module)
    check(fast, module, x)
    for change in changes:
        change()
        check(fast, module, x)
        check(fast, module, x)
    assert counts == {"to_model": 1, "InferenceSession": 1 + len(changes) * (PLACE == "cpu")}


def test_a_changed_embedding_is_seen_without_a_new_session(counts):
    module, ids = nn.Embedding(5, 3).to(PLACE), torch.arange(4, device=PLACE)
    fast = compiled(module)
    for _ in range(2):
        check(fast, module, ids)
        module.weight.data.add_(1)
    assert counts["InferenceSession"] == 1


def test_weights_that_torch_has_frozen_are_left_to_eager_pytorch():
    module, freezing = dense(), torch._dynamo.config.patch(prepare_freezing=True)
    with freezing, pytest.warns(UserWarning, match="torch has frozen"):
        check(compiled(module), module, randn(4, 9))


@pytest.mark.parametrize("replaced", [False, True])
def test_a_weight_that_always_changes_is_fed(replaced, counts):
    module, x = dense(), randn(4, 9)
    fast = compiled(module, check_weights="version")
    with pytest.warns(UserWarning, match="1 of this graph's weights change at every call"):
        for _ in range(8):
            check(fast, module, x)
            if replaced:
                module[0].bias = nn.Parameter(randn(16))
            module[0].bias.add_(1)
    assert counts["InferenceSession"] == 4


def test_modules_that_share_a_graph_keep_their_own_weights(counts):
    def function(module, x):
        return module(x)

    fast, modules = compiled(function, check_weights="version"), [dense() for _ in range(4)]
    for module in modules * 2:
        check(fast, function, module, randn(4, 9))
    assert counts == {"to_model": 1, "InferenceSession": 4}
    del module, modules[1:]
    gc.collect()
    stores = [each for each in gc.get_objects() if type(each) is weights.Sessions]
    assert [len(store._built) for store in stores if store._built] == [1]


@pytest.mark.parametrize("dynamic", [False, True])
def test_outputs_have_eagers_strides_and_share_what_they_would(dynamic):
    def function(x):
        y = x.exp()
        return y, y[:, 1], x[1:].T, (x + 1).T, x.sum(0).expand(len(x), -1), x.bfloat16()

    x = randn(5, 3)[1:]
    results, expected = check(compiled(function, dynamic), function, x)
    assert [y.stride() for y in results] == [y.stride() for y in expected]
    results[0].zero_()
    x.fill_(1)
    assert (results[1].sum().item(), results[2].mean().item()) == (0, 1)


def test_gradients_are_left_to_eager_pytorch():
    module = dense()
    with torch.enable_grad(), pytest.warns(UserWarning, match="it needs gradients"):
        compiled(module)(randn(4, 9)).sum().backward()
    assert module[0].weight.grad.abs().sum() > 0


@torch.library.custom_op("flowrt_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


twice.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: lambda x: twice(x) + 1, "flowrt_tests.twice"),
        (lambda: lambda x: x.add_(1) * 2, "in place"),
        (lambda: dense().train(), "in place"),
        (lambda: nn.Dropout(0.5), "Dropout draws random numbers"),
        (lambda: lambda x: torch.fft.fft(x), "complex64"),
    ],
    ids=["unknown operator", "input", "buffer", "random", "complex"],
)
def test_what_flowrt_cannot_take_runs_eagerly_with_one_warning(make, cause):
    function, x = make(), randn(4, 9)
    runs = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        for each in (copy.deepcopy(function), compiled(function)):
            torch.manual_seed(1)
            given = x.clone()
            runs.append([each(given), each(given), given])
    torch.testing.assert_close(*runs)
    [message] = (str(w.message) for w in caught if "flowrt leaves" in str(w.message))
    assert cause in message


def test_gradients_that_a_graph_turns_on_are_left_to_eager_pytorch():
    model = dense()

    def function(x):
        with torch.enable_grad():
            return model(x)

    with pytest.warns(UserWarning, match="it needs gradients"):
        assert compiled(function)(randn(2, 9)).requires_grad


@pytest.mark.skipif(PLACE != "cpu", reason="on a GPU, a failed assert ends the context")
def test_an_assert_on_data_still_fails():
    # pytest would rewrite an assert, so this is the call that dynamo makes of one.
    def function(x):
        torch._assert_async((x > 0).all(), "not positive")
        return x.log()

    with pytest.warns(UserWarning, match="an assert"), pytest.raises(RuntimeError, match="not pos"):
        compiled(function)(-randn(3).abs())


def test_as_strided_is_taken_only_on_memory_in_c_order():
    def function(x):
        return x.as_strided((2, 2), (1, 2)) + 1

    check(fast := compiled(function), function, randn(3, 3))
    with pytest.warns(UserWarning, match="as_strided on a transposed"):
        check(fast, function, randn(3, 3).T)


def test_autocast_is_left_to_eager_pytorch():
    module = dense()
    with torch.autocast(torch.device(PLACE).type), pytest.warns(UserWarning, match="autocast is"):
        check(compiled(module), module, randn(4, 9))


def test_inference_mode_and_another_device():
    with torch.inference_mode():
        module = dense()
        check(compiled(module, device=DEVICE, check_weights="version"), module, randn(4, 9))


def test_a_bad_option_is_an_error():
    with pytest.raises(Exception, match="'threads' is not check_weights or a field"):
        compiled(dense(), threads=2)(randn(4, 9))
