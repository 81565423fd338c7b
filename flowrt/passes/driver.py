"""Applies rewrite rules to a fixed point, from a worklist of nodes in topological order.

After an edit only the neighbouring nodes are queued again, so the work is linear in the graph.
"""

import heapq
import itertools
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from flowrt.errors import Fail
from flowrt.graph import Graph, Node
from flowrt.graph.infer import refine_node
from flowrt.passes.budget import ConstantBudget
from flowrt.passes.edit import Change, Editor, prune
from flowrt.passes.proposal import Declined, Propose, Replace, Rule

_log = logging.getLogger("flowrt.passes")

# More edits than this in one stage mean that its rules undo each other.
_EDITS_PER_NODE = 20
_SPARE_EDITS = 200

_Outcome = Literal["nodes", "constant", "alias"]


@dataclass(frozen=True)
class Rewrite:
    """One edit: the rule that proposed it, and the model's nodes that it replaced."""

    rule: str
    origins: tuple[str, ...]
    outcome: _Outcome = field(default="nodes", compare=False)
    """What took their place: other nodes, a constant, or a value that was there already."""


def rewrite(
    graph: Graph, *stages: Sequence[Rule], disabled: frozenset[str] = frozenset()
) -> list[Rewrite]:
    """Edit an inferred graph and its subgraphs in place, running each stage to its fixed point.

    The first rule of a stage to propose something for a node wins. Dead nodes are removed.
    """
    prune(graph)
    driver = _Driver(graph, ConstantBudget(graph))
    for stage in stages:
        driver.run([rule for rule in stage if rule.name not in disabled])
    return driver.record


class _Driver:
    """Nodes are tracked by their first output, since renaming an input replaces the Node object."""

    def __init__(self, graph: Graph, budget: ConstantBudget) -> None:
        self.record: list[Rewrite] = []
        self._budget = budget
        self._graph = graph
        self._editor = Editor(graph)
        self._places = {node.writes[0]: index for index, node in enumerate(graph.ordered())}
        self._arrivals = itertools.count()
        self._edits_left = 0
        self._heap: list[tuple[int, int, str]] = []
        self._queued: set[str] = set()
        self._stale: set[str] = set()
        self._blocked: list[Node] = []
        self._started: list[tuple[Rule, Propose]] = []
        self._by_op: dict[str, list[tuple[Rule, Propose]]] = {}

    def run(self, rules: Sequence[Rule]) -> None:
        self._started = [(rule, started) for rule in rules if (started := rule.start(self._graph))]
        self._by_op = {}
        self._edits_left = _SPARE_EDITS + _EDITS_PER_NODE * _node_count(self._graph)
        rooted = {op for rule, _ in self._started for op in rule.roots}
        is_for_all = not all(rule.roots for rule, _ in self._started)
        self._to_fixed_point(node for node in self._graph if is_for_all or node.op in rooted)
        owners = [node for node in self._graph if node.subgraphs]
        for node in owners:
            for body in node.subgraphs.values():
                prune(body)
                inner = _Driver(body, self._budget)
                inner.run(rules)
                self.record += inner.record
        self._to_fixed_point(owners)

    def _to_fixed_point(self, nodes: Iterable[Node]) -> None:
        self._enqueue(nodes)
        while self._heap:
            edits = len(self.record)
            while self._heap:
                self._visit(heapq.heappop(self._heap)[-1])
            self._follow(self._editor.flush())
            # Retry the proposals that a reader blocked: that reader may have been removed since.
            blocked, self._blocked = self._blocked, []
            if len(self.record) > edits:
                self._enqueue(blocked)

    def _visit(self, value: str) -> None:
        self._queued.remove(value)
        node = self._graph.producer(value)
        if node is None or value in self._editor.forwarded:
            return
        if value in self._stale:
            self._stale.remove(value)
            for changed in refine_node(self._graph, node):
                readers = self._graph.consumers(changed)
                self._follow(Change(readers=readers, stale=readers))
        for rule, propose in self._rules_for(node):
            proposal = propose(node)
            if isinstance(proposal, Replace):
                if objection := self._editor.objection(proposal):
                    self._blocked.append(node)
                proposal = Declined(objection) if objection else self._budget.admit(proposal)
            if isinstance(proposal, Replace):
                self._apply(rule, proposal)
                self._enqueue([node] if node in self._graph else [])
                return
            if proposal is not None:
                _log.debug("%s declined %s: %s", rule.name, node, proposal.reason)

    def _rules_for(self, node: Node) -> list[tuple[Rule, Propose]]:
        # A custom operator may mean anything, so no rule may match it by name.
        op = "" if node.operator.custom else node.op
        if op not in self._by_op:
            self._by_op[op] = [(r, p) for r, p in self._started if not r.roots or op in r.roots]
        return self._by_op[op]

    def _apply(self, rule: Rule, proposal: Replace) -> None:
        self._edits_left -= 1
        if self._edits_left < 0:
            names = ", ".join(sorted({done.rule for done in self.record[-_SPARE_EDITS // 2 :]}))
            raise Fail(
                f"the rewrites {names} never settle at {proposal.old[-1]}; "
                "name one of them in options.disabled_rewrites"
            )
        place = max(self._place(node.writes[0]) for node in proposal.old)
        origins = self._editor.origins(proposal.old)
        outcome: _Outcome = (
            "nodes" if proposal.new else "constant" if proposal.constants else "alias"
        )
        self.record.append(Rewrite(rule.name, origins, outcome))
        change = self._editor.apply(proposal, origins)
        self._places.update((node.writes[0], place) for node in change.added)
        self._follow(change)

    def _follow(self, change: Change) -> None:
        self._stale.update(node.writes[0] for node in change.stale)
        self._enqueue(change.added + change.readers)

    def _enqueue(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            value = node.outputs[0] or node.writes[0]
            if value not in self._queued:
                self._queued.add(value)
                heapq.heappush(self._heap, (self._place(value), next(self._arrivals), value))

    def _place(self, value: str) -> int:
        return self._places.get(value, 0)


def _node_count(graph: Graph) -> int:
    bodies = (body for node in graph if node.subgraphs for body in node.subgraphs.values())
    return len(graph) + sum(map(_node_count, bodies))
