"""The warning for a classifier that predicts one class, and the order of metrics for imbalanced classes."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import nntrain
from nntrain.metrics.class_balance import choose_leading_metrics, get_single_class_warning
from tests.commands import run_cli
from tests.random_tables import make_table

pytestmark = pytest.mark.usefixtures("working_directory")

SETTINGS = [
    "data.train=rows.csv",
    "data.target=y",
    "model.layers=[]",
    "training.epochs=15",
    "optimizer.learning_rate=0.1",
]


def write_rare_classes(labels):
    def compute_target(x, noise):
        is_rare = 0.3 * x[0] + noise > 1.5
        return np.where(is_rare, np.resize(labels, len(noise)), "common")

    pd.DataFrame(make_table(400, compute_target, input_count=1)).to_csv("rows.csv", index=False)


def test_every_command_warns_and_leads_with_average_precision():
    write_rare_classes(["rare"])
    commands = [["fit", *SETTINGS, "--out", "run"], ["eval", "run"], ["cv", *SETTINGS, "--jobs", "1", "--out", "cv"]]
    for command in commands:
        result = run_cli(*command)
        assert "predicts one class only (y = 'common')" in result.err
        assert result.out.splitlines()[2].startswith("average_precision")
    for run in ("run", "cv"):
        assert run_cli("report", run).exit_code == 0
        html = Path(run, "report.html").read_text(encoding="utf-8")
        assert "predicts one class only" in html
        assert '<div class="tiles"><div><span>average_precision' in html


@pytest.mark.parametrize("labels", [["rare"], ["rare", "scarce"]])
def test_suggested_setting_makes_the_model_predict_other_classes(labels):
    write_rare_classes(labels)
    setting = re.search(r"train with ([\w.=]+)", run_cli("fit", *SETTINGS).err)[1]
    assert "one class only" not in run_cli("fit", *SETTINGS, setting, "--out", "run").err
    assert len(set(nntrain.load("run").predict("rows.csv")["prediction"])) > 1


@pytest.mark.parametrize(
    ("confusion", "is_imbalanced", "should_warn"),
    [
        ([[40, 10], [5, 45]], False, False),
        ([[90, 4], [3, 3]], True, False),
        ([[0, 50], [0, 50]], True, True),
        ([[9, 0], [0, 0]], True, False),
        ([[[4, 1], [1, 4]], [[6, 0], [4, 0]]], True, True),
        ({"true": [3, 3, 4], "predicted": [0, 0, 10], "correct": [0, 0, 4], "top_confusions": []}, True, True),
    ],
)
def test_class_balance_is_read_from_every_form_of_confusion(confusion, is_imbalanced, should_warn):
    metrics = {"confusion": confusion}
    assert bool(choose_leading_metrics(metrics)) == is_imbalanced
    assert bool(get_single_class_warning(metrics, "all rows")) == should_warn
