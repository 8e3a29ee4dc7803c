import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
README = (ROOT / "README.md").read_text()


def test_the_example_runs(tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    (script := tmp_path / "example.py").write_text(example)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert done.stdout.startswith("List[Tensor[16, 64]]\n") and "batched" in done.stdout


def test_it_links_every_page():
    linked = set(re.findall(r"\]\((docs/\w+\.md)\)", README))
    assert linked == {f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md")}


def test_its_report_is_the_one_that_the_page_on_errors_is_tested_for():
    (report,) = re.findall(r"```text\n(.*?)```", README, re.DOTALL)
    assert report in (ROOT / "docs/errors.md").read_text("utf-8")
