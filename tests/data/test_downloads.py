"""Download tests, which connect only to a loopback HTTP server that the `server` fixture starts."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from nntrain.cli import terminal
from nntrain.cli.app import run_command_line
from nntrain.data.builtin.downloads import PUBLIC_DATASETS, PublicDataset, download_dataset
from nntrain.errors import DataError, WriteError

FILES = {"images.gz": bytes(range(256)) * 1000, "labels.gz": b"labels"}


class MirrorHandler(BaseHTTPRequestHandler):
    """Serves FILES at /<mode>/<name>, where the mode is valid, corrupt, truncated or missing."""

    def do_GET(self):
        self.server.request_paths.append(self.path)
        _, mode, name = self.path.split("/")
        content = FILES[name]
        self.send_response(404 if mode == "missing" else 200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write({"valid": content, "corrupt": content[::-1], "truncated": content[:3], "missing": b""}[mode])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), MirrorHandler) as server:
        server.request_paths = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def make_dataset(server, *modes):
    """Return a PublicDataset of FILES that has one mirror on `server` for each of `modes`."""
    checksums = {name: f"sha256:{hashlib.sha256(content).hexdigest()}" for name, content in FILES.items()}
    return PublicDataset("A test dataset.", tuple(f"{server.url}/{mode}" for mode in modes), checksums)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def ignore_progress(*progress):
    pass


def test_download_reports_progress_and_skips_existing_files(server, tmp_path):
    progress = []
    for _ in range(2):
        download_dataset(make_dataset(server, "valid"), tmp_path / "dataset", lambda *update: progress.append(update))
    assert read_files(tmp_path / "dataset") == FILES
    assert server.request_paths == ["/valid/images.gz", "/valid/labels.gz"]
    assert progress[0] == ("images.gz", 2**16, 256_000)
    assert progress[-1] == ("labels.gz", 6, 6)


def test_download_falls_back_to_next_mirror(server, tmp_path):
    download_dataset(make_dataset(server, "missing", "corrupt", "truncated", "valid"), tmp_path, ignore_progress)
    assert read_files(tmp_path) == FILES


@pytest.mark.parametrize(
    ("mode", "cause"), [("missing", "HTTP 404"), ("corrupt", "checksum"), ("truncated", "interrupted")]
)
def test_failed_download_reports_cause_and_writes_no_file(server, tmp_path, mode, cause):
    with pytest.raises(DataError, match=f"{mode}/images.gz: .*{cause}"):
        download_dataset(make_dataset(server, mode), tmp_path, ignore_progress)
    assert read_files(tmp_path) == {}


def test_existing_file_with_wrong_checksum_is_not_overwritten(server, tmp_path):
    (tmp_path / "labels.gz").write_bytes(b"existing")
    with pytest.raises(WriteError, match=r"labels\.gz: .* does not match the published sha256 checksum"):
        download_dataset(make_dataset(server, "valid"), tmp_path, ignore_progress)
    assert read_files(tmp_path) == {"labels.gz": b"existing"}
    assert server.request_paths == []


@pytest.mark.parametrize(("is_terminal", "progress_text"), [(False, "downloading images.gz"), (True, "256.0/256.0 kB")])
def test_data_command_downloads_from_mirror_option(server, tmp_path, monkeypatch, capsys, is_terminal, progress_text):
    monkeypatch.setitem(PUBLIC_DATASETS, "mnist", make_dataset(server, "missing"))
    monkeypatch.setattr(terminal, "is_terminal", lambda stream: is_terminal)
    assert run_command_line(["data", "mnist", "-o", str(tmp_path), "--mirror", f"{server.url}/valid/"]) == 0
    assert read_files(tmp_path) == FILES
    assert progress_text in capsys.readouterr().err
    assert run_command_line(["data", "mnist", "-o", str(tmp_path / "labels.gz")]) == 5
    assert "cannot write" in capsys.readouterr().err


@pytest.mark.parametrize("name", PUBLIC_DATASETS)
def test_checksum_length_matches_digest_size(name):
    for checksum in PUBLIC_DATASETS[name].checksums.values():
        algorithm, digest = checksum.split(":")
        assert len(bytes.fromhex(digest)) == hashlib.new(algorithm).digest_size
