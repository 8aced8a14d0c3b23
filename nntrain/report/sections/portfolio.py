"""The section that compares the candidates of a portfolio."""

from nntrain.model.model import Model
from nntrain.report.markup import Section, render_table, render_tag, render_user_text


def build_portfolio_section(model: Model) -> Section | None:
    if not (candidates := model.metrics.get("portfolio")):
        return None
    metric = candidates[0]["metric"]
    header = ["candidate", "members", "parameters", f"screening {metric}", f"validation {metric}", "weight"]
    rows = [
        [
            render_user_text(candidate["name"]),
            candidate["members"],
            candidate["parameters"],
            candidate["screening"],
            candidate["validation"],
            f"{candidate['weight']:.0%}",
        ]
        for candidate in candidates
    ]
    caption = (
        "Each score is that of single, uncalibrated members on the rows that they held out. All candidates trained on "
        "the screening folds, and only the selected ones on the others. A mixture usually scores better than each."
    )
    selected_count = sum(candidate["weight"] > 0 for candidate in candidates)
    subtitle = f"The model mixes {selected_count:,} of {len(candidates):,} candidates."
    return Section("Portfolio", subtitle, [render_table(header, rows), render_tag("p", render_tag("small", caption))])
