"""history.csv: one row per epoch, buffered and flushed at most once every `FLUSH_SECONDS`."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING

from nntrain.errors import DataError
from nntrain.io.atomic_write import atomic_write, translate_write_errors
from nntrain.model.callbacks import Callback
from nntrain.runs.record import has_usable_progress
from nntrain.stored_format import HistoryRow

if TYPE_CHECKING:
    from nntrain.model.ensemble_trainer import EnsembleTrainer

FLUSH_SECONDS = 0.04  # with steps at most 50 ms apart, a row waits less than 0.1 s


class HistoryCallback(Callback):
    """Appends history rows to `path`, after the `contents` from a checkpoint and the `rows` from a sweep trial."""

    def __init__(self, path: Path, contents: bytes = b"", rows: Iterable[HistoryRow] = ()) -> None:
        self.path = path
        self._initial_contents = contents
        self._columns = contents.partition(b"\n")[0].decode().split(",") if contents else []
        self._pending_rows = list(rows)
        self._next_flush_time = 0.0

    def create_file(self) -> None:
        with atomic_write(self.path) as file:
            file.write(self._initial_contents)

    def on_epoch_end(self, row: HistoryRow) -> None:
        self._pending_rows.append(row)

    def on_step(self, trainer: EnsembleTrainer) -> None:
        if self._pending_rows and (now := monotonic()) >= self._next_flush_time:
            self.flush_rows()
            self._next_flush_time = now + FLUSH_SECONDS

    def on_train_end(self, trainer: EnsembleTrainer) -> None:
        if trainer.has_numbered_history:
            self.sort_rows([member.trainer.epoch for member in trainer.all_trainers])

    def on_exception(self, trainer: EnsembleTrainer, error: BaseException) -> None:
        if has_usable_progress(error):
            self.flush_rows()

    def flush_rows(self) -> None:
        rows = self._pending_rows
        if not rows:
            return
        self._pending_rows = []
        with translate_write_errors(self.path), self.path.open("a", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            if not self._columns:
                self._columns = list(rows[0])
                writer.writerow(self._columns)
            writer.writerows(map(row.get, self._columns) for row in rows)

    def sort_rows(self, epoch_counts: Sequence[int]) -> None:
        """Sort the file by member and epoch, keeping the last row of each epoch up to `epoch_counts[member - 1]`."""
        header, *lines = self.read_bytes().splitlines(keepends=True)
        member_column = self._columns.index("member")
        epoch_column = self._columns.index("epoch")
        latest_lines = {}
        for line in lines:
            cells = line.split(b",")
            member = int(cells[member_column])
            epoch = int(cells[epoch_column])
            if epoch <= epoch_counts[member - 1]:
                latest_lines[member, epoch] = line
        with atomic_write(self.path) as file:
            file.writelines([header, *(latest_lines[key] for key in sorted(latest_lines))])

    def read_bytes(self) -> bytes:
        self.flush_rows()
        with translate_write_errors(self.path):
            return self.path.read_bytes()


def read_history(path: Path) -> dict[str, list[float]]:
    """Return the columns of the history at `path`, with NaN for an empty cell. A truncated last row is omitted."""
    try:
        rows = list(csv.reader(path.read_text().split("\n")[:-1]))
        return {name: [float(cell or "nan") for cell in cells] for name, *cells in zip(*rows, strict=True)}
    except (OSError, ValueError) as error:
        raise DataError(
            f"{path}: cannot read the history: {error}", hint="run `nntrain fit --resume` to regenerate it"
        ) from None
