"""Measure pretrained backbones. Each DIRECTORY has train/ and test/, with one subdirectory for each class.

python benchmarks/backbones.py accuracy DIRECTORY [KEY=VALUE ...]    the default over 3 seeds, or with overrides
python benchmarks/backbones.py speed DIRECTORY [frozen] [step]       beside PyTorch with timm, at 224 x 224
python benchmarks/backbones.py memory DIRECTORY                      fine-tuning on 10,000 crops of its photos
python benchmarks/backbones.py table DIRECTORY [KEY=VALUE ...]       a CSV of paths and labels beside the directories
"""

import compileall
import csv
import json
import os
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from image_memory import write_photos
from measurement import (
    NNTRAIN_COMMAND,
    Measurement,
    describe_hardware,
    measure_interleaved,
    measure_process,
    print_header,
    print_row,
)

import nntrain
from nntrain.io.image_directories import list_images
from nntrain.io.images import read_images

SEED_COUNT = 3
ROUND_COUNT = 3
BACKBONES = {"MobileNetV4": "mobilenetv4_conv_small.e2400_r224_in1k", "ResNet-18": "resnet18.a1_in1k"}
PEER_COMMAND = [sys.executable, Path(__file__).parent / "peers" / "timm_backbone.py"]
PEER_OPTIONS = ((), ("batch_statistics",), ("compiled",), ("compiled", "batch_statistics"))
SIDE = 224
BATCH_SIZE = 16
STEPS_PER_EPOCH = 3
STEP_EPOCHS = 6  # of which the first and the last fit only the head, and the second records the step


def benchmark_accuracy(directory: Path, scratch: Path, *overrides: str) -> None:
    print_header(["Seed", "Validation accuracy", "Test accuracy", "Test log loss", "Best epoch", "Time", "Peak memory"])
    accuracies = []
    for seed in range(SEED_COUNT):
        arguments = [f"data.train={directory}", f"seed={seed}", *overrides, "--out", scratch / str(seed), "--json"]
        measurement = measure_process(*NNTRAIN_COMMAND, "fit", *arguments)
        metrics = json.loads(measurement.stdout)
        accuracies.append(metrics["test"]["accuracy"])
        scores = [f"{metrics['validation']['accuracy']:.1%}", f"{accuracies[-1]:.1%}", f"{metrics['test']['loss']:.3f}"]
        costs = [f"{measurement.seconds:.0f} s", f"{measurement.peak_megabytes:,.0f} MB"]
        print_row([seed, *scores, metrics["best_epoch"], *costs])
    print(f"\nMean test accuracy: {statistics.mean(accuracies):.2%}")


def measure_nntrain_step(name: str, data_path: Path) -> Measurement:
    """Time a step of `nntrain fit` with the default features of many layers, which the peer does not compute."""
    run = data_path.with_name("step")
    settings = [f"data.train={data_path}", "data.validation=0", f"model={{backbone: timm/{name}, layers: []}}"]
    training = f"training={{epochs: {STEP_EPOCHS}, batch_size: {BATCH_SIZE}, checkpoint_seconds: 1000}}"
    result = measure_process(*NNTRAIN_COMMAND, "fit", *settings, training, "--out", run, "--quiet")
    with open(run / "history.csv") as history:
        epoch_seconds = [float(row["seconds"]) for row in csv.DictReader(history)]
    return result._replace(seconds=statistics.median(epoch_seconds[2:-1]) / STEPS_PER_EPOCH)


def measure_peer_step(name: str, options: tuple[str, ...]) -> Measurement:
    result = measure_process(*PEER_COMMAND, "step", name, *options)
    return result._replace(seconds=float(result.stdout))


def compare_jobs(title: str, nntrain_job: partial[Measurement], peer_job: partial[Measurement]) -> None:
    results = measure_interleaved({"nntrain": nntrain_job, "peer": peer_job}, ROUND_COUNT)
    ours, peer = results["nntrain"], results["peer"]
    memory = f"{ours.peak_megabytes:,.0f} / {peer.peak_megabytes:,.0f}"
    print_row([title, f"{ours.seconds:.3f} s", f"{peer.seconds:.3f} s", f"{peer.seconds / ours.seconds:.2f}", memory])


