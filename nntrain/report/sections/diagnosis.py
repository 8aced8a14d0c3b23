"""The section on the bias-variance diagnosis and its recommendations."""

from pathlib import Path

from markupsafe import Markup

from nntrain.inspection.bias_variance import Diagnosis
from nntrain.inspection.diagnosis import diagnose_fit
from nntrain.inspection.recommendations import Recommendation
from nntrain.model.model import Model
from nntrain.report.markup import Section, render_bar, render_grid, render_table, render_tag
from nntrain.report.report_data import ReportData

ERROR_LABELS = {"best": "Best possible", "train": "Training", "validation": "Validation", "baseline": "Baseline"}


def build_diagnosis_section(data: ReportData, model: Model) -> Section | None:
    if not (data.config and data.metrics.get("baseline")):
        return None
    result = diagnose_fit(data.config, model, data.metrics, data.history)
    if result is None:
        return None
    diagnosis, recommendations = result
    headline = diagnosis.format_headline()
    headline_block = render_tag(
        "div",
        render_tag("p", f"{headline[0].upper()}{headline[1:]}.", class_="diagnosis-headline"),
        render_tag("p", _explain_diagnosis(diagnosis)),
    )
    items = [_render_recommendation(recommendation, data.path) for recommendation in recommendations]
    summary = render_grid([headline_block, _render_error_table(diagnosis)])
    card = render_tag("div", summary, render_tag("ol", items) if items else None, class_="card")
    splits = "training" if diagnosis.validation_error is None else "training and validation"
    return Section("Diagnosis", f"From the {splits} rows. Test rows are not used.", card)


def _render_recommendation(recommendation: Recommendation, run_directory: Path) -> Markup:
    command = render_tag("code", recommendation.format_command_line(run_directory)) if recommendation.command else None
    return render_tag("li", f"Try {recommendation.text}", command)


def _explain_diagnosis(diagnosis: Diagnosis) -> str:
    match diagnosis.verdict:
        case "bias":
            return _explain_bias(diagnosis)
        case "variance":
            return _explain_variance(diagnosis)
        case "both":
            return f"{_explain_variance(diagnosis)} {_explain_bias(diagnosis)}"
        case "neither":
            return _explain_good_fit(diagnosis)
        case "unclear":
            if diagnosis.validation_error is None:
                return "Measuring variance requires rows that were held out of training."
            return "Sampling error alone could cause, or hide, a large gap between training and validation error."


def _explain_bias(diagnosis: Diagnosis) -> str:
    if diagnosis.best_error is None:
        return "The training error may be bias or irreducible noise. Set diagnosis.best_error to distinguish them."
    return "The network underfits: even its training error is above the best possible error."


def _explain_variance(diagnosis: Diagnosis) -> str:
    if diagnosis.has_overfitted:
        return "After the best epoch, the training loss kept falling while the validation loss rose."
    return "The network overfits: its error is higher on held-out rows than on training rows."


def _explain_good_fit(diagnosis: Diagnosis) -> str:
    if diagnosis.best_error is not None:
        return "Both errors are close to the best possible error."
    if diagnosis.has_overfitted or diagnosis.has_plateaued or diagnosis.has_excess_capacity:
        return "The network has unused capacity, and more training did not help. The remaining error is probably noise."
    return "The training error is small, and the validation error is close to it."


def _render_error_table(diagnosis: Diagnosis) -> Markup:
    """Render a bar per error of `diagnosis`. An nll, which can be negative, is converted to a standard deviation."""
    errors = diagnosis.get_errors()
    measure = diagnosis.measure
    lengths = errors
    if measure.name == "nll":
        lengths = {name: measure.to_additive_scale(error) ** 0.5 for name, error in errors.items()}
    rows = [
        [ERROR_LABELS[name], render_bar(lengths[name] / max(lengths.values()), name), measure.format_error(error)]
        for name, error in errors.items()
    ]
    return render_table(["", "", measure.name], rows, text_column_count=2, css_class="bars")
