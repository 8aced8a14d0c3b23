"""python -m docs.gallery [NAME ...] [--mnist DIRECTORY] [--seed N]

Without arguments, regenerate docs/gallery.md and its images. With a NAME or a nonzero seed, print the claims of the
experiments and write their images to runs/gallery/.
"""

import argparse
import io
import sys
import tempfile
import textwrap
from pathlib import Path

from PIL import Image

from docs.gallery import EXPERIMENTS, EXPERIMENTS_BY_TOPIC
from docs.gallery.experiment import Claim, Experiment, ExperimentResult
from docs.gallery.runner import DEFAULT_MNIST_PATH, REPOSITORY_ROOT, ConfigRunner
from nntrain.errors import NntrainError
from nntrain.report.plots.style import create_axes

DOTS_PER_INCH = 105
PALETTE_SIZE = 256
MAX_LINE_LENGTH = 120
INTRODUCTION = """\
# The classic experiments

Each experiment is a commented config, with its command in the header. `make gallery ONLY=sine` reruns one
experiment, by the name in parentheses, and writes its image to `runs/gallery/`. Add `SEED=1` for different data and
initial weights.

`make gallery` generates this page from the code in [gallery/](gallery/). Every number is measured during that run, with
seed 0 on one thread, and a claim whose check fails is marked as not reproduced. Rounding differs between processors, so
a long L-BFGS run may converge to a different local minimum on another machine. The run takes about a minute on an AMD
EPYC (Zen 5), and downloads MNIST unless `MNIST=DIRECTORY` points to a local copy.
"""


def save_figure(result: ExperimentResult, path: Path) -> None:
    """Write the figure of `result` to `path` as a palette PNG, which is about a third of the size of an RGB PNG."""
    buffer = io.BytesIO()
    with create_axes(*result.grid_shape, size=result.panel_size) as (figure, grid):
        result.plot_figure(grid)
        figure.savefig(buffer, format="png", dpi=DOTS_PER_INCH)
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.open(buffer).convert("RGB")
    image.quantize(PALETTE_SIZE, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(path, optimize=True)


def run_experiment(experiment: Experiment, runner: ConfigRunner, image_directory: Path) -> str:
    """Run `experiment`, print its claims, write its figure to `image_directory`, and return its Markdown section."""
    runner.loaded_config_paths.clear()
    result = experiment.compute_result(runner)
    image_path = image_directory / f"{experiment.name}.png"
    save_figure(result, image_path)
    claims = "\n".join(_format_claim(claim) for claim in result.claims)
    print(f"{experiment.title}: {image_path}\n{claims}\n", flush=True)
    config_links = ", ".join(
        f"[{path.name}](../{path.relative_to(REPOSITORY_ROOT).as_posix()})"
        for path in dict.fromkeys(runner.loaded_config_paths)
    )
    paragraphs = [
        f"### {experiment.title} (`{experiment.name}`)",
        experiment.description,
        f"![{experiment.title}](images/{image_path.name})",
        claims,
        _wrap_text(f"Run: {config_links}"),
    ]
    return "\n\n".join(paragraphs) + "\n"


def write_page(runner: ConfigRunner) -> None:
    """Run all experiments, and write docs/gallery.md and its images."""
    docs_directory = REPOSITORY_ROOT / "docs"
    sections = [INTRODUCTION]
    for topic, experiments in EXPERIMENTS_BY_TOPIC.items():
        sections.append(f"## {topic}\n")
        sections.extend(run_experiment(experiment, runner, docs_directory / "images") for experiment in experiments)
    (docs_directory / "gallery.md").write_text("\n".join(sections), "utf-8")


def _format_claim(claim: Claim) -> str:
    marker = "" if claim.is_supported else "**Not reproduced:** "
    return _wrap_text(f"- {marker}{claim.text}", hanging_indent="  ")


def _wrap_text(text: str, hanging_indent: str = "") -> str:
    return textwrap.fill(
        text, MAX_LINE_LENGTH, subsequent_indent=hanging_indent, break_long_words=False, break_on_hyphens=False
    )


def main() -> None:
    valid_names = ", ".join(EXPERIMENTS)
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"the experiments to run: {valid_names}")
    parser.add_argument("--mnist", type=Path, default=DEFAULT_MNIST_PATH, help="the directory of the MNIST files")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the data and the initial weights")
    arguments = parser.parse_args()
    for name in arguments.names:
        if name not in EXPERIMENTS:
            parser.error(f"NAME: unknown experiment {name!r}; choose from {valid_names}")
    with tempfile.TemporaryDirectory() as data_directory:
        runner = ConfigRunner(Path(data_directory), arguments.mnist, arguments.seed)
        if arguments.names or arguments.seed:
            for name in arguments.names or EXPERIMENTS:
                run_experiment(EXPERIMENTS[name], runner, Path("runs", "gallery"))
        else:
            write_page(runner)


if __name__ == "__main__":
    try:
        main()
    except NntrainError as error:
        sys.exit(f"error: {error}")
