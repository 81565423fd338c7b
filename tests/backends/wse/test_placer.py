import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from flowrt.backends.wse.checker import check_floorplan
from flowrt.backends.wse.placer import (
    Block,
    DoesNotFit,
    Objective,
    Shape,
    Wire,
    least_cycles,
    longest_prefix,
    place,
)
from flowrt.errors import InvalidArgument

both_efforts = pytest.mark.parametrize("effort", [0, 1])


def rigid(*sizes):
    return [Block(f"b{n}", [Shape(*size, 1)], rotatable=False) for n, size in enumerate(sizes)]


def elastic(name, work, side):
    sides = range(1, side + 1)
    return Block(name, [Shape(w, h, -(-work // (w * h))) for w in sides for h in sides])


def chain(count):
    return [Wire(n, n + 1) for n in range(count - 1)]


def random_problem(seed):
    rng = random.Random(seed)
    width, height, count = rng.randint(1, 24), rng.randint(1, 24), rng.randint(1, 12)

    def shape():
        tags = [(rng.randint(0, 2), rng.randint(0, 1)) for _ in range(2)]
        return Shape(rng.randint(1, 7), rng.randint(1, 7), rng.randint(0, 50), *tags)

    blocks = [
        Block(f"b{n}", [shape() for _ in range(rng.randint(1, 9))], rng.random() < 0.5)
        for n in range(count)
    ]
    wires = [
        Wire(rng.randrange(count), rng.randrange(count), rng.choice([0, 0.25, 1, 30]))
        for _ in range(rng.randint(0, 2 * count))
    ]
    return blocks, wires, width, height, Objective(*(rng.choice([0, 1, 5]) for _ in range(3)))


def assert_legal(placement, blocks, width, height):
    rectangles = []
    for block, where in zip(blocks, placement.placed, strict=True):
        shape = block.shapes[where.shape]
        size = (shape.height, shape.width) if where.rotated else (shape.width, shape.height)
        assert (where.width, where.height) == size
        assert block.rotatable or not where.rotated
        assert shape.cycles <= placement.cycles
        rectangles.append({"name": block.name, "memory": 0, **where._asdict()})
    check_floorplan({"width": width, "height": height, "memory": 0, "blocks": rectangles})


@pytest.mark.parametrize("seed", range(40))
def test_random_problems_are_placed_legally_or_cut(seed):
    blocks, wires, width, height, objective = random_problem(seed)
    count = longest_prefix(blocks, width, height)
    if count < len(blocks):
        with pytest.raises(DoesNotFit):
            place(blocks[: count + 1], [], width, height, effort=0)
        assert least_cycles(blocks, width, height) is None
    blocks, wires = blocks[:count], [wire for wire in wires if max(wire[:2]) < count]
    packed = place(blocks, wires, width, height, objective, effort=0)
    annealed = place(blocks, wires, width, height, objective, effort=0.05)
    assert_legal(packed, blocks, width, height)
    assert_legal(annealed, blocks, width, height)
    assert annealed.cost <= packed.cost


@both_efforts
def test_cores_are_shared_in_proportion_to_work(effort):
    blocks = [elastic(f"b{n}", 1200 * n, 12) for n in (1, 2, 3)]
    placement = place(blocks, chain(3), 12, 12, Objective(wire=0), effort=effort)
    assert [where.width * where.height for where in placement.placed] == [24, 48, 72]
    assert placement.cycles == least_cycles(blocks, 12, 12) == 50


@both_efforts
def test_the_objective_trades_time_for_wire(effort):
    blocks = [elastic(name, 800, 8) for name in "ab"]
    fast = place(blocks, chain(2), 8, 8, Objective(1, 1), effort=effort)
    close = place(blocks, chain(2), 8, 8, Objective(1, 1000), effort=effort)
    assert (fast.cycles, fast.wire_length, fast.cost) == (25, 4, 29)
    assert (close.cycles, close.wire_length, close.cost) == (100, 1, 1100)


def test_a_chain_given_in_any_order_winds_through_a_full_fabric():
    order = [4, 0, 7, 2, 8, 5, 1, 6, 3]
    wires = [Wire(order[n], order[n + 1]) for n in range(8)]
    assert place(rigid(*[(2, 2)] * 9), wires, 6, 6).wire_length == 16


def test_the_heavier_wire_is_the_shorter():
    wires = [Wire(0, 1, 1), Wire(1, 2, 2), Wire(0, 2, 10)]
    placement = place(rigid(*[(1, 1)] * 3), wires, 3, 1)
    assert (placement.placed[2].x, placement.wire_length) == (1, 14)


def test_annealing_fits_what_rows_cannot():
    blocks = rigid((2, 1), (2, 4), (2, 3))
    assert longest_prefix(blocks, 4, 4) == 2
    assert_legal(place(blocks, chain(3), 4, 4), blocks, 4, 4)


def test_layouts_are_matched_when_mismatches_cost():
    def offering(name, *layouts):
        return Block(name, [Shape(2, 2, 1, (layout,), (layout,)) for layout in layouts])

    blocks = [offering("a", 1, 3), offering("b", 2, 3), offering("c", 4, 3)]
    assert place(blocks, chain(3), 6, 2, Objective(adapter=1)).mismatches == 0


def test_a_block_turns_only_if_it_may():
    shapes = [Shape(5, 1, 1)]
    assert place([Block("bar", shapes)], [], 1, 5).placed[0].rotated
    with pytest.raises(DoesNotFit, match=r"'bar' fits nowhere on 1x5 cores: .* is 5x1") as caught:
        place([Block("bar", shapes, rotatable=False)], [], 1, 5)
    assert caught.value.block == "bar"


@both_efforts
def test_too_many_blocks_are_told_apart_from_one_too_large(effort):
    blocks = rigid(*[(2, 2)] * 5)
    with pytest.raises(DoesNotFit, match="take 20 of the 16 cores") as caught:
        place(blocks, [], 4, 4, effort=effort)
    assert caught.value.block is None
    assert longest_prefix(blocks, 4, 4) == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"width": 0}, "sides must be"),
        ({"wires": [Wire(0, 2)]}, "must join two of the 2 blocks"),
        ({"wires": [Wire(0, 1, -1)]}, "not negative"),
        ({"objective": Objective(time=float("nan"))}, "finite weights"),
        ({"effort": -1}, "effort must be"),
        ({"blocks": [Block("a", [Shape(0, 1, 1)])]}, "'a': a shape needs positive sides"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    arguments = {"blocks": rigid((1, 1), (1, 1)), "wires": [], "width": 4, "height": 4}
    with pytest.raises(InvalidArgument, match=message):
        place(**arguments | change)


def tangled_placement():
    rng = random.Random(0)
    blocks = [elastic(f"b{n}", rng.randint(50, 900), 12) for n in range(14)]
    wires = [Wire(rng.randrange(n), n, rng.random()) for n in range(1, 14)]
    return place(blocks, wires, 31, 23, effort=0.1)


def test_another_process_gets_the_same_placement():
    expected = repr(tangled_placement())
    code = "from tests.backends.wse.test_placer import *; print(tangled_placement())"
    other = subprocess.run(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"PYTHONHASHSEED": "7"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert other.stdout.strip() == expected
