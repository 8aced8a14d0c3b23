import json

import pytest

from nntrain.network.passes import Objective
from tests.commands import run_cli, write_csv

pytestmark = pytest.mark.usefixtures("working_directory")


def test_gradcheck_passes_with_dropout_weight_decay_and_all_zero_row():
    write_csv("zeros.csv", a=[0, 0.5, -0.5], b=[0, -1.5, 1.5], y=[0.1, 0.2, 0.7])
    overrides = [
        "data={train: zeros.csv, target: y, validation: 0}",
        "model.layers.0.dropout=0.3",
        "regularizer.weight_decay=0.1",
    ]
    report = run_cli("gradcheck", "p.yaml", *overrides, "--json").parse_json()
    checks = report["arrays"]
    assert report["passed"]
    assert report["worst_error"] == max(check["error"] for check in checks)
    assert report["worst_error"] < 1e-6
    assert [check["name"] for check in checks] == ["layers.0.weight", "layers.0.bias", "output.weight", "output.bias"]
    assert list(checks[0]) == ["name", "shape", "checked", "error", "passed"]


def test_gradcheck_detects_injected_gradient_error(monkeypatch):
    compute_gradient = Objective.__call__

    def compute_corrupted_gradient(objective, weights):
        loss, gradient = compute_gradient(objective, weights)
        gradient[-1] *= 1.01
        return loss, gradient

    monkeypatch.setattr(Objective, "__call__", compute_corrupted_gradient)
    result = run_cli("gradcheck", "p.yaml")
    assert result.exit_code == 1
    assert "Failed: the maximum relative error" in result.out
    assert "in output.bias" in result.out
    assert json.loads(run_cli("gradcheck", "p.yaml", "--json").out)["passed"] is False
