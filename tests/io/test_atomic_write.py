import errno
import os
import stat

import pytest

from nntrain.errors import WriteError
from nntrain.io.atomic_write import atomic_write, batch_writes, write_text


def read_files(directory):
    return {path.name: path.read_text() for path in directory.iterdir()}


def test_batch_writes_syncs_all_files_before_renaming_them_in_order(tmp_path, monkeypatch):
    calls = []
    original_replace = os.replace

    def record_replace(source, destination):
        calls.append(destination.name)
        original_replace(source, destination)

    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append("fsync"))
    monkeypatch.setattr(os, "replace", record_replace)
    with batch_writes():
        for name in ("b", "a"):
            write_text(tmp_path / name, name)
    assert calls == ["fsync", "fsync", "b", "a"]
    assert read_files(tmp_path) == {"a": "a", "b": "b"}


def test_interrupted_batch_commits_only_completed_files(tmp_path):
    with pytest.raises(KeyboardInterrupt, match="simulated"), batch_writes():
        write_text(tmp_path / "complete", "new")
        with atomic_write(tmp_path / "incomplete") as file:
            file.write(b"partial")
            raise KeyboardInterrupt("simulated")
    assert read_files(tmp_path) == {"complete": "new"}


def test_full_disk_preserves_previous_files(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "disk full")

    write_text(tmp_path / "a", "old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(WriteError, match="a: cannot write: No space left"), batch_writes():
        for name in ("a", "b"):
            write_text(tmp_path / name, "new")
    assert read_files(tmp_path) == {"a": "old"}


def test_atomic_write_preserves_symlink_and_permissions(tmp_path):
    (tmp_path / "target").touch(0o600)
    (tmp_path / "link").symlink_to("target")
    write_text(tmp_path / "link", "new")
    assert (tmp_path / "link").is_symlink()
    assert read_files(tmp_path) == {"link": "new", "target": "new"}
    assert stat.S_IMODE((tmp_path / "target").stat().st_mode) == 0o600
