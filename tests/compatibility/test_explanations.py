"""`predict --explain` on runs of every released format, of which the first three store no reference."""

import numpy as np
import pandas as pd

import nntrain
from tests.compatibility.test_stored_runs import FINISHED, get_data_path, parametrize_runs


@parametrize_runs(FINISHED)
def test_contributions_sum_to_an_output_column(run):
    model = nntrain.load(run / "model.h5")
    columns = pd.DataFrame(model.predict(get_data_path(run), explain=True))
    names = model.targets.names
    for prefix in [""] if len(names) == 1 else [f"{name}_" for name in names]:
        contributions = columns[[name for name in columns if name.startswith(f"{prefix}contribution_")]]
        outputs = columns.drop(columns=list(contributions)).select_dtypes(float)
        errors = np.abs(outputs.to_numpy() - contributions.to_numpy().sum(1, keepdims=True))
        assert errors.min(1).max() < 1e-6
