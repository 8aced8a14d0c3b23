"""Static checks of the manual: links, search terms, install commands, example configs and the config reference."""

import re
import tomllib

import pytest

from docs import reference
from nntrain.cli.app import COMMANDS
from nntrain.config.config import Config
from nntrain.config.loading import load_document
from tests.commands import ROOT
from tests.manual import PAGES, get_relative_path, read_code_blocks, read_prose

RELATIVE_LINK_PATTERN = re.compile(r"\]\((?!https?:)([^)#\s]*)(?:#([^)\s]+))?\)")
LINK_TARGET_PATTERN = re.compile(r"\]\([^)]*\)")
INLINE_CODE_PATTERN = re.compile(r"`[^`\n]*`")

# The standard terms that a reader searches for, by the page that documents each feature.
SEARCH_TERMS = {
    "commands.md": ["exit code", "fine-tuning", "transfer learning", "warm start"],
    "data.md": ["feature scaling", "imputation", "leakage", "multi-label", "one-hot", "out-of-core"],
    "datasets.md": ["directory", "image"],
    "defaults.md": ["hyperparameter"],
    "drift.md": ["data drift", "population stability index"],
    "ensembles.md": ["bagging", "calibration", "decision threshold", "out-of-fold", "temperature scaling"],
    "evidence.md": ["automatic relevance determination", "Laplace approximation", "marginal likelihood"],
    "explanations.md": ["feature attribution", "integrated gradients", "saliency", "SHAP", "Shapley"],
    "format.md": ["checkpoint", "directory", "JIT"],
    "inspect.md": ["feature importance", "Hessian", "Jacobian"],
    "methods.md": ["batch normalization", "cross-entropy", "data augmentation", "JIT", "SIMD"],
    "metrics.md": ["confusion matrix", "expected calibration error", "multi-label"],
    "mixtures.md": ["heteroscedastic", "mixture density network", "prediction interval"],
    "report.md": ["learning curves", "overfitting", "underfitting"],
    "search.md": ["Bayesian optimization", "cross-validation", "grid search", "hyperparameter"],
    "tutorial-images.md": ["image classification"],
}


def find_links(page):
    """Return the absolute target path and the anchor of each relative link in `page`."""
    links = []
    for path, anchor in RELATIVE_LINK_PATTERN.findall(INLINE_CODE_PATTERN.sub("", read_prose(page))):
        target = (page.parent / path).resolve() if path else page
        links.append((target, anchor))
    return links


def find_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.*)$", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_valid_link(target, anchor):
    if not target.exists():
        return False
    return not anchor or anchor in find_anchors(target)


@pytest.mark.parametrize("page", PAGES, ids=get_relative_path)
def test_relative_links_and_anchors_resolve(page):
    broken_links = [link for link in find_links(page) if not is_valid_link(*link)]
    assert broken_links == []


def test_readme_links_to_every_page():
    linked_paths = {target for target, _ in find_links(ROOT / "README.md")}
    assert set(ROOT.glob("docs/*.md")) <= linked_paths


@pytest.mark.parametrize(("page_name", "term"), [(name, term) for name in SEARCH_TERMS for term in SEARCH_TERMS[name]])
def test_search_term_occurs_on_page_that_documents_it(page_name, term):
    """`term` must be in the visible prose and on one line, so that both a browser and grep find it."""
    visible_text = LINK_TARGET_PATTERN.sub("]", read_prose(ROOT / "docs" / page_name))
    assert re.search(rf"\b{re.escape(term)}s?\b", visible_text, re.IGNORECASE)


def test_install_commands_use_local_source_and_declared_extras():
    """nntrain is not on PyPI, so a bare `pip install nntrain` would fail or install another package."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extra_pattern = "|".join(project["optional-dependencies"])
    requirement_pattern = rf"""\.|'\.\[({extra_pattern})\]'|"(nntrain\[({extra_pattern})\] @ )?git\+file://\$PWD\""""
    requirements = [
        requirement
        for page in PAGES
        for block in read_code_blocks(page)
        for requirement in re.findall(r"^pip install (.+?)(?: +#.*)?$", block.source, re.MULTILINE)
    ]
    assert "." in requirements
    assert [requirement for requirement in requirements if not re.fullmatch(requirement_pattern, requirement)] == []


def test_synopsis_lists_every_command():
    synopsis = read_code_blocks(ROOT / "docs" / "commands.md")[0].source
    assert set(re.findall(r"^nntrain (\w+)", synopsis, re.MULTILINE)) == set(COMMANDS)


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(block.source, id=get_relative_path(page))
        for page in PAGES
        for block in read_code_blocks(page)
        if block.language == "yaml"
    ],
)
def test_yaml_block_is_valid_config(source, tmp_path):
    config_path = tmp_path / "config.yaml"
    config_path.write_text(source)
    config = load_document(config_path, ["data.train=any.csv"]).validate(Config)
    assert config.data.train.name == "any.csv"


def test_config_reference_matches_generated_page():
    assert reference.PAGE_PATH.read_text(encoding="utf-8") == reference.render_page(), "run `make reference`"
