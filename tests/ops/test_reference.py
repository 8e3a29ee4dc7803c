import runpy
from pathlib import Path

from relayish import ops

DOCS = Path(__file__).parents[2] / "docs"


def test_the_reference_is_current_and_complete():
    page = (DOCS / "operators.md").read_text(encoding="utf-8")
    rendered = runpy.run_path(str(DOCS / "operators.py"))["render"]()
    assert page == rendered, "run `python docs/operators.py`"
    assert [n for n in ops.__all__ if not any(f"`{n}{c}" in page for c in "`(.")] == []
