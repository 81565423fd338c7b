"""Random models through C, where views, layouts and reused buffers meet in unplanned ways."""

import pytest

from tests.cgen.support import Batch, needs_compiler
from tests.random_graphs import MICROSOFT, Generator
from tests.support import assert_match, run

pytestmark = [pytest.mark.heavy, needs_compiler]


def test_random_graphs_match(tmp_path):
    batch, runs = Batch(tmp_path), []
    for seed in range(70):
        generator, sizes = Generator(seed), {"N": 1 + seed % 3, "S": 1 + seed % 5}
        model = generator.model()
        # C export lacks the attention operators of that domain.
        if not any(n.domain == MICROSOFT and "Attention" in n.op_type for n in model.graph.node):
            runs.append((batch.add(model, dims=sizes), model, generator.feeds(**sizes)))
    assert len(runs) >= 60
    batch.build()
    for number, model, feeds in runs:
        assert_match(batch.run(number, feeds), run(model, feeds, optimize=False), 1e-3)
