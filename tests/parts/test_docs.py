"""The generated references, and the links between the pages."""

import re
import sys

import pytest

from dcgmi_py.exits import Exit, exit_for
from hostengine.api.errors import INTERNAL, UNKNOWN_ROUTE, response_to
from hostengine.core.errors import Code, Refusal
from tests.harness import PROJECT, run
from tools.reference import FOLDER, client

PAGES = sorted([*PROJECT.glob("*.md"), *PROJECT.glob("docs/**/*.md"), *PROJECT.glob("grafana/*.md")])
ANOTHER_USERS = {"COLUMNS": "30", "LC_ALL": "C", "HOME": "/nowhere", "FORCE_COLOR": "1", "SLURM_JOB_ID": "1"}
ANOTHER_USERS |= {"DCGMI_HOST": "127.0.0.1:1", "DCGMI_DIAG_JSON_VERSION": "3", "DCGM_EXPORTER_INTERVAL": "50"}


def contents(folder):
    return {path.name: path.read_text().splitlines() for path in folder.iterdir()}


def without_code_blocks(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", without_code_blocks(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_references_are_fresh_whatever_the_environment(tmp_path):
    run([sys.executable, "-m", "tools.reference", tmp_path], cwd=PROJECT, env=ANOTHER_USERS)
    assert contents(FOLDER) == contents(tmp_path), "run scripts/reference"


def test_each_method_of_the_client_has_a_docstring():
    members = client.members()
    assert "gpus" in members
    assert [name for name, member in members.items() if not (member.__doc__ or "").strip()] == []


def test_the_reference_has_each_metric_of_a_real_scrape_with_its_type():
    scraped = re.findall(r"^# TYPE (\w+) (\w+)", (PROJECT / "tests/system/golden.prom").read_text(), re.M)
    rows = [f"| `{name}` |" if name.startswith("DCGM_EXP_") else f"| `{name}` | {kind} |" for name, kind in scraped]
    assert rows
    assert [row for row in rows if row not in (FOLDER / "metrics.md").read_text()] == []


def test_each_error_code_is_documented_with_its_status_and_exit_code():
    statuses = {code: response_to(Refusal(code, "")).status for code in Code}
    statuses |= {UNKNOWN_ROUTE: 404, INTERNAL: 500}
    rows = re.findall(r"^\| `(\w+)` \| (\d+) \| .+ \| .+ \| (\d+)", (PROJECT / "docs/errors.md").read_text(), re.M)
    assert sorted(rows) == sorted((code, str(status), str(exit_for(code))) for code, status in statuses.items())


def test_each_exit_code_is_documented():
    documented = re.findall(r"^\| (\d+) \|", (PROJECT / "docs/errors.md").read_text(), re.M)
    assert {code for name, code in vars(Exit).items() if name.isupper()} <= set(map(int, documented))


def test_the_index_lists_each_page():
    index = PROJECT / "docs/README.md"
    listed = {index.parent / path for path in re.findall(r"\]\(([\w./-]+)", index.read_text())}
    assert set(index.parent.rglob("*.md")) - listed == {index}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(PROJECT)))
def test_each_link_leads_somewhere(page):
    for path, anchor in set(re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", without_code_blocks(page))):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
