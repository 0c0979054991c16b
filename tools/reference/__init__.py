"""Makes docs/reference from the code. Each page is a module here, whose `blocks()` gives its Markdown."""

from pathlib import Path

import hostengine.collectors  # noqa: F401  # They declare their fields and rules.
from tools.reference import api, checks, cli, client, dcgm, fields, metrics, schema

FOLDER = Path(__file__).parents[2] / "docs/reference"
PAGES = {
    "api.md": api,
    "checks.md": checks,
    "cli.md": cli,
    "client.md": client,
    "dcgm-protocol.md": dcgm,
    "fields.md": fields,
    "metrics.md": metrics,
}
NOTICE = "<!-- scripts/reference makes this page from the code. Do not edit it. -->"


def write(folder: Path) -> None:
    for name, page in PAGES.items():
        (folder / name).write_text("\n\n".join(filter(None, [NOTICE, *page.blocks()])) + "\n", encoding="utf-8")
    (folder / "config.schema.json").write_text(schema.text(), encoding="utf-8")
