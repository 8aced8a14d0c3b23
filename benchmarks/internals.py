"""Wrap every use of nntrain's private modules. The other benchmarks use only the CLI and the documented Python API."""

import timeit
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import cast

import numpy as np

from nntrain import Model
from nntrain.config import data_splits
from nntrain.config.config import Config
from nntrain.config.data import DataSpec
from nntrain.data.builtin import synthetic
from nntrain.engine.buffers import allocate_aligned_zeros
from nntrain.engine.host import CPU_NAME, LANES, REGISTER_BYTES
from nntrain.engine.language import Constexpr, Vectors, allocate_registers
from nntrain.engine.ops.matmul import get_block_shapes
from nntrain.engine.thread_group import ThreadGroup
from nntrain.io.idx import read_idx
from nntrain.io.split_directories import find_split_directories
from nntrain.resources import get_core_count
from nntrain.runs.plan import plan_fit
from nntrain.training.events import EpochEnd

# nntrain imports these modules lazily. A benchmark that excludes import time imports them before it starts the timer.
FIT_MODULE = "nntrain.runs.fit"
CSV_LOADING_MODULES = ("nntrain.io.csv_reader",)
NO_MODEL_MESSAGE = "no model yet"  # in the DataError of `nntrain.load` for a run that has saved no model
TEMPORARY_FILE_PATTERN = ".*.partial"  # matches the file of an atomic write in progress

type Weights = dict[str, np.ndarray]


class PreparedFit:
    """The encoded training rows and initial weights of a config, for timing the training loop alone."""

    def __init__(self, config: dict) -> None:
        plan = plan_fit(Config.model_validate(config))
        encoder = plan.splits.encoder
        self._config = plan.config.members[0]
        self._train = plan.splits.train
        self._network = self._config.build_network(encoder.input_spec, encoder.targets, self._train)
        self.initial_weights: Weights = self._network.state_dict()

    def get_training_arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the scaled inputs (rows, features) and the encoded targets (rows,)."""
        (chunk,) = self._train.iter_chunks()
        assert chunk.targets is not None
        return chunk.numeric[chunk.row_indices], chunk.targets[chunk.row_indices, 0]

    def iter_training_losses(self, weights: Weights) -> Iterator[float]:
        """Train from `weights` with a full-batch optimizer, and yield the training loss after each iteration."""
        self._network.load_state_dict(weights)
        for event in self._config.build_trainer(self._network, self._train, None).run_epochs():
            if isinstance(event, EpochEnd):
                yield cast(float, event.row["train_loss"])


def describe_kernel_target() -> str:
    return f"{CPU_NAME}, {8 * REGISTER_BYTES}-bit SIMD"


def import_csv_loading_modules() -> None:
    for name in CSV_LOADING_MODULES:
        import_module(name)


def load_splits(path: Path) -> object:
    """Read, split and encode the table at `path`, with the target `y` and 20% validation rows."""
    return data_splits.load_splits(Config(data=DataSpec(train=path, target="y", validation=0.2)).with_model(layers=[]))


def get_member_weights(model: Model) -> list[Weights]:
    return [member.network.state_dict() for member in model.members]


def count_members(model: Model) -> int:
    return len(model.members)


def count_member_parameters(model: Model) -> int:
    return model.members[0].network.parameter_count


def export_onnx(model: Model) -> bytes:
    from nntrain.export.model import to_onnx  # requires the optional onnx package

    return to_onnx(model).SerializeToString()


def generate_inverse_problem(generator: np.random.Generator, row_count: int) -> dict[str, np.ndarray]:
    """Draw `row_count` rows of the dataset of `nntrain data inverse` from `generator`."""
    return synthetic.generate_inverse(generator, row_count)


def read_mnist(directory: Path) -> tuple[np.ndarray, np.ndarray, Path]:
    """Return the training pixels, the training labels and the path of the test images in `directory`."""
    split_paths = find_split_directories(directory)
    images = read_idx(split_paths["train"])
    return images.pixels, np.asarray(images.labels, int), split_paths["test"]


def repeat_multiply_add(x: Vectors, iteration_count: int, accumulator_count: Constexpr) -> None:
    """Apply `iteration_count` multiply-adds to each of `accumulator_count` independent SIMD registers."""
    accumulators = allocate_registers(x, accumulator_count, 1)
    for index in range(accumulator_count):
        accumulators[index, 0] = x[index]
    for _ in range(iteration_count):
        for index in range(accumulator_count):
            accumulators[index, 0] = accumulators[index, 0] * x[0] + x[0]
    for index in range(accumulator_count):
        x[index] = accumulators[index, 0]


def measure_peak_flops(iteration_count: int = 20_000_000) -> float:
    """Return the float32 FLOP/s of all cores on register-only multiply-adds, as the best of 12 runs."""
    threads = ThreadGroup(get_core_count())
    block_shapes = get_block_shapes(np.dtype(np.float32).itemsize)
    accumulator_count = min(12, max(width * height for width, height in block_shapes.items()))
    for tape in threads.tapes:
        x = allocate_aligned_zeros((accumulator_count * LANES,), np.float32)
        tape.record(repeat_multiply_add, x, iteration_count, accumulator_count)
    flop_count = 2 * LANES * accumulator_count * iteration_count * len(threads.tapes)
    return flop_count / min(timeit.repeat(threads.run_tapes, number=1, repeat=12))
