import numpy as np

from nntrain.runs.history import HistoryCallback, read_history


def test_rows_are_buffered_until_flush_interval_elapses(tmp_path, monkeypatch):
    timestamps = iter([1.0, 1.001, 1.002, 1.05])
    monkeypatch.setattr("nntrain.runs.history.monotonic", lambda: next(timestamps))
    history = HistoryCallback(tmp_path / "history.csv")
    history.create_file()
    for epoch in (1, 2, 3):
        history.on_epoch_end({"epoch": epoch})
        history.on_step(trainer=None)
    assert read_history(history.path)["epoch"] == [1]
    history.on_step(trainer=None)
    assert read_history(history.path)["epoch"] == [1, 2, 3]


def test_truncated_last_row_is_ignored_on_read_and_dropped_on_resume(tmp_path):
    path = tmp_path / "history.csv"
    rows = [{"epoch": 1, "loss": None}, {"epoch": 2, "loss": 0.2}, {"epoch": 3, "loss": 0.1 * 3}]
    history = HistoryCallback(path, rows=rows)
    history.create_file()
    checkpoint_contents = history.read_bytes()
    path.write_bytes(checkpoint_contents + b"4,0.")
    assert read_history(path)["epoch"] == [1, 2, 3]

    resumed = HistoryCallback(path, checkpoint_contents)
    resumed.create_file()
    resumed.on_epoch_end({"loss": 7.0, "epoch": 4})
    resumed.flush_rows()
    np.testing.assert_array_equal(read_history(path)["loss"], [np.nan, 0.2, 0.1 * 3, 7.0])
