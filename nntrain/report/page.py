"""Assembles the report: one HTML file that loads no external resource and runs no script."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from markupsafe import Markup

from nntrain import __version__
from nntrain.errors import DataError
from nntrain.formatting import truncate_text
from nntrain.heads.report import EvaluationView
from nntrain.metrics.class_balance import get_single_class_warning
from nntrain.model.model import Model
from nntrain.report.markup import Section, format_count, render_notice, render_tag, render_user_text
from nntrain.report.report_data import ReportData, load_report_data
from nntrain.report.sections import cross_validation, overview, sweep
from nntrain.report.sections.classification import build_classes_section, build_multi_label_section
from nntrain.report.sections.diagnosis import build_diagnosis_section
from nntrain.report.sections.feature_importance import FeatureRanking, build_importance_section, rank_features
from nntrain.report.sections.label_combinations import build_label_combinations_section
from nntrain.report.sections.largest_errors import build_largest_errors_section
from nntrain.report.sections.learned_function import build_features_section, build_function_section
from nntrain.report.sections.metrics import MAX_SHOWN_TARGETS, build_metrics_section, render_headline_tiles
from nntrain.report.sections.network import build_network_section
from nntrain.report.sections.portfolio import build_portfolio_section
from nntrain.report.sections.regression import build_regression_section
from nntrain.report.sections.saliency import build_saliency_section
from nntrain.report.sections.training import build_training_section
from nntrain.report.target_view import needs_target_views, select_target
from nntrain.runs.run_directory import RunDirectory

CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
MIN_SECTIONS_FOR_NAVIGATION = 3
SEPARATOR = " \N{MIDDLE DOT} "
EVALUATION_BUILDERS: dict[EvaluationView, Callable[[ReportData, Model], Section | None]] = {
    "regression": build_regression_section,
    "classes": build_classes_section,
    "multi_label": build_multi_label_section,
    "label_combinations": build_label_combinations_section,
}


class Page(NamedTuple):
    html: str
    default_path: Path  # in the run directory, or beside a model file that has none


def build_page(run: Path) -> Page:
    """Build the report of `run`: a model file, a config, or the directory of a fit, a sweep or a cross-validation."""
    directory = RunDirectory(run)
    match directory.kind:
        case "fit":
            return _build_fit_page(load_report_data(run))
        case "sweep":
            return Page(_render_sweep_page(directory), run / "report.html")
        case _:
            return Page(_render_cross_validation_page(directory), run / "report.html")


def _build_fit_page(data: ReportData) -> Page:
    sections = _build_fit_sections(data)  # this can add to `data.notices`
    summary = [render_headline_tiles(data), *map(render_notice, data.notices)]
    path = data.path
    html = _render_document(path, overview.build_title(data.model), overview.list_metadata(data), summary, sections)
    return Page(html, path / "report.html" if path.is_dir() else path.with_name(f"{path.stem}-report.html"))


def _build_fit_sections(data: ReportData) -> list[Section | None]:
    model = data.model
    if model is None:
        return [build_training_section(data), overview.build_config_section(data)]
    ranking = rank_features(data, model)
    joint_sections = [EVALUATION_BUILDERS[view](data, model) for view in model.head.report.joint_views]
    if needs_target_views(data, model):
        prediction_sections = [
            build_features_section(data, model, ranking),
            *_build_target_sections(data, model, ranking),
            *joint_sections,
            build_importance_section(model, ranking),
        ]
    else:
        prediction_sections = [
            build_function_section(data, model) or build_features_section(data, model, ranking),
            *(EVALUATION_BUILDERS[view](data, model) for view in model.head.report.evaluation_views),
            *joint_sections,
            build_importance_section(model, ranking),
            build_largest_errors_section(data, ranking),
        ]
    return [
        build_diagnosis_section(data, model),
        build_training_section(data),
        *prediction_sections,
        build_saliency_section(data, model),
        build_metrics_section(data, model),
        build_portfolio_section(model),
        build_network_section(model),
        overview.build_config_section(data),
    ]


def _build_target_sections(data: ReportData, model: Model, ranking: FeatureRanking | None) -> list[Section]:
    """Return the sections on the predictions of each target of `model`, with its name in their titles."""
    names = model.targets.names
    if len(names) > MAX_SHOWN_TARGETS:
        data.notices.append(f"Only the first {MAX_SHOWN_TARGETS} of the {len(names):,} targets are shown.")
    sections = []
    for index, name in enumerate(names[:MAX_SHOWN_TARGETS]):
        target_data, target_model = select_target(data, model, index)
        builders = [EVALUATION_BUILDERS[view] for view in target_model.head.report.evaluation_views]
        built = [build(target_data, target_model) for build in (build_function_section, *builders)]
        for section in filter(None, [*built, build_largest_errors_section(target_data, ranking)]):
            sections.append(replace(section, title=f"{section.title}: {truncate_text(name, 36)}"))
    return sections


def _render_sweep_page(directory: RunDirectory) -> str:
    results = _read_results(directory.path / "sweep.json")
    summary = [sweep.render_score_tiles(results)]
    if (status := directory.read_record().get("status")) != "finished":
        summary.append(render_notice(f"The status of this sweep is {status}. The page shows its trials so far."))
    body: list[Section | Markup | None] = [
        sweep.build_hyperparameters_section(results),
        sweep.build_trials_section(results),
    ]
    if RunDirectory(directory.best).model.exists():
        best = load_report_data(directory.best)
        sections = _build_fit_sections(best)
        heading = render_tag("div", render_tag("h1", "Best trial"), render_headline_tiles(best), class_="best-trial")
        body += [heading, *map(render_notice, best.notices), *sections]
    return _render_document(directory.path, "Hyperparameter sweep", sweep.list_metadata(results), summary, body)


def _render_cross_validation_page(directory: RunDirectory) -> str:
    results = _read_results(directory.metrics)
    metadata = [format_count(len(results["folds"]), "fold")]
    summary = [cross_validation.render_mean_tiles(results)]
    if warning := get_single_class_warning(results["mean"], "the held-out rows of all folds"):
        summary.append(render_notice(f"Warning: {warning}."))
    body = [cross_validation.build_folds_section(results)]
    return _render_document(directory.path, "Cross-validation", metadata, summary, body)


def _read_results(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        hint = "wait for the `nntrain sweep` or `nntrain cv` command to finish"
        raise DataError(f"{path}: cannot read the results to report: {error}", hint=hint) from None


def _render_document(
    path: Path,
    title: Any,
    metadata: Sequence[str],
    summary: Sequence[Markup | None],
    body: Sequence[Section | Markup | None],
) -> str:
    run_name = path.resolve().name
    head = render_tag(
        "head",
        render_tag("meta", charset="utf-8"),
        render_tag("meta", http_equiv="Content-Security-Policy", content=CONTENT_SECURITY_POLICY),
        render_tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        render_tag("link", rel="icon", href="data:,"),
        render_tag("title", run_name, SEPARATOR, "nntrain"),
        render_tag("style", Markup(files("nntrain.report").joinpath("page.css").read_text("utf-8"))),
    )
    header = render_tag(
        "header",
        render_tag("p", "nntrain report", SEPARATOR, render_user_text(run_name, 60), class_="run-name"),
        render_tag("h1", title),
        render_tag("p", SEPARATOR.join(metadata), class_="metadata"),
        summary,
        _render_navigation([element for element in body if isinstance(element, Section)]),
    )
    main = render_tag("main", header, body, render_tag("footer", f"Generated by nntrain {__version__}."))
    return f"<!doctype html>\n{render_tag('html', head, render_tag('body', main), lang='en')}\n"


def _render_navigation(sections: Sequence[Section]) -> Markup | None:
    if len(sections) < MIN_SECTIONS_FOR_NAVIGATION:
        return None
    return render_tag("nav", (render_tag("a", section.title, href=f"#{section.anchor}") for section in sections))
