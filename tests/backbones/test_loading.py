"""Reading backbones from a directory, and from a mock of the Hugging Face Hub."""

import hashlib
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from nntrain.config.defaults.backbone import DEFAULT_BACKBONE
from nntrain.config.yaml_io import read_yaml
from tests.commands import ROOT, assert_error, run_cli
from tests.tiny_backbones import make_tensors, write_backbone, write_photos

pytestmark = pytest.mark.usefixtures("photo_directory")


@pytest.fixture
def photo_directory(working_directory):
    write_photos("photos", count_per_class=5, side=24)


def run_dry_fit(backbone):
    return run_cli("fit", "--dry-run", "data.train=photos", f"model.backbone={backbone}")


def replace_tensor(name, change):
    tensors = make_tensors("resnet18")
    return tensors | {name: np.ascontiguousarray(change(tensors[name]))}


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (make_tensors("efficientnet_b0"), "the tensor 'conv1.weight' is missing"),
        (make_tensors("resnet18") | {"layer1.0.se.weight": np.zeros(1)}, "'layer1.0.se.weight' is unexpected"),
        (replace_tensor("layer2.0.bn1.bias", lambda tensor: tensor[1:]), "'layer2.0.bn1.bias' has shape (5,)"),
        (replace_tensor("layer2.0.conv1.weight", lambda tensor: tensor[1:]), "do not match"),
        (replace_tensor("layer2.1.conv2.weight", lambda tensor: tensor[:, 1:]), "do not match"),
        (replace_tensor("conv1.weight", lambda tensor: tensor[0]), "not that of a convolution"),
        (replace_tensor("conv1.weight", lambda tensor: tensor[:, :1]), "do not match"),
        (replace_tensor("bn1.weight", lambda tensor: tensor * np.nan), "'bn1.weight' has invalid values"),
        (replace_tensor("bn1.running_var", np.negative), "'bn1.running_var' has invalid values"),
    ],
)
def test_mismatched_weights_are_named_with_exit_code_3(tensors, message):
    result = run_dry_fit(write_backbone("backbone", "resnet18", tensors))
    assert_error(result, 3, message)
    assert "backbone/model.safetensors" in result.err


def test_weights_of_another_width_are_rejected():
    assert_error(run_dry_fit(write_backbone("backbone", "resnet18", num_features=512)), 3, "9 pooled features")


@pytest.mark.parametrize("filename", ["model.safetensors", "config.json"])
@pytest.mark.parametrize("length", [0, 40, -3])
def test_truncated_file_is_named_with_exit_code_3(filename, length):
    path = Path(write_backbone("backbone"), filename)
    path.write_bytes(path.read_bytes()[:length])
    assert_error(run_dry_fit("backbone"), 3, str(path))


def test_pickled_weights_are_not_read():
    Path(write_backbone("backbone"), "model.safetensors").rename("backbone/pytorch_model.bin")
    assert_error(run_dry_fit("backbone"), 3, "model.safetensors: no such file")


def test_variant_with_the_same_tensors_but_other_padding_is_rejected():
    write_backbone("backbone", "tf_efficientnet_b0", make_tensors("efficientnet_b0"))
    assert_error(run_dry_fit("backbone"), 3, "'tf_efficientnet_b0' is not supported")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("resnet50", "such as timm/resnet50.a1_in1k"),
        ("ResNet18", "such as timm/resnet18.a1_in1k"),
        ("backbone/model.safetensors", "model.backbone is the file"),
    ],
)
def test_invalid_backbone_name_gets_a_specific_hint(name, expected):
    write_backbone("backbone")
    assert_error(run_dry_fit(name), 3, expected)


def test_directory_is_relative_to_the_config_file():
    Path("project").mkdir()
    directory = write_backbone("project/weights")
    Path("project/c.yaml").write_text("data: {train: ../photos}\nmodel: {backbone: weights}\n")
    assert (
        run_cli("fit", "project/c.yaml", "--dry-run", "--json").parse_json()["config"]["model"]["backbone"] == directory
    )


def test_backbone_for_a_table_is_a_config_error():
    assert_error(run_cli("fit", "p.yaml", f"model.backbone={write_backbone('backbone')}"), 2, "requires images")


@pytest.fixture
def mock_hub():
    """Serve a tiny backbone under every repository name, and return the server's URL."""
    directory = Path(write_backbone("served"))

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = directory / self.path.rpartition("/")[2]
            content = path.read_bytes() if path.is_file() else b""
            self.send_response(200 if content else 404)
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def unreachable_hub():
    """Return the URL of a port that is reserved, but refuses connections."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


def run_with_hub(url, *arguments):
    """Run a fit in a new process, because huggingface_hub reads its settings on import."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": url, "HF_HOME": os.path.abspath("hub"), "NO_PROXY": "*", "PYTHONPATH": str(ROOT)}
    environment["TQDM_POSITION"] = "-1"  # shows the progress bar without a terminal
    command = [sys.executable, "-m", "nntrain", "fit", "data.train=photos", "training.epochs=1", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def test_default_backbone_is_downloaded_once(mock_hub, unreachable_hub):
    first = run_with_hub(mock_hub, "--dry-run")
    assert f"Downloading {DEFAULT_BACKBONE}" in first.stderr
    assert "100%" in first.stderr
    second = run_with_hub(unreachable_hub, "--dry-run")
    assert f"backbone: {DEFAULT_BACKBONE}" in second.stdout
    assert "Downloading" not in second.stderr


def test_without_connection_default_trains_from_scratch_and_named_backbone_fails(unreachable_hub):
    default = run_with_hub(unreachable_hub, "--out", "run")
    assert default.returncode == 0, default.stderr
    assert "training from scratch" in default.stderr
    assert read_yaml(Path("run/config.yaml")).value["model"]["layers"][0]["type"] == "conv"
    named = run_with_hub(unreachable_hub, "model.backbone=timm/resnet18.a1_in1k")
    assert named.returncode == 3
    assert "cannot download config.json of timm/resnet18.a1_in1k" in named.stderr
