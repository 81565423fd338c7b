"""Every kernel gives its operator's values on any grid, not only those that the placer likes."""

import numpy as np
import pytest

from flowrt.backends.wse import candidates, lowering
from flowrt.backends.wse.checker.cycles import cycle_faults
from flowrt.backends.wse.checker_input import _tensor
from flowrt.backends.wse.layout import gather, scatter
from flowrt.backends.wse.machine import Machine
from flowrt.backends.wse.profile import built_in
from flowrt.graph import Graph, Node, Weight
from flowrt.graph.evaluate import bind_node
from flowrt.graph.infer import infer_graph
from flowrt_kernels.registry import require_operator
from tests.support import assert_match, normal

MACHINE = Machine(built_in("wse2"))
IMAGE = (2, 6, 9, 11)
HEADS = [(2, 3, 7, 4), (2, 3, 5, 4), (2, 3, 5, 6)]

CASES = [
    ("MatMul", [(13, 17), (17, 11)], {}),
    ("MatMul", [(2, 5, 7), (7, 3)], {}),
    ("MatMul", [(2, 1, 5, 7), (3, 7, 4)], {}),
    ("MatMul", [(5, 7), (3, 7, 4)], {}),
    ("MatMul", [(7,), (3, 7, 4)], {}),
    ("MatMul", [(3, 5, 7), (7,)], {}),
    ("MatMul", [(9,), (9,)], {}),
    ("Gemm", [(7, 5), (6, 7), (6,)], {"transA": 1, "transB": 1, "alpha": 0.5, "beta": 2.0}),
    ("Gemm", [(5, 7), (7, 6), (5, 1)], {}),
    ("Gemm", [(5, 7), (7, 6), ()], {}),
    ("Conv", [IMAGE, (5, 6, 3, 3), (5,)], {"pads": (1, 1, 1, 1)}),
    ("Conv", [IMAGE, (5, 6, 3, 2)], {"strides": (2, 3), "pads": (0, 4, 2, 0)}),
    ("Conv", [IMAGE, (9, 2, 3, 3), (9,)], {"group": 3, "dilations": (3, 2)}),
    ("Conv", [IMAGE, (12, 1, 5, 5)], {"group": 6, "auto_pad": "SAME_LOWER", "strides": (2, 2)}),
    ("Conv", [(1, 3, 20), (4, 3, 7)], {"pads": (3, 3)}),
    ("Conv", [(1, 2, 4, 5, 6), (3, 2, 2, 3, 2)], {"pads": (1, 0, 1, 0, 1, 1)}),
    ("ConvTranspose", [IMAGE, (6, 5, 2, 2), (5,)], {"strides": (2, 2)}),
    ("ConvTranspose", [IMAGE, (6, 2, 4, 3)], {"group": 3, "strides": (2, 1), "pads": (3, 1, 0, 1)}),
    ("ConvTranspose", [(1, 2, 5), (2, 3, 2)], {"strides": (4,), "output_padding": (3,)}),
    ("ConvTranspose", [(1, 2, 5), (2, 3, 3)], {"strides": (2,), "dilations": (3,)}),
    ("MaxPool", [IMAGE], {"kernel_shape": (3, 3), "strides": (2, 2), "pads": (1, 1, 1, 1)}),
    ("MaxPool", [IMAGE], {"kernel_shape": (2, 2), "strides": (2, 2), "ceil_mode": 1}),
    ("AveragePool", [IMAGE], {"kernel_shape": (3, 4), "pads": (1, 2, 1, 0), "strides": (1, 2)}),
    ("AveragePool", [IMAGE], {"kernel_shape": (3, 3), "pads": (1,) * 4, "count_include_pad": 1}),
    ("GlobalAveragePool", [IMAGE], {}),
    ("GlobalMaxPool", [IMAGE], {}),
    ("Softmax", [IMAGE], {"axis": 1}),
    ("LogSoftmax", [(5, 13)], {}),
    ("LayerNormalization", [IMAGE, (9, 11), (11,)], {"axis": -2}),
    ("RMSNormalization", [(5, 13), (13,)], {}),
    ("InstanceNormalization", [IMAGE, (6,), (6,)], {}),
    ("ReduceSum", [IMAGE, np.array([0, -2])], {"keepdims": 0}),
    ("ReduceMean", [IMAGE], {"keepdims": 0}),
    ("ReduceMin", [IMAGE, np.array([1])], {}),
    ("ReduceL2", [IMAGE, np.array([3])], {}),
    ("ReduceMax", [(5, 3)], {"noop_with_empty_axes": 1}),
    ("flowrt.Attention", HEADS, {"scale": 0.5}),
    ("flowrt.Attention", [*HEADS, (2, 1, 1, 5)], {"scale": 0.5}),
    ("flowrt.Attention", [HEADS[0], (2, 1, 5, 4), (1, 1, 5, 6), (7, 5)], {"scale": 0.5}),
    ("Attention", HEADS, {"is_causal": 1}),
    ("Attention", [(1, 6, 7, 4), (1, 2, 5, 4), (1, 2, 5, 3), np.tri(7, 5, -1, bool)], {}),
    ("Attention", [*HEADS, np.where(np.tri(7, 5, -1), normal(7, 5), -np.inf)], {"scale": 2.0}),
    ("Attention", [(2, 6, 3, 4), (2, 3, 2, 4), (2, 3, 2, 6), None, *HEADS[1:]], {}),
]