def benchmark_speed(directory: Path, scratch: Path, *sections: str) -> None:
    """Run `sections`, by default all of: frozen, step."""
    print(describe_hardware())
    print_header(["Job", "nntrain", "PyTorch", "Speedup", "Peak MB, nntrain / PyTorch"])
    if not sections or "frozen" in sections:
        name = BACKBONES["MobileNetV4"]
        train = directory / "train"
        fit = [*NNTRAIN_COMMAND, "fit", f"data.train={train}", f"model={{backbone: timm/{name}, fine_tune: false}}"]
        fit_job = partial(measure_process, *fit, "--out", scratch / "run")
        fit_job()  # downloads the weights, and fills the kernel cache
        peer_model = scratch / "model.pt"
        compare_jobs("Frozen fit", fit_job, partial(measure_process, *PEER_COMMAND, "frozen", name, train, peer_model))
        photo = min(directory.glob("test/*/*"))
        predict_job = partial(measure_process, *NNTRAIN_COMMAND, "predict", scratch / "run", photo)
        predict_job()
        compare_jobs(
            "One photo", predict_job, partial(measure_process, *PEER_COMMAND, "predict", name, peer_model, photo)
        )
    if not sections or "step" in sections:
        # The time of a step depends on the fraction of zero activations, so the images are real.
        pixels = read_images(directory / "train", size=(SIDE, SIDE), channels=3, depth=8).pixels
        rows = np.linspace(0, len(pixels) - 1, BATCH_SIZE * STEPS_PER_EPOCH, dtype=int)
        data_path = scratch / "data.npz"
        np.savez(data_path, inputs=pixels[rows], targets=np.arange(len(rows)) % 4)
        for title, name in BACKBONES.items():
            nntrain_job = partial(measure_nntrain_step, name, data_path)
            nntrain_job()
            options = min(PEER_OPTIONS, key=partial(measure_peer_step, name))
            peer_job = partial(measure_peer_step, name, options)
            compare_jobs(f"Step, {title} (PyTorch: {', '.join(options) or 'eager'})", nntrain_job, peer_job)


def benchmark_memory(directory: Path, scratch: Path) -> None:
    write_photos(directory / "train", scratch)
    fit = [*NNTRAIN_COMMAND, "fit", f"data.train={scratch / 'photos'}", "training.epochs=3", "--out", scratch / "run"]
    measurement = measure_process(*fit)
    print(f"{measurement.seconds:.0f} s, {measurement.peak_megabytes:,.0f} MB")


def benchmark_table(directory: Path, scratch: Path, *overrides: str) -> None:
    for split in ("train", "test"):
        files = list_images(directory.absolute() / split, labeled=True)
        with open(scratch / f"{split}.csv", "w", newline="") as table:
            csv.writer(table).writerows([("photo", "label"), *((file.path, file.label) for file in files)])
    sources = {
        "Directories": [f"data.train={directory}"],
        "CSV": [f"data.train={scratch / 'train.csv'}", f"data.test={scratch / 'test.csv'}", "data.target=label"],
    }
    print_header(["Source", "Test accuracy", "Test log loss"])
    for title, settings in sources.items():
        result = measure_process(*NNTRAIN_COMMAND, "fit", *settings, *overrides, "--out", scratch / title, "--json")
        metrics = json.loads(result.stdout)["test"]
        print_row([title, f"{metrics['accuracy']:.2%}", f"{metrics['loss']:.6f}"])


BENCHMARKS = {
    "accuracy": benchmark_accuracy,
    "speed": benchmark_speed,
    "memory": benchmark_memory,
    "table": benchmark_table,
}


def main() -> None:
    if len(sys.argv) < 3 or sys.argv[1] not in BENCHMARKS:
        raise SystemExit(__doc__)
    name, directory, *arguments = sys.argv[1:]
    for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(variable, None)
    compileall.compile_dir(nntrain.__path__[0], quiet=1)  # as pip does, even with PYTHONDONTWRITEBYTECODE
    with tempfile.TemporaryDirectory() as scratch:
        BENCHMARKS[name](Path(directory), Path(scratch), *arguments)


if __name__ == "__main__":
    main()
