"""`nntrain.fit` without `out` writes each run to its own directory, which no later fit renames."""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import nntrain
from nntrain.errors import ConfigError
from nntrain.runs.run_directory import RunDirectory
from tests.commands import run_cli

pytestmark = pytest.mark.usefixtures("working_directory")


def fit_with_seed(seed, **options):
    return nntrain.fit("p.yaml", {"seed": seed, "training.epochs": 2}, **options)


def save_run_path(seed):
    """Fit with `seed`, and write `model.run` to a file."""
    Path(f"{seed}.txt").write_text(str(fit_with_seed(seed).run))


def fit_in_forked_processes(seeds):
    processes = [multiprocessing.get_context("fork").Process(target=save_run_path, args=[seed]) for seed in seeds]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


def fit_in_threads(seeds):
    with ThreadPoolExecutor(len(seeds)) as pool:
        list(pool.map(save_run_path, seeds))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("fit_concurrently", [fit_in_threads, fit_in_forked_processes])
def test_concurrent_fits_write_separate_runs_and_keep_the_previous_run(fit_concurrently):
    assert run_cli("fit", "p.yaml", "seed=9", "training.epochs=2").exit_code == 0
    seeds = [0, 1, 2, 3]
    fit_concurrently(seeds)
    assert [nntrain.load(Path(f"{seed}.txt").read_text()).seed for seed in seeds] == seeds
    assert sorted(nntrain.load(path).seed for path in Path("runs").glob("p.*")) == [*seeds, 9]
    assert nntrain.load("p.yaml").seed in seeds


def test_run_path_is_valid_after_later_fits_and_chdir(monkeypatch, tmp_path_factory):
    first = fit_with_seed(1)
    loaded = nntrain.load("runs/p")
    second = fit_with_seed(2)
    assert nntrain.load("p.yaml").seed == 2
    assert run_cli("fit", "p.yaml", "seed=3", "training.epochs=2").exit_code == 0
    assert nntrain.load("p.yaml").seed == 3
    explicit = fit_with_seed(4, out="explicit")
    monkeypatch.chdir(tmp_path_factory.mktemp("other"))
    assert [nntrain.load(model.run).seed for model in (first, loaded, second, explicit)] == [1, 1, 2, 4]


def test_resume_continues_the_latest_run_in_place():
    fit_with_seed(1)
    latest = fit_with_seed(2)
    resumed = nntrain.fit("p.yaml", {"seed": 2, "training.epochs": 4}, resume=True)
    assert resumed.run == latest.run
    assert nntrain.load(latest.run).metrics["epochs"] == 4


def test_invalid_config_creates_no_run_and_keeps_the_link():
    fit_with_seed(1)
    with pytest.raises(ConfigError):
        nntrain.fit("p.yaml", {"training.metrics": ["rmse"]})
    assert sorted(os.listdir("runs")) == ["p", "p.1"]
    assert nntrain.load("p.yaml").seed == 1


def test_fit_succeeds_while_a_command_uses_the_default_directory(caplog):
    assert run_cli("fit", "p.yaml", "seed=9", "training.epochs=2").exit_code == 0
    with RunDirectory(Path("runs/p")).lock(keep_previous=True):
        model = fit_with_seed(1)
    assert nntrain.load(model.run).seed == 1
    assert nntrain.load("runs/p").seed == 9
    assert "does not refer to the latest run" in caplog.text


def test_command_replaces_a_link_to_a_deleted_run():
    fit_with_seed(1).run.rename("moved")
    assert run_cli("fit", "p.yaml", "seed=2", "training.epochs=2").exit_code == 0
    assert nntrain.load("p.yaml").seed == 2
