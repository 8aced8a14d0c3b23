"""Write the output of benchmark sections into the benchmarks page, and list its jobs that miss their target.

The generated parts of the page are blocks, from a line `<!-- begin NAME -->` to the next line `<!-- end -->`.
"""

import re
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

from measurement import format_row

PAGE_PATH = Path(__file__).parent.parent / "docs" / "benchmarks.md"
BLOCK_PATTERN = re.compile(r"^<!-- begin (?P<name>[\w-]+) -->\n(?P<text>.*?)^<!-- end -->$", re.MULTILINE | re.DOTALL)
SUMMARY_NAME = "below-target"
PEER_DISTRIBUTIONS = {
    "PyTorch": "torch",
    "JAX": "jax",
    "scikit-learn": "scikit-learn",
    "onnxruntime": "onnxruntime",
    "pandas": "pandas",
    "Arrow": "pyarrow",
    "SciPy": "scipy",
}
DEFAULT_TARGET = 1.0
STEP_TARGETS = {"tiny": 4, "table": 3, "mlp": 2, "wide": 1.5, "lenet": 5, "convnet": 2.5, "cifar": 2}
LARGE_PREDICT_TARGET = 1.3


def get_target(job: str, shape: str) -> float:
    """Return the required speedup of the table row with the cells `job` and `shape`."""
    if job == "`predict`" and shape.startswith("1,000,000 rows"):
        return LARGE_PREDICT_TARGET
    return STEP_TARGETS.get(job, DEFAULT_TARGET)


def write_section(path: Path, name: str, command: str, processor: str, output: str) -> bool:
    """Replace the block `name` of the page at `path` with `output`, and return whether the page has that block."""
    page = path.read_text(encoding="utf-8")
    if name not in {block["name"] for block in BLOCK_PATTERN.finditer(page)}:
        return False
    peers = ", ".join(f"{peer} {version(package)}" for peer, package in PEER_DISTRIBUTIONS.items() if peer in output)
    caption = f"`{command}` on {processor}, with {peers}." if peers else f"`{command}` on {processor}."
    page = _replace_block(page, name, f"{caption}\n\n{output.strip()}")
    path.write_text(update_summary(page), encoding="utf-8")
    return True


def update_summary(page: str) -> str:
    """Return `page` with its block `SUMMARY_NAME` listing the rows of the other blocks that are below their target."""
    rows = []
    for block in BLOCK_PATTERN.finditer(page):
        if block["name"] == SUMMARY_NAME:
            continue
        for job, shape, speedup in _iter_speedups(block["text"]):
            if speedup < (target := get_target(job, shape)):
                cells = [block["name"], job, shape, f"{speedup:.2f}", f"{target:g}"]
                rows.append((speedup / target, format_row(cells)))
    header = ["Section", "Job", "Shape", "Speedup", "Target"]
    table = [format_row(header), format_row(["---"] * len(header)), *(row for _, row in sorted(rows))]
    return _replace_block(page, SUMMARY_NAME, "\n".join(table) if rows else "Every job meets its target.")


def _iter_speedups(text: str) -> Iterator[tuple[str, str, float]]:
    """Yield the job, the shape and the speedup of each row of the Markdown table in `text`."""
    lines = [line for line in text.splitlines() if line.startswith("|")]
    rows = [line.removeprefix("| ").removesuffix(" |").split(" | ") for line in lines]
    for cells in rows[2:]:  # after the header and its separator
        yield cells[0], cells[1], float(cells[rows[0].index("Speedup")])


def _replace_block(page: str, name: str, text: str) -> str:
    block = next(block for block in BLOCK_PATTERN.finditer(page) if block["name"] == name)
    return f"{page[: block.start('text')]}\n{text}\n\n{page[block.end('text') :]}"
