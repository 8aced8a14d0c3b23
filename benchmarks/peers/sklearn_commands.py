"""Reproduce nntrain's commands with pandas and scikit-learn: python -m peers.sklearn_commands COMMAND ARGUMENT ...

Each command imports only the modules that it uses. The network is float32, and inputs are not checked for NaN.
"""

import json
import pickle
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import sklearn
from peers.pandas_io import find_columns, read_frame

sklearn.set_config(assume_finite=True, skip_parameter_validation=True)
warnings.filterwarnings("ignore", "Stochastic Optimizer")


def build_pipeline(problem: dict, frame: pd.DataFrame):
    """Return an unfitted pipeline that, like nntrain, validates on 20% of the rows and restores the best epoch."""
    from sklearn.compose import make_column_transformer
    from sklearn.neural_network import MLPClassifier, MLPRegressor
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

    scaler = make_pipeline(FunctionTransformer(np.asarray, kw_args={"dtype": np.float32}), StandardScaler(copy=False))
    one_hot = OneHotEncoder(handle_unknown="ignore", sparse_output=False, dtype=np.float32)
    transformer = make_column_transformer(
        (scaler, find_columns(frame, "number")), (one_hot, find_columns(frame, "category"))
    )
    estimator_class = MLPClassifier if problem["class_count"] else MLPRegressor
    estimator = estimator_class(
        hidden_layer_sizes=problem["hidden_sizes"],
        batch_size=problem["batch_size"],
        max_iter=problem["epochs"],
        n_iter_no_change=problem["epochs"],
        early_stopping=True,
        validation_fraction=0.2,
        alpha=0,
        random_state=0,
    )
    return make_pipeline(transformer, estimator)


def load_pipeline(path: Path):
    return pickle.loads(Path(path).read_bytes())


def compute_metrics(pipeline, frame: pd.DataFrame) -> dict:
    from sklearn import metrics

    probabilities = pipeline.predict_proba(frame)
    targets = pd.Categorical(frame["y"], pipeline.classes_).codes
    predictions = probabilities.argmax(1)
    roc_scores = probabilities if len(pipeline.classes_) > 2 else probabilities[:, 1]
    return {
        "accuracy": metrics.accuracy_score(targets, predictions),
        "log_loss": metrics.log_loss(targets, probabilities),
        "macro_f1": metrics.f1_score(targets, predictions, average="macro"),
        "roc_auc": metrics.roc_auc_score(targets, roc_scores, multi_class="ovr"),
        "confusion": metrics.confusion_matrix(targets, predictions).tolist(),
    }


def _prepare_fit(data_path: Path, problem_json: str) -> tuple:
    """Return an unfitted pipeline and the data frame at `data_path`."""
    frame = read_frame(Path(data_path))
    return build_pipeline(json.loads(problem_json), frame), frame


def run_fit(data_path: Path, problem_json: str, output_path: Path) -> None:
    pipeline, frame = _prepare_fit(data_path, problem_json)
    Path(output_path).write_bytes(pickle.dumps(pipeline.fit(frame, frame["y"])))


def run_fit_with_metrics(data_path: Path, problem_json: str, output_path: Path) -> None:
    """Fit the pipeline to `data_path` and compute the training metrics, which `nntrain fit` also reports."""
    pipeline, frame = _prepare_fit(data_path, problem_json)
    pipeline.fit(frame, frame["y"])
    Path(output_path).write_bytes(pickle.dumps((pipeline, compute_metrics(pipeline, frame))))


def run_predict(pipeline_path: Path, data_path: Path, output_path: Path) -> None:
    pipeline = load_pipeline(pipeline_path)
    probabilities = pipeline.predict_proba(read_frame(Path(data_path)))
    table = pd.DataFrame(probabilities, columns=pipeline.classes_).add_prefix("probability_")
    table.insert(0, "prediction", pd.Categorical.from_codes(probabilities.argmax(1), pipeline.classes_))
    table.to_csv(output_path, index=False)


def run_eval(pipeline_path: Path, data_path: Path) -> None:
    print(compute_metrics(load_pipeline(pipeline_path), read_frame(Path(data_path))))


def run_cv(data_path: Path, problem_json: str) -> None:
    from sklearn.model_selection import cross_validate

    pipeline, frame = _prepare_fit(data_path, problem_json)
    print(cross_validate(pipeline, frame, frame["y"], scoring=["accuracy", "neg_log_loss"], n_jobs=-1))


def run_sweep(data_path: Path, problem_json: str, grid_json: str) -> None:
    """Run a grid search over the learning rates and weight decays in `grid_json`, without a refit.

    Each trial has its own validation split, as in `nntrain sweep`, so the outer split holds out only 10 rows.
    """
    from sklearn.model_selection import GridSearchCV, ShuffleSplit

    pipeline, frame = _prepare_fit(data_path, problem_json)
    learning_rates, weight_decays = json.loads(grid_json)
    grid = {"mlpclassifier__learning_rate_init": learning_rates, "mlpclassifier__alpha": weight_decays}
    split = ShuffleSplit(1, test_size=10, random_state=0)
    print(GridSearchCV(pipeline, grid, cv=split, refit=False, n_jobs=-1).fit(frame, frame["y"]).best_params_)


def run_export(pipeline_path: Path, output_path: Path) -> None:
    """Export the network in `pipeline_path` to ONNX at `output_path`, with the preprocessing as model metadata."""
    from onnx import TensorProto, helper, numpy_helper, save

    transformer, network = load_pipeline(pipeline_path)
    output_operator = {"softmax": "Softmax", "logistic": "Sigmoid", "identity": "Identity"}[network.out_activation_]
    layer_count = len(network.coefs_)
    nodes = []
    initializers = []
    for index, (weight, bias) in enumerate(zip(network.coefs_, network.intercepts_, strict=True)):
        initializers += [numpy_helper.from_array(weight, f"w{index}"), numpy_helper.from_array(bias, f"b{index}")]
        activation = "Relu" if index < layer_count - 1 else output_operator
        nodes.append(helper.make_node("Gemm", [f"x{index}", f"w{index}", f"b{index}"], [f"a{index}"]))
        nodes.append(helper.make_node(activation, [f"a{index}"], [f"x{index + 1}"]))
    graph_input = helper.make_tensor_value_info("x0", TensorProto.FLOAT, [None, None])
    graph_output = helper.make_tensor_value_info(f"x{layer_count}", TensorProto.FLOAT, [None, None])
    graph = helper.make_graph(nodes, "network", [graph_input], [graph_output], initializers)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])

    _, (_, scaler), numeric_names = transformer.transformers_[0]
    _, one_hot, categorical_names = transformer.transformers_[1]
    metadata = {
        "mean": scaler.mean_,
        "scale": scaler.scale_,
        "numeric_names": numeric_names,
        "classes": getattr(network, "classes_", []),
        "categories": dict(zip(categorical_names, getattr(one_hot, "categories_", []), strict=True)),
    }
    helper.set_model_props(
        model, {name: json.dumps(value, default=np.ndarray.tolist) for name, value in metadata.items()}
    )
    save(model, output_path)


COMMANDS: dict[str, Callable[..., None]] = {
    "fit": run_fit,
    "predict": run_predict,
    "eval": run_eval,
    "cv": run_cv,
    "sweep": run_sweep,
    "export": run_export,
}

if __name__ == "__main__":
    command, *arguments = sys.argv[1:]
    COMMANDS[command](*arguments)
