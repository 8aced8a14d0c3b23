"""Helpers that generate a report and parse its HTML."""

from html.parser import HTMLParser
from pathlib import Path

from tests.commands import run_cli

FAST_OVERRIDES = ["model.layers=[{type: dense, units: 8}]", "training.epochs=8"]
ACTIVE_ELEMENTS = ("script", "iframe", "object", "embed", "base", "form")


class ParsedPage(HTMLParser):
    """A parsed report. `sections` maps each section ID to its text, and `tables` maps it to its table rows."""

    def __init__(self, html):
        super().__init__()
        self.html = html
        self.elements = []
        self.sections = {}
        self.tables = {}
        self._text_nodes = []
        self._section_id = None
        self._is_in_cell = False
        self.feed(html)

    @property
    def text(self):
        return "".join(self._text_nodes)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        if tag == "section":
            self._section_id = dict(attributes)["id"]
            self.sections[self._section_id] = ""
            self.tables[self._section_id] = []
        elif tag == "tr":
            self.tables[self._section_id].append([])
        elif tag in ("td", "th"):
            self.tables[self._section_id][-1].append("")
            self._is_in_cell = True

    def handle_endtag(self, tag):
        if tag in ("td", "th"):
            self._is_in_cell = False
        elif tag == "section":
            self._section_id = None

    def handle_data(self, text):
        self._text_nodes.append(text)
        if self._section_id:
            self.sections[self._section_id] += text
        if self._is_in_cell:
            self.tables[self._section_id][-1][-1] += text


def generate_report(run="run"):
    """Return the parsed report of `run`, after asserting that it has no script and no external resource."""
    result = run_cli("report", run)
    assert result.exit_code == 0, result.err
    page = ParsedPage(Path(result.out.strip()).read_text("utf-8"))
    for tag, attributes in page.elements:
        assert tag not in ACTIVE_ELEMENTS
        assert not any(name.startswith("on") for name in attributes)
        urls = [value for name, value in attributes.items() if name.endswith(("href", "src"))]
        assert all(url.startswith(("#", "data:")) for url in urls)
    return page


def fit_run(data_path, *overrides):
    """Fit a small network to `data_path`, with the run directory `run`."""
    result = run_cli("fit", f"data.train={data_path}", *FAST_OVERRIDES, *overrides, "--out", "run")
    assert result.exit_code == 0, result.err


def fit_and_report(data_path, *overrides):
    fit_run(data_path, *overrides)
    return generate_report()
