"""Benchmark prediction and evaluation, through the CLI and through the Python API."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from harness import Harness, make_nntrain_job, make_peer_job
from internals import count_members, export_onnx, get_member_weights
from measurement import format_row_count, measure_call
from peers import sklearn_commands
from peers.onnx_predict import OnnxPredictor
from problems import Problem, to_arrays

import nntrain

SINGLE_ROW_CALL_COUNT = 2000
ONNX_CHUNK_SIZE = 500  # rows, so that the activations fit in the CPU cache


def benchmark_predict(harness: Harness) -> None:
    """Time `nntrain predict` from CSV to CSV.

    Peers read with the faster pandas engine. The Arrow variants are included because Arrow reads and writes faster.
    """
    output_path = harness.directory / "predictions.csv"
    for problem, test_problem in _list_file_cases(harness):
        data_path = harness.ensure_data_file(test_problem)
        pipeline_path = harness.ensure_pipeline(problem)
        make_onnx_job = partial(
            make_peer_job, "onnx_predict", _export_pipeline(harness, problem), data_path, output_path
        )
        peer_jobs = {
            "scikit-learn": make_peer_job("sklearn_commands", "predict", pipeline_path, data_path, output_path),
            "onnxruntime": make_onnx_job("pandas", "pandas"),
            "onnxruntime with Arrow's writer": make_onnx_job("pandas", "arrow"),
            "onnxruntime with Arrow alone": make_onnx_job("arrow", "arrow"),
        }
        nntrain_job = make_nntrain_job("predict", harness.ensure_run(problem), data_path, "-o", output_path)
        harness.compare_jobs("`predict`", test_problem, nntrain_job, peer_jobs)


def benchmark_eval(harness: Harness) -> None:
    """Time `nntrain eval` on a CSV file and `Model.evaluate` on a data frame."""
    for problem, test_problem in _list_file_cases(harness):
        run_directory = harness.ensure_run(problem)
        data_path = harness.ensure_data_file(test_problem)
        nntrain_job = make_nntrain_job("eval", run_directory, data_path, "--json")
        peer_job = make_peer_job("sklearn_commands", "eval", harness.ensure_pipeline(problem), data_path)
        harness.compare_jobs("`eval`", test_problem, nntrain_job, {"scikit-learn": peer_job})
        functions: dict[str, Callable] = {
            "nntrain": nntrain.load(run_directory).evaluate,
            "scikit-learn": partial(sklearn_commands.compute_metrics, harness.load_pipeline(problem)),
        }
        frame = test_problem.generate_table().to_pandas()
        _compare_calls(harness, "`evaluate` of a data frame", test_problem, functions, frame)


def benchmark_python_predict(harness: Harness) -> None:
    """Time `Model.predict` on a data frame, a dict and an array.

    scikit-learn runs its whole pipeline on a data frame, and only its estimator, without scaling, on an array.
    """
    small = harness.small_problem
    for problem in (small, replace(small, class_count=0), harness.large_problem):
        numeric_problem = replace(problem, cardinalities=())
        frame_predictors = _load_predictors(harness, problem)
        array_predictors = _load_predictors(harness, numeric_problem)
        for row_count, call_count in ((1, SINGLE_ROW_CALL_COUNT // 20), (100_000, 1)):
            test_problem = replace(problem, row_count=row_count)
            frame = test_problem.generate_table().to_pandas()
            _compare_calls(harness, "`predict` of a data frame", test_problem, frame_predictors, frame, call_count)

        test_problem = replace(problem, row_count=1)
        (row,) = test_problem.generate_table().to_pylist()
        onnx_predictor = OnnxPredictor(_export_pipeline(harness, problem))
        dict_predictors = {"nntrain": frame_predictors["nntrain"], "onnxruntime": onnx_predictor.predict_dict}
        _compare_calls(harness, "`predict` of a dict", test_problem, dict_predictors, row, SINGLE_ROW_CALL_COUNT)

        for row_count, call_count in ((1, SINGLE_ROW_CALL_COUNT), (100_000, 1)):
            test_problem = replace(numeric_problem, row_count=row_count)
            array = to_arrays(test_problem.generate_table())["inputs"]
            _compare_calls(harness, "`predict` of an array", test_problem, array_predictors, array, call_count)


def benchmark_ensembles(harness: Harness) -> None:
    """Time the predictive distribution of 5 members against PyTorch, which receives standardized inputs."""
    from peers import torch_ensemble  # only this section requires PyTorch

    classification = replace(harness.small_problem, cardinalities=(), epochs=10)
    regression = replace(classification, class_count=0)
    cases: list[tuple[str, Problem, str, dict, int]] = [
        ("classes", classification, "softmax", {}, 200_000),
        ("mean and std", regression, "linear", {}, 200_000),
        ("two quantiles", regression, "linear", {"quantiles": [0.05, 0.95]}, 200_000),
        ("mode of 15 components", regression, "mixture", {}, 10_000),
    ]
    for title, problem, output_type, predict_options, row_count in cases:
        overrides = {"model.ensemble": 5, "model.output.type": output_type}
        model = nntrain.fit(harness.write_config(problem), overrides, out=harness.output_directory)
        test_problem = replace(problem, row_count=row_count)
        inputs = to_arrays(test_problem.generate_table())["inputs"]
        standardized = (inputs - inputs.mean(0)) / inputs.std(0, dtype=np.float32)
        peer_predict = torch_ensemble.build_predictor(get_member_weights(model), output_type)
        harness.compare_jobs(
            f"`predict` of 5 members: {title}",
            test_problem,
            partial(measure_call, partial(model.predict, inputs, **predict_options)),
            {"PyTorch": partial(measure_call, partial(peer_predict, standardized, **predict_options))},
        )


def benchmark_default_model(harness: Harness) -> None:
    """Time the default ensemble against onnxruntime on its ONNX export, each with its native input format."""
    for problem in (harness.small_problem, replace(harness.small_problem, class_count=0)):
        config = {"data": {"train": str(harness.ensure_data_file(problem)), "target": "y"}, "training": {"epochs": 2}}
        model = nntrain.fit(config, out=harness.output_directory)
        session = onnxruntime.InferenceSession(export_onnx(model))
        title = f"`predict` of the default model: {'classes' if problem.class_count else 'mean and std'}"
        for row_count, call_count in ((1, SINGLE_ROW_CALL_COUNT // 4), (10_000, 1)):
            frame = replace(problem, row_count=row_count).generate_table().drop_columns("y").to_pandas()
            nntrain_predict = partial(model.predict, frame if row_count > 1 else frame.iloc[0].to_dict())
            columns = {name: column.to_numpy()[:, None] for name, column in frame.items()}
            peer_jobs = {"onnxruntime": partial(measure_call, partial(session.run, None, columns), call_count)}
            if row_count > ONNX_CHUNK_SIZE:
                predict_in_chunks = partial(_run_in_chunks, session, columns, row_count)
                peer_jobs[f"in chunks of {ONNX_CHUNK_SIZE}"] = partial(measure_call, predict_in_chunks)
            shape = f"{format_row_count(row_count)}, {len(frame.columns)} columns, {count_members(model)} members"
            harness.compare_jobs(title, shape, partial(measure_call, nntrain_predict, call_count), peer_jobs)


def _list_file_cases(harness: Harness) -> list[tuple[Problem, Problem]]:
    """Return pairs of a training problem and the same problem with the row count of the test file."""
    cases = [(harness.small_problem, 2000), (harness.small_problem, 1_000_000), (harness.large_problem, 200_000)]
    return [(problem, replace(problem, row_count=row_count)) for problem, row_count in cases]


def _run_in_chunks(session: onnxruntime.InferenceSession, columns: dict[str, np.ndarray], row_count: int) -> list:
    return [
        session.run(None, {name: values[start : start + ONNX_CHUNK_SIZE] for name, values in columns.items()})
        for start in range(0, row_count, ONNX_CHUNK_SIZE)
    ]


def _export_pipeline(harness: Harness, problem: Problem) -> Path:
    """Export the scikit-learn model of `problem` to ONNX, and return the path of the file."""
    onnx_path = harness.get_path(problem, "onnx")
    sklearn_commands.run_export(harness.ensure_pipeline(problem), onnx_path)
    return onnx_path


def _load_predictors(harness: Harness, problem: Problem) -> dict[str, Callable]:
    """Return each library's predict function: for data frames if `problem` has categorical inputs, else for arrays."""
    pipeline = harness.load_pipeline(problem)
    estimator = pipeline if problem.cardinalities else pipeline[-1]
    onnx_predictor = OnnxPredictor(_export_pipeline(harness, problem))
    return {
        "nntrain": nntrain.load(harness.ensure_run(problem)).predict,
        "scikit-learn": estimator.predict_proba if problem.class_count else estimator.predict,
        "onnxruntime": onnx_predictor.predict_frame if problem.cardinalities else onnx_predictor.predict_array,
    }


def _compare_calls(
    harness: Harness, title: str, problem: Problem, functions: Mapping[str, Callable], data: object, call_count: int = 1
) -> None:
    jobs = {name: partial(measure_call, partial(function, data), call_count) for name, function in functions.items()}
    nntrain_job = jobs.pop("nntrain")
    harness.compare_jobs(title, problem, nntrain_job, jobs)
