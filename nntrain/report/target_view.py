"""Views of a run with several targets that have one target, so that any section can show that target by itself."""

from dataclasses import dataclass, fields, replace

import numpy as np

from nntrain.dataset import ArrayDataset, select_target_rows
from nntrain.distributions.base import Distribution
from nntrain.heads.base import Head
from nntrain.heads.targets import Targets
from nntrain.metrics.base import TARGETS
from nntrain.model.model import Model
from nntrain.report.report_data import ReportData, SplitSample
from nntrain.runs.results import SPLIT_NAMES


@dataclass(repr=False)
class TargetModel(Model):
    """A model that predicts the marginal distribution of the target `target_index`."""

    target_index: int = 0

    @property
    def head(self) -> Head:
        return self.primary_member.head.target_heads[self.target_index]

    @property
    def targets(self) -> Targets:
        return self.head.targets

    def predict_distribution(self, dataset: ArrayDataset) -> Distribution:
        return super().predict_distribution(dataset).get_marginals()[self.target_index]


def needs_target_views(data: ReportData, model: Model) -> bool:
    """Return whether the targets of `model` have their own heads, or a sampled row of `data` lacks one."""
    samples = filter(None, (data.train_sample, data.evaluation_sample))
    return len(model.head.independent_heads) > 1 or any(np.isnan(sample.encoded_targets).any() for sample in samples)


def select_target(data: ReportData, model: Model, target_index: int) -> tuple[ReportData, Model]:
    """Return `data` and `model` for the target `target_index`, on the rows that have it."""
    view = TargetModel(**{field.name: getattr(model, field.name) for field in fields(model)}, target_index=target_index)
    name = model.targets.names[target_index]
    by_split = {split: ((data.metrics.get(split) or {}).get(TARGETS) or {}).get(name) for split in SPLIT_NAMES}
    metrics = {split: values for split, values in by_split.items() if values and values["loss"] is not None}
    train, evaluation = (
        sample and _select_sample(sample, view, metrics.get(sample.split, {}).get("rows", 0))
        for sample in (data.train_sample, data.evaluation_sample)
    )
    return replace(data, model=view, metrics=metrics, train_sample=train, evaluation_sample=evaluation), view


def _select_sample(sample: SplitSample, view: TargetModel, split_row_count: int) -> SplitSample | None:
    """Return the rows of `sample` that have the target of `view`. Its split has `split_row_count` such rows."""
    rows = np.flatnonzero(~np.isnan(sample.encoded_targets[:, view.target_index]))
    if not sample.weights[rows].any():
        return None
    out_of_fold = sample.out_of_fold
    if out_of_fold:
        marginal = out_of_fold.distribution.get_marginals()[view.target_index]
        out_of_fold = out_of_fold._replace(distribution=marginal.take(rows), indices=out_of_fold.indices[rows])
    dataset = select_target_rows(sample.dataset, view.target_index)
    row_count = max(split_row_count, len(rows))
    return SplitSample(view, sample.split, row_count, dataset, sample.file_row_indices[rows], out_of_fold)
