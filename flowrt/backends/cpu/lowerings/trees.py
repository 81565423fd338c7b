"""Tree ensembles. Vector kernels walk the trees, and NumPy makes labels and probabilities."""

from functools import partial

from flowrt.backends.cpu.lowerings.registry import Lowered, Refusal, Site, lowering
from flowrt.graph import Graph, Node
from flowrt.passes import Builder, Proposal, rule
from flowrt_kernels.dtypes import FLOAT32, to_code
from flowrt_kernels.ops.ml.domain import working_dtype
from flowrt_kernels.ops.ml.scores import Regression
from flowrt_kernels.simd.kernels import trees

_SCORES = "flowrt.ForestScores"


@rule(
    "ai.onnx.ml.TreeEnsemble",
    "ai.onnx.ml.TreeEnsembleClassifier",
    "ai.onnx.ml.TreeEnsembleRegressor",
)
def split_tree_ensemble(graph: Graph, node: Node) -> Proposal:
    """An ensemble becomes its sums of votes, and whatever turns those into its outputs."""
    x = node.inputs[0]
    dtype = graph.spec(x).dtype
    if dtype is None or node.operator.custom:
        return None
    try:
        ensemble = node.operator.kernel(None, **node.attributes)
    except ValueError:
        return None  # Left as it is, the node is refused by name when its step is made.
    build, head, working = Builder(graph, node), ensemble.head, working_dtype(dtype)
    if dtype != working:
        x = build.add("Cast", x, to=to_code(FLOAT32))
    scores = build.add(_SCORES, x, forest=ensemble.forest)
    if isinstance(head, Regression) and (head.transform, head.dtype) == ("NONE", working):
        return build.replace([node], scores)
    outputs = build.add_many("flowrt.ForestOutputs", len(node.outputs), scores, head=head)
    return build.replace([node], *outputs, main=scores)


@lowering(_SCORES)
def forest_scores(site: Site) -> Lowered:
    forest, dtype = site.node.attribute("forest"), site.spec(0).dtype
    if dtype is None:
        raise Refusal("the type of its input is not known at load")
    site.require(forest.aggregate in ("SUM", "AVERAGE"), "it takes the least or largest vote")
    return Lowered(partial(trees.forest_scores, forest=trees.pack(forest, dtype)), site.inputs(0))
