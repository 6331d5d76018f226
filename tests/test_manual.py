import re
import runpy
from pathlib import Path

import matplotlib
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

# The expected output of each example, from the closed forms and from how its data were simulated.
EXAMPLES = {
    "coin": r"p = 0\.7000.*closed form +0\.6667 +0\.1307 +-2\.3978952728.*quadrature +0\.6667 +0\.1307 +-2\.3978952728",
    "closure_duration": r"1\.4048275916.*0\.9838635732.*passed",
    "eight_schools": r"(?i)failed.*passed",
    "funnel_samplers": r"hierarchy +0 +0\.(08|09|10)\d +passed",
    "phonetics": r"by (1\d|2[0-7])% to (29|3\d|4\d)%",
    "prior_sensitivity": r" 30\.0 +0\.(4[7-9]|5[0-3]) +0\.(4[7-9]|5[0-3])",
    "survival": r"censored.*passed",
}
# These fit several models each.
SLOW_EXAMPLES = {"eight_schools", "funnel_samplers", "prior_sensitivity", "survival"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_code_runs_and_links_resolve(page, tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    text = page.read_text(encoding="utf-8")
    links = re.findall(r"\]\((?!https?:)([^)#]+)", re.sub(r"```.*?```|`[^`]*`", "", text, flags=re.DOTALL))
    assert [link for link in links if not (page.parent / link).exists()] == []
    namespace = {"__name__": "manual"}
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        lines_before = text.count("\n", 0, block.start(1))
        exec(compile("\n" * lines_before + block[1], page, "exec"), namespace)


@pytest.mark.parametrize(
    "example",
    [
        pytest.param(path, id=path.stem, marks=[pytest.mark.slow] if path.stem in SLOW_EXAMPLES else [])
        for path in sorted(ROOT.glob("examples/*.py"))
    ],
)
def test_example_prints_expected_output(example, capsys):
    runpy.run_path(str(example), run_name="__main__")
    assert re.search(EXAMPLES[example.stem], capsys.readouterr().out, re.DOTALL)


def test_api_reference_is_current():
    built = runpy.run_path(str(ROOT / "docs" / "build_api.py"))["build_reference"]()
    assert (ROOT / "docs" / "api.md").read_text(encoding="utf-8") == built, "run `python docs/build_api.py`"