def one_node(op, inputs, attributes):
    arrays = [normal(*x, seed=i) if isinstance(x, tuple) else x for i, x in enumerate(inputs)]
    names = tuple("" if x is None else f"x{index}" for index, x in enumerate(arrays))
    graph = Graph()
    graph.constants = {name: Weight.of(x) for name, x in zip(names, arrays, strict=True) if name}
    domain, _, name = op.rpartition(".")
    node = Node(op, require_operator(name, domain), names, ("y",), attributes)
    graph.add(node)
    infer_graph(graph)
    return graph, node, arrays


def evaluated(node, arrays):
    with np.errstate(all="ignore"):
        return bind_node(node, lambda: arrays)(arrays)


def some_grids(kernel, count=12):
    grids = candidates._grids_inside(kernel, MACHINE, steps=3)
    every = candidates.Candidates((), grids, 0)
    drawn = np.random.default_rng(0).integers(len(grids.width), size=count)
    return [every.grid(index) for index in (0, -1, *drawn)]


@pytest.mark.parametrize(("op", "inputs", "attributes"), CASES)
def test_a_kernel_gives_its_operators_values_on_any_grid(op, inputs, attributes):
    graph, node, arrays = one_node(op, inputs, attributes)
    expected = evaluated(node, arrays)
    kernel = lowering.kernel_for(graph, node)
    arrays = [x for x in arrays if x is not None]
    for grid in some_grids(kernel):
        layouts = kernel.inputs(grid)
        tiles = [scatter(x[None], way, grid) for x, way in zip(arrays, layouts, strict=False)]
        with np.errstate(all="ignore"):
            result = kernel.run(tiles, grid, MACHINE)
        # The memory that is charged is that of the tiles which are really used.
        for held, way in zip([*tiles, result], [*layouts, kernel.output(grid)], strict=True):
            assert list(held.shape[grid.first_local_axis :]) == way.tile
        assert_match([gather(result, kernel.output(grid), grid)[0, ...]], expected, 1e-5)


@pytest.mark.parametrize(("op", "inputs", "attributes"), CASES[::5])
def test_a_candidate_is_priced_as_its_grid_alone_would_be(op, inputs, attributes):
    graph, node, _ = one_node(op, inputs, attributes)
    streamed = (True,) * len(lowering.operands(graph, node))
    workload = candidates.Workload(lowering.kernel_for(graph, node), streamed)
    offered = candidates.candidates(workload, MACHINE)
    assert offered.shapes
    for index, shape in enumerate(offered.shapes):
        grid = offered.grid(index)
        assert shape[:3] == (grid.width, grid.height, np.ceil(workload.cycles(grid, MACHINE)))
        assert workload.core_bytes(grid, MACHINE) <= MACHINE.profile.memory_bytes


@pytest.mark.parametrize(("op", "inputs", "attributes"), CASES)
def test_the_checkers_bound_lies_between_the_arithmetic_and_the_model(op, inputs, attributes):
    graph, node, _ = one_node(op, inputs, attributes)
    kernel = lowering.kernel_for(graph, node)
    workload = candidates.Workload(kernel, (True,) * len(lowering.operands(graph, node)))
    rate = MACHINE.multiply_add_cycles
    fabric = {"multiply_add_cycles": rate, "setup_cycles": MACHINE.profile.vector_setup_cycles}
    for grid in some_grids(kernel):
        block = {"kernel": type(kernel).__name__, "width": grid.width, "height": grid.height}
        block |= {"cell_bytes": 4, "result": _tensor(kernel.output(grid))}
        block["operands"] = [_tensor(layout) for layout in kernel.inputs(grid)]
        too_few = max(kernel.multiply_adds * rate / (grid.width * grid.height) - 2, 1)
        assert not [*cycle_faults(block | {"cycles": workload.cycles(grid, MACHINE)}, fabric)]
        assert [*cycle_faults(block | {"cycles": too_few}, fabric)]
