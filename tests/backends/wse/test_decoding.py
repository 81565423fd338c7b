"""A decoder's step with its cache on the wafer: its values, its memory and its time."""

import json
from itertools import pairwise
from pathlib import Path

import pytest

from flowrt import errors
from flowrt.backends.wse.arrangement import arrange, arrange_for_latency
from flowrt.backends.wse.checker import IllegalPlacement, check_floorplan
from flowrt.backends.wse.checker_input import checker_input
from flowrt.backends.wse.decoding import model_from_config, place_decoder
from flowrt.backends.wse.simulation import Simulation
from flowrt.backends.wse.timing import Timing
from flowrt.device.backend import RunContext
from flowrt.device.settings import Settings
from flowrt.formats.load import load_model
from flowrt.graph import Weight
from flowrt.graph.evaluate import bind_node
from flowrt.graph.weights import WeightStore
from tests.backends.wse.decoders import CONFIG, FORMS, LAYERS, PAST, decoder
from tests.backends.wse.wafers import fabric
from tests.support import assert_match, run

LLAMA = Path(__file__).parents[3] / "examples" / "benchmarks" / "llama3-8b.json"


def placed(model, path, context=PAST + 1):
    result = place_decoder(model, Settings(device="wse", fabric=str(path)), context, {})
    result.floorplan.check()
    return result


def configured(folder, **changes):
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return model_from_config(folder / "config.json")


@pytest.mark.parametrize("form", FORMS)
def test_the_placed_step_gives_the_models_values_from_a_real_cache(form, tmp_path):
    model, feeds = decoder(form)
    graph, placements, floorplan = placed(load_model(model), fabric(tmp_path, 24, 24, 2000))
    values = {name: weight.read() for name, weight in graph.constants.items()} | feeds
    for node in graph.ordered():
        if placements[node].device != "wse":
            inputs = [values[name] for name in node.inputs]
            values |= zip(node.outputs, bind_node(node, inputs.copy)(inputs), strict=True)
    arranged = floorplan._arrangement
    step = arranged.pipeline.graph
    cache = {name: w.key for name, w in step.constants.items() if w.key in feeds}
    step.constants |= {name: Weight.of(feeds[key]) for name, key in cache.items()}
    simulation = Simulation(arranged, WeightStore(), RunContext())
    (result,) = simulation.run({name: values[name][None] for name in step.inputs})
    assert_match([result[0]], run(model, feeds, optimize=False)[:1])
    summary = floorplan.summary()
    assert len(cache) == 2 * LAYERS
    assert summary["cache_bytes"] == sum(feeds[key].nbytes for key in cache.values())
    assert max(place["turns"] for place in summary["placements"]) >= LAYERS


def test_a_longer_context_costs_memory_and_time_but_no_transfers(tmp_path):
    model, path = configured(tmp_path), fabric(tmp_path, 20, 20)
    short, long = (placed(model, path, n).floorplan.summary() for n in (11, 1001))
    assert (short["cache_bytes"], long["cache_bytes"]) == (3840, 384_000)
    assert short["weight_bytes"] == long["weight_bytes"]
    assert short["token_seconds"]["host"] == pytest.approx(long["token_seconds"]["host"], rel=0.01)
    assert short["tokens_per_second"] > long["tokens_per_second"]
    assert 1 / long["tokens_per_second"] == pytest.approx(sum(long["token_seconds"].values()))


@pytest.mark.parametrize(("trip", "kind"), [(0, "kernel"), (1, "host I/O")])
def test_the_bottleneck_is_what_a_token_waits_longest_for(trip, kind, tmp_path):
    path = fabric(tmp_path, 20, 20, host_latency_seconds=trip)
    floorplan = placed(configured(tmp_path), path).floorplan
    summary = floorplan.summary()
    limit = summary["bottleneck"]
    assert limit["kind"] == kind and f"limit is {kind}" in floorplan.svg()
    if trip:
        assert limit["seconds"] == pytest.approx(summary["token_seconds"]["host"])
        assert "0.5 tokens/s" in "".join(floorplan.lines())


def test_layers_that_share_cores_take_turns_and_finish_sooner(tmp_path):
    model, path = configured(tmp_path, hidden_size=256), fabric(tmp_path, 16, 16)
    arranged = placed(model, path).floorplan._arrangement
    shared = Timing(arranged, 1)
    assert shared.latency < Timing(arrange(arranged.pipeline.graph, arranged.machine), 1).latency
    (plain,) = checker_input(arranged)
    plain["blocks"] = [block | {"turns": 2 * block["turns"]} for block in plain["blocks"]]
    with pytest.raises(IllegalPlacement, match="its tiles take"):
        check_floorplan(plain)


def test_equal_branches_wait_for_each_other(tmp_path):
    """The three projections of a layer have one shape, and nothing else orders them."""
    arranged = placed(load_model(decoder("multi-head")[0]), fabric(tmp_path, 16, 16))[
        2
    ]._arrangement
    arranged = arrange_for_latency(arranged.pipeline.graph, arranged.machine)
    starts, clock = Timing(arranged, 1).epochs[0].starts, arranged.machine.profile.clock_hz
    block = max(arranged.epochs[0].blocks, key=len)
    assert len(block) == 3 * LAYERS
    for a, b in pairwise(block):
        assert starts[a] + arranged.sites[a].cycles / clock <= starts[b]


def test_a_decoder_that_does_not_fit_is_reloaded_for_every_token(tmp_path):
    floorplan = placed(configured(tmp_path), fabric(tmp_path, 3, 3, 6000)).floorplan
    summary = floorplan.summary()
    assert summary["token_seconds"]["reloads"] > summary["epochs"] * 1e-3 > 1e-3
    assert "reloaded for every token" in "".join(floorplan.lines())


def test_a_node_that_would_evict_the_cache_is_named(tmp_path):
    with pytest.raises(errors.InvalidArgument, match=r"(?s)cannot stay.*no wafer kernel for Atan"):
        placed(load_model(decoder("grouped", "Atan")[0]), fabric(tmp_path, 9, 9))


def test_llama_3_is_placed_without_its_weights(monkeypatch):
    read = Weight.read

    def read_if_small(weight):
        assert weight.size <= 4096, f"{weight.key} was read"
        return read(weight)

    monkeypatch.setattr(Weight, "read", read_if_small)
    settings = Settings(device="wse", wafer_dtype="float16")
    floorplan = place_decoder(model_from_config(LLAMA), settings, 2048, {}).floorplan
    floorplan.check()
    summary = floorplan.summary()
    # Of the 8,030,261,248 weights, the host keeps the input table. The rest are rotations' signs.
    assert 0 <= summary["weight_bytes"] / 2 - (8_030_261_248 - 128_256 * 4096) <= 32 * 128
    assert summary["cache_bytes"] == 2 * 32 * 8 * 2047 * 128 * 2
    assert summary["epochs"] == 1 and summary["kernels"] < 16, "the 32 layers share their cores"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mixtral"}, "export any other decoder to ONNX"),
        ({"hidden_size": None}, "hidden_size must be a whole number"),
        ({"num_hidden_layers": 10**6}, "from 1 to 256"),
        ({"num_key_value_heads": 3}, "must divide"),
    ],
)
def test_a_bad_config_is_refused_with_the_cause(changes, cause, tmp_path):
    with pytest.raises(errors.InvalidArgument, match=cause):
        configured(tmp_path, **changes)
