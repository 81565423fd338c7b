import random

import pytest

from flowrt.display.names import split_scopes
from flowrt.observe.pictures.group_tree import GroupTree
from flowrt.observe.pictures.repeats import stretches
from flowrt.observe.plans.nodes import PlanNode


def group_tree_of(names, ops):
    pairs = zip(names, ops, strict=True)
    return GroupTree([PlanNode(name, name, op, "cpu:0", "p") for name, op in pairs])


def labels(group):
    return [child.label for child in group.children]


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("/a/b.0/Add", ["/a", "/b.0", "/Add"]),
        ("a/Add", ["a", "/Add"]),
        ("a.b.conv", ["a", ".b", ".conv"]),
        ("Add_3", ["Add_3"]),
        ("/", ["/"]),
    ],
)
def test_scopes(name, parts):
    assert split_scopes(name) == parts


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("xabababy", [(0, 1, 1), (1, 2, 3), (7, 1, 1)]),
        ("aaabaaabaaab", [(0, 4, 3)]),
        ("aaaaaa", [(0, 1, 6)]),
        ("abab", [(0, 1, 1), (1, 1, 1), (2, 1, 1), (3, 1, 1)]),
    ],
)
def test_repeats(text, found):
    assert list(stretches(text.encode())) == found


def test_a_scope_with_one_child_joins_its_label():
    names = ["/m/n/a/Add", "/m/n/a/Mul", "/m/n/b/c/Sin"]
    [scope] = group_tree_of(names, "ABC").root.children[0].children
    assert (scope.name, scope.label, labels(scope)) == ("/m/n", "m/n", ["a", "b/c/Sin"])


def test_blocks_are_found_without_scopes():
    partition = group_tree_of([f"n{i}" for i in range(31)], "Z" + "ABC" * 10).root.children[0]
    assert labels(partition) == ["n0", "n1 … n3", "n4 … n30"]
    assert partition.children[2].detail == "9 more like n1 … n3"


@pytest.mark.parametrize("name", ["n{}", "/s{}/Op", "/s/Op{}", "/" * 5000 + "{}"], ids=len)
@pytest.mark.parametrize("ops", ["A", "ABCDEFG"])
def test_every_node_is_in_the_tree_once_and_no_group_is_large(name, ops):
    names = [name.format(index) for index in range(1500)]
    everything = list(group_tree_of(names, random.Random(0).choices(ops, k=1500)).root.walk())
    assert [item.name for item in everything if not item.children] == names
    assert max(len(item.children) for item in everything) <= 32
