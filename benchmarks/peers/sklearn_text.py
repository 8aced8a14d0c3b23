"""TF-IDF and a linear model with pandas and scikit-learn.

python -m peers.sklearn_text fit TRAIN_CSV TASK TOLERANCE MODEL_PATH
python -m peers.sklearn_text predict MODEL_PATH DATA_CSV OUTPUT_CSV

The penalties were chosen on validation folds. float32 and min_df=2 make the pipeline faster at the same accuracy.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import sklearn

LOGISTIC_PENALTY = 0.05
RIDGE_PENALTY = 4.0

sklearn.set_config(assume_finite=True, skip_parameter_validation=True)


def read_frame(path: str) -> pd.DataFrame:
    return pd.read_csv(path, keep_default_na=False)


def fit_pipeline(train_path: str, task: str, tolerance: str, model_path: str) -> None:
    """Fit and pickle the pipeline. A string column is text if most of its values are distinct."""
    from sklearn.compose import make_column_transformer
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression, Ridge
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    frame = read_frame(train_path)
    targets = frame.pop("target")
    numbers = list(frame.select_dtypes("number"))
    texts = [name for name in frame if name not in numbers and 2 * frame[name].nunique() > len(frame)]
    categories = [name for name in frame if name not in (*numbers, *texts)]
    vectorizers = [
        (TfidfVectorizer(analyzer=analyzer, ngram_range=lengths, min_df=2, sublinear_tf=True, dtype=np.float32), name)
        for name in texts
        for analyzer, lengths in (("word", (1, 2)), ("char_wb", (2, 4)))
    ]
    one_hot = OneHotEncoder(handle_unknown="ignore", dtype=np.float32)
    features = make_column_transformer(*vectorizers, (one_hot, categories), (StandardScaler(), numbers))
    if task == "classification":
        estimator = LogisticRegression(alpha=LOGISTIC_PENALTY, tol=float(tolerance))
    else:
        estimator = Ridge(alpha=RIDGE_PENALTY, tol=float(tolerance))
    Path(model_path).write_bytes(pickle.dumps(make_pipeline(features, estimator).fit(frame, targets)))


def write_predictions(model_path: str, data_path: str, output_path: str) -> None:
    """Write the prediction of each row and, like nntrain, the probability of each class."""
    pipeline = pickle.loads(Path(model_path).read_bytes())
    frame = read_frame(data_path)
    if not hasattr(pipeline, "predict_proba"):
        pd.DataFrame({"prediction": pipeline.predict(frame)}).to_csv(output_path, index=False)
        return
    import pyarrow as pa
    from pyarrow import csv

    probabilities = pipeline.predict_proba(frame)
    columns = {f"probability_{label}": column for label, column in zip(pipeline.classes_, probabilities.T, strict=True)}
    csv.write_csv(pa.table({"prediction": pipeline.classes_[probabilities.argmax(1)], **columns}), output_path)


if __name__ == "__main__":
    {"fit": fit_pipeline, "predict": write_predictions}[sys.argv[1]](*sys.argv[2:])
