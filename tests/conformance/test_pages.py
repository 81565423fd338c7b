"""The pages about operators say what the code does."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

from tests.conformance.expected_failures import EXPECTED_FAILURES

DOCS = Path(__file__).parents[2] / "docs"
GUIDE = (DOCS / "development/adding-an-operator.md").read_text(encoding="utf-8")


def test_the_list_of_operators_is_current():
    written = runpy.run_path(DOCS / "list_operators.py")["page"]()
    current = (DOCS / "reference/operators.md").read_text(encoding="utf-8")
    assert current == written, "run: python docs/list_operators.py"


def test_the_guides_example_runs(tmp_path):
    """In a process of its own, since an operator stays declared."""
    program = "\n".join(re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL))
    (tmp_path / "guide.py").write_text(program, encoding="utf-8")
    script = f"import sys; sys.path.append({str(tmp_path)!r}); import guide; "
    script += "guide.test_demean(); guide.test_demean_is_lowered()"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=DOCS.parent)


def test_the_guide_counts_the_cases_that_pass(all_cases):
    passing = len(all_cases) - len(EXPECTED_FAILURES)
    assert f"{passing:,} of the {len(all_cases):,}" in GUIDE
