"""Writes the Hessian, the Gauss-Newton matrix and the Jacobian of `nntrain inspect` as .npy files."""

from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np

from nntrain.dataset import Dataset
from nntrain.errors import ConfigError
from nntrain.inspection.inspector import Inspector
from nntrain.inspection.jacobian import Jacobian
from nntrain.inspection.loss_surface import HESSIAN_PRODUCT_PASSES, estimate_forward_mac_count
from nntrain.io.atomic_write import atomic_write
from nntrain.model.model import Model

MAX_MATRIX_WEIGHTS = 5000  # a (weights, weights) matrix then takes 200 MB
MAX_MATRIX_MAC_COUNT = 10**13  # several minutes


class JacobianAxesJson(TypedDict):
    outputs: list[str]
    inputs: list[str]


class ParameterJson(TypedDict):
    name: str
    shape: tuple[int, ...]
    start: int  # the index of its first element along each axis of a matrix


class ArrayAxesJson(TypedDict, total=False):
    """The keys that `inspect --json` adds to label the axes of the written arrays."""

    jacobian: JacobianAxesJson
    weights: list[ParameterJson]


class ArrayPaths(NamedTuple):
    """The output path of each array, or None if the array is not requested."""

    hessian: Path | None = None
    gauss_newton: Path | None = None
    jacobian: Path | None = None

    @property
    def paths_by_flag(self) -> dict[str, Path]:
        paths = {"--hessian": self.hessian, "--gauss-newton": self.gauss_newton, "--jacobian": self.jacobian}
        return {flag: path for flag, path in paths.items() if path}

    @property
    def matrix_flags(self) -> list[str]:
        """The flags of the requested (weights, weights) matrices."""
        return [flag for flag in self.paths_by_flag if flag != "--jacobian"]


def check_array_paths(paths: ArrayPaths, model: Model) -> None:
    """Raise ConfigError if `paths` collide, or `model` has too many weights."""
    flags_by_path: dict[Path, str] = {}
    for flag, path in paths.paths_by_flag.items():
        first_flag = flags_by_path.setdefault(path.resolve(), flag)
        if first_flag != flag:
            raise ConfigError(
                f"{flag}: {path} is also the path of {first_flag}", hint="pass a different path to each option"
            )
    weight_count = sum(parameter.size for parameter in model.primary_member.network.parameters)
    if paths.matrix_flags and weight_count > MAX_MATRIX_WEIGHTS:
        flag = paths.matrix_flags[0]
        raise ConfigError(
            f"{flag}: the network has {weight_count:,} weights, and the limit is {MAX_MATRIX_WEIGHTS:,}",
            hint=f"omit {flag} to estimate only the extreme eigenvalues",
        )


def write_arrays(paths: ArrayPaths, inspector: Inspector) -> ArrayAxesJson:
    """Write each array that has a path in `paths`, and return the labels of their axes."""
    _check_row_counts(paths, inspector)
    axes: ArrayAxesJson = {}
    if paths.jacobian and inspector.dataset:
        axes["jacobian"] = _write_jacobian(paths.jacobian, Jacobian(inspector.model), inspector.dataset)
    if paths.matrix_flags and (loss_surface := inspector.loss_surface):
        if paths.hessian:
            with atomic_write(paths.hessian) as file:
                np.save(file, loss_surface.compute_hessian())
        if paths.gauss_newton:
            with atomic_write(paths.gauss_newton) as file:
                np.save(file, loss_surface.compute_gauss_newton())
        parameters = inspector.network.named_parameters
        axes["weights"] = [
            {"name": name, "shape": parameters[name].shape, "start": indices.start}
            for name, indices in inspector.network.get_parameter_slices().items()
        ]
    return axes


def _check_row_counts(paths: ArrayPaths, inspector: Inspector) -> None:
    """Raise ConfigError if `inspector` has no rows for an array in `paths`, or they exceed `MAX_MATRIX_MAC_COUNT`."""
    if paths.jacobian and not inspector.dataset:
        raise ConfigError("--jacobian requires input rows, but there are none", hint="pass a non-empty DATA file")
    network = inspector.network
    weight_count = len(network.storage_indices)
    for flag in paths.matrix_flags:
        if not inspector.labeled_dataset:
            message = f"{flag} requires rows with targets, but there are none"
            raise ConfigError(message, hint="pass a DATA file that has the target columns")
        if flag == "--hessian":
            row_mac_count = weight_count * HESSIAN_PRODUCT_PASSES * estimate_forward_mac_count(network)
        else:
            row_mac_count = weight_count**2 * network.head.logit_count
        max_row_count = MAX_MATRIX_MAC_COUNT // row_mac_count
        row_count = len(inspector.labeled_dataset)
        if row_count > max_row_count:
            message = f"{flag}: the data has {row_count:,} rows, and the limit for this network is {max_row_count:,}"
            raise ConfigError(message, hint="pass a DATA file with fewer rows")


def _write_jacobian(path: Path, jacobian: Jacobian, dataset: Dataset) -> JacobianAxesJson:
    """Stream the (rows, outputs, inputs) Jacobian to `path` in batches, so that memory use stays bounded."""
    shape = (len(dataset), len(jacobian.output_names), len(jacobian.input_names))
    with atomic_write(path) as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f8", "fortran_order": False, "shape": shape})
        for batch in jacobian.iter_batches(dataset):
            file.write(jacobian(batch).astype("<f8").tobytes())
    return {"outputs": jacobian.output_names, "inputs": jacobian.input_names}
