import json
import logging

import pytest

from nntrain.cli.column_summaries import MAX_LISTED_COLUMNS, format_column_summaries
from nntrain.cli.fit_views import print_dry_run
from nntrain.config.loading import load_document
from nntrain.preprocessing.column_summary import ColumnSummary
from nntrain.runs.fit import FitRequest, dry_run_fit
from tests.networks import make_dense_spec

pytestmark = pytest.mark.usefixtures("working_directory")


def build_ensemble_trainer(*unit_counts):
    """Return a trainer whose members each have one hidden layer, with the sizes in `unit_counts`."""
    candidates = {f"units_{index}": {"layers": [make_dense_spec(count)]} for index, count in enumerate(unit_counts)}
    return dry_run_fit(FitRequest(load_document("p.yaml", [f"model.portfolio.candidates={json.dumps(candidates)}"])))


def test_layers_are_printed_when_members_share_architecture(capsys, caplog):
    caplog.set_level(logging.INFO, "nntrain")
    print_dry_run(build_ensemble_trainer(5, 5), as_json=True)
    assert [layer["shape"] for layer in json.loads(capsys.readouterr().out)["layers"]] == [[5], [3]]
    assert "Network: dense, relu [5] > softmax output [3]" in caplog.text
    assert "Ensemble: 1 member for each of the best of 2 candidates" in caplog.text


def test_layers_are_omitted_when_member_architectures_differ(capsys, caplog):
    caplog.set_level(logging.INFO, "nntrain")
    trainer = build_ensemble_trainer(5, 9)
    print_dry_run(trainer, as_json=True)
    summary = json.loads(capsys.readouterr().out)
    assert summary["layers"] is None
    assert summary["parameters"] is None
    min_count, max_count = (member.network.parameter_count for member in trainer.member_trainers)
    assert f"Networks: different architectures, {min_count} to {max_count} parameters" in caplog.text
    assert "dense" not in caplog.text
    print_dry_run(trainer, as_json=False)
    assert "# layer" not in capsys.readouterr().out


def test_numeric_columns_without_detail_are_omitted_first_from_long_column_list():
    summaries = [ColumnSummary(f"x{index}", "number") for index in range(MAX_LISTED_COLUMNS)]
    summaries += [ColumnSummary("age", "number", "2 missing"), ColumnSummary("town", "category", "3 values")]
    *table_lines, last_line = format_column_summaries(summaries)
    assert [line.split()[0] for line in table_lines[-3:]] == [f"x{MAX_LISTED_COLUMNS - 3}", "age", "town"]
    assert last_line == "and 2 more: 2 number"
