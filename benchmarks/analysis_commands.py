"""Benchmark `gradcheck`, `inspect`, `report`, `export`, `cv` and `sweep`.

The docstring of each peer script states how its computation differs from the nntrain command's.
"""

import json
from dataclasses import replace

from harness import Harness, make_nntrain_job, make_peer_job

SWEEP_GRID = {"optimizer.learning_rate": [3e-4, 1e-3, 3e-3], "regularizer.weight_decay": [1e-5, 1e-3]}


def benchmark_gradcheck_and_inspect(harness: Harness) -> None:
    for problem in (harness.small_problem, harness.large_problem):
        nntrain_job = make_nntrain_job("gradcheck", harness.write_config(problem), "--json")
        peer_job = make_peer_job("torch_derivatives", "gradcheck", harness.ensure_data_file(problem), problem.to_json())
        harness.compare_jobs("`gradcheck`", problem, nntrain_job, {"PyTorch": peer_job})

        sample_problem = replace(problem, row_count=2000)
        sample_path = harness.ensure_data_file(sample_problem)
        nntrain_job = make_nntrain_job("inspect", harness.ensure_run(problem), sample_path, "--json")
        peer_job = make_peer_job("torch_derivatives", "inspect", sample_path, problem.to_json())
        harness.compare_jobs("`inspect`", sample_problem, nntrain_job, {"PyTorch": peer_job})


def benchmark_report_and_export(harness: Harness) -> None:
    report_path = harness.directory / "report.html"
    for problem in (harness.small_problem, harness.large_problem):
        run_directory = harness.ensure_run(problem)
        pipeline_path = harness.ensure_pipeline(problem)
        nntrain_job = make_nntrain_job("report", run_directory, "-o", report_path)
        peer_job = make_peer_job("sklearn_report", pipeline_path, harness.ensure_data_file(problem), report_path)
        harness.compare_jobs("`report`", problem, nntrain_job, {"scikit-learn with matplotlib": peer_job})

        nntrain_job = make_nntrain_job("export", run_directory, "-o", harness.get_path(problem, "run.onnx"))
        peer_job = make_peer_job("sklearn_commands", "export", pipeline_path, harness.directory / "model.onnx")
        harness.compare_jobs("`export`", problem, nntrain_job, {"scikit-learn with onnx": peer_job})


def benchmark_cv_and_sweep(harness: Harness) -> None:
    grid_json = json.dumps(list(SWEEP_GRID.values()))
    for problem in (harness.small_problem, replace(harness.large_problem, epochs=2)):
        config_path = harness.write_config(problem, sweep={"space": SWEEP_GRID})
        data_path = harness.ensure_data_file(problem)
        nntrain_job = make_nntrain_job("cv", config_path, "--out", harness.directory / "cv")
        peer_job = make_peer_job("sklearn_commands", "cv", data_path, problem.to_json())
        harness.compare_jobs("`cv`, 5 folds", problem.describe_training(), nntrain_job, {"scikit-learn": peer_job})

        nntrain_job = make_nntrain_job("sweep", config_path, "--out", harness.directory / "sweep")
        peer_job = make_peer_job("sklearn_commands", "sweep", data_path, problem.to_json(), grid_json)
        harness.compare_jobs("`sweep`, 6 trials", problem.describe_training(), nntrain_job, {"scikit-learn": peer_job})
