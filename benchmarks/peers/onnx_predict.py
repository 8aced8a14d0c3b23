"""Reproduce `nntrain predict` with onnxruntime: python -m peers.onnx_predict MODEL DATA OUTPUT READER WRITER

READER and WRITER are each `pandas` or `arrow`. The reader encodes the categorical columns, which is faster than
passing strings to the ONNX graph.
"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime

CHUNK_SIZE = 4096  # rows, so that the activations fit in the CPU cache


class OnnxPredictor:
    """An inference session and the preprocessing for a model from `sklearn_commands.run_export`."""

    def __init__(self, path: Path | str) -> None:
        self.session = onnxruntime.InferenceSession(path)
        metadata = {name: json.loads(text) for name, text in self.session.get_modelmeta().custom_metadata_map.items()}
        self.mean = np.array(metadata["mean"], np.float32)
        self.scale = np.array(metadata["scale"], np.float32)
        self.numeric_names = metadata["numeric_names"]
        self.classes = metadata["classes"]
        self.categories = metadata["categories"]
        self.one_hot_tables = [np.eye(len(labels), dtype=np.float32) for labels in self.categories.values()]

    def predict_array(self, numeric: np.ndarray, category_codes: Sequence = ()) -> np.ndarray:
        """Predict from unscaled `numeric` (rows, features) and one array of `category_codes` per categorical column."""
        if len(numeric) > CHUNK_SIZE:
            chunks = (slice(start, start + CHUNK_SIZE) for start in range(0, len(numeric), CHUNK_SIZE))
            return np.vstack(
                [self.predict_array(numeric[chunk], [codes[chunk] for codes in category_codes]) for chunk in chunks]
            )
        inputs = (numeric - self.mean) / self.scale
        if category_codes:
            one_hot = (table[codes] for table, codes in zip(self.one_hot_tables, category_codes, strict=True))
            inputs = np.hstack([inputs, *one_hot])
        (outputs,) = self.session.run(None, {"x0": inputs})
        return np.hstack([1 - outputs, outputs]) if len(self.classes) == 2 else outputs

    def predict_dict(self, row: dict) -> np.ndarray:
        codes = [[labels.index(row[name])] for name, labels in self.categories.items()]
        return self.predict_array(np.array([[row[name] for name in self.numeric_names]], np.float32), codes)

    def predict_frame(self, frame) -> np.ndarray:
        import pandas as pd

        codes = [pd.Categorical(frame[name], labels).codes for name, labels in self.categories.items()]
        return self.predict_array(frame[self.numeric_names].to_numpy(np.float32), codes)


class PandasImportBlocker:
    """A meta path finder that stops pyarrow from importing pandas, which takes longer than a small prediction job."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def predict_with_pandas(predictor: OnnxPredictor, data_path: str) -> np.ndarray:
    from peers.pandas_io import read_frame

    return predictor.predict_frame(read_frame(Path(data_path)))


def predict_with_arrow(predictor: OnnxPredictor, data_path: str) -> np.ndarray:
    sys.meta_path.insert(0, PandasImportBlocker())
    import pyarrow as pa
    from pyarrow import compute, csv

    types = dict.fromkeys(predictor.numeric_names, pa.float32()) | dict.fromkeys(predictor.categories, pa.string())
    table = csv.read_csv(data_path, convert_options=csv.ConvertOptions(column_types=types, include_columns=list(types)))
    codes = [
        compute.index_in(table[name], pa.array(labels)).to_numpy() for name, labels in predictor.categories.items()
    ]
    return predictor.predict_array(np.array([table[name].to_numpy() for name in predictor.numeric_names]).T, codes)


def write_predictions(classes: list[str], probabilities: np.ndarray, output_path: str, writer: str) -> None:
    columns = {f"probability_{label}": column for label, column in zip(classes, probabilities.T, strict=True)}
    if writer == "arrow":
        import pyarrow as pa
        from pyarrow import csv

        labels = pa.DictionaryArray.from_arrays(probabilities.argmax(1), classes)
        csv.write_csv(pa.table({"prediction": labels} | columns), output_path)
    else:
        import pandas as pd

        labels = pd.Categorical.from_codes(probabilities.argmax(1), classes)
        pd.DataFrame({"prediction": labels} | columns).to_csv(output_path, index=False)


def main() -> None:
    model_path, data_path, output_path, reader, writer = sys.argv[1:]
    predictor = OnnxPredictor(model_path)
    predict_file = {"pandas": predict_with_pandas, "arrow": predict_with_arrow}[reader]
    write_predictions(predictor.classes, predict_file(predictor, data_path), output_path, writer)


if __name__ == "__main__":
    main()
