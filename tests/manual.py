"""Helpers that read the pages of the manual and extract their code blocks."""

import re
from pathlib import Path
from typing import NamedTuple

from tests.commands import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "data" / "README.md"])
CODE_BLOCK_PATTERN = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


class CodeBlock(NamedTuple):
    language: str
    source: str


def get_relative_path(page: Path) -> str:
    return str(page.relative_to(ROOT))


def read_code_blocks(page: Path) -> list[CodeBlock]:
    """Return the fenced code blocks of `page`, in document order."""
    return [CodeBlock(*groups) for groups in CODE_BLOCK_PATTERN.findall(page.read_text(encoding="utf-8"))]


def read_prose(page: Path) -> str:
    """Return the Markdown text of `page` without its fenced code blocks."""
    return CODE_BLOCK_PATTERN.sub("", page.read_text(encoding="utf-8"))
