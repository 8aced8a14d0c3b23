"""A column type that is only registered supports fitting, storage, prediction, display and ONNX export."""

import re
from dataclasses import dataclass, replace

import numpy as np
import onnxruntime
import pytest

import nntrain
from nntrain.data.inference_data import read_batches
from nntrain.export.model import to_onnx
from nntrain.io.cells import TextColumn
from nntrain.preprocessing.column_types.base import Column, ParsedColumn
from nntrain.preprocessing.column_types.registry import COLUMN_TYPES

ROW_COUNT = 120
SIZE_PATTERN = re.compile(r"(\d+)x(\d+)(\w*)")


@dataclass(frozen=True)
class SizeColumn(Column):
    """Cells such as "640x480px", with the width and the height as features, and the unit as fitted state."""

    unit: str = ""

    kind = "size"

    @classmethod
    def infer_from_cells(cls, parser, name):
        cells = parser.table.columns[name]
        return cls(name) if isinstance(cells, TextColumn) and all(map(SIZE_PATTERN.fullmatch, cells.sample)) else None

    def parse_values(self, parser):
        cells = parser.table.columns[self.name].tolist()
        return np.array([cell.removesuffix(self.unit).split("x") for cell in cells], float)

    def parse_training_values(self, parser, is_explicit):
        column = replace(self, unit=SIZE_PATTERN.fullmatch(parser.table.columns[self.name].sample[0])[3])
        return ParsedColumn(column, column.parse_values(parser))

    @property
    def numeric_feature_names(self):
        return [f"{self.name} (width)", f"{self.name} (height)"]

    def compute_numeric_features(self, values):
        return list(values.T)

    def state_dict(self):
        return super().state_dict() | {"unit": self.unit}

    @classmethod
    def from_state_dict(cls, state):
        return cls(state["name"], state["unit"])

    def format_values(self, decoded, tolerance):
        return [f"{width:.0f}{self.unit} wide" for width in decoded]

    def build_onnx_features(self, graph, input_name, missing_markers):
        return [graph.add_input(input_name, np.float64, [2])]


@pytest.fixture
def registered_size_column():
    COLUMN_TYPES.insert(0, SizeColumn)
    yield
    COLUMN_TYPES.remove(SizeColumn)


@pytest.mark.usefixtures("registered_size_column")
def test_registered_column_type_is_fitted_stored_predicted_and_exported(tmp_path, write_file):
    rng = np.random.default_rng(0)
    sizes = rng.integers(10, 100, (ROW_COUNT, 2))
    colors = rng.choice(["red", "blue"], ROW_COUNT)
    noise_feature = rng.normal(size=ROW_COUNT)
    targets = sizes[:, 0] - sizes[:, 1] + rng.normal(size=ROW_COUNT)
    rows = zip(colors, sizes, noise_feature, targets, strict=True)
    path = write_file(["color,size,x,y", *(f"{color},{size[0]}x{size[1]}px,{x},{y}" for color, size, x, y in rows)])
    config = {
        "data": {"train": str(path), "target": "y"},
        "model": {"layers": [{"type": "dense", "units": 8}]},
        "training": {"epochs": 200},
    }
    nntrain.fit(config, out=tmp_path / "run")

    model = nntrain.load(tmp_path / "run" / "model.h5")
    assert model.encoder.columns[1] == SizeColumn("size", unit="px")
    assert model.encoder.feature_names == ["size (width)", "size (height)", "x", "color=blue", "color=red"]

    predictions = model.predict(path)["prediction"]
    assert np.corrcoef(predictions, targets)[0, 1] > 0.9
    first_row = {"color": str(colors[0]), "size": f"{sizes[0, 0]}x{sizes[0, 1]}px", "x": noise_feature[0]}
    np.testing.assert_allclose(model.predict(first_row)["prediction"], predictions[:1], rtol=1e-4)

    (batch,) = read_batches(model.encoder, path, {}, with_targets=False)
    assert model.encoder.format_column(batch.dataset, 1) == [f"{width}px wide" for width in sizes[:, 0]]

    session = onnxruntime.InferenceSession(to_onnx(model).SerializeToString())
    feed = {"color": colors.astype(object)[:, None], "size": sizes.astype(float), "x": noise_feature[:, None]}
    (onnx_predictions,) = session.run(["prediction"], feed)
    np.testing.assert_allclose(onnx_predictions.ravel(), predictions, atol=1e-3)
