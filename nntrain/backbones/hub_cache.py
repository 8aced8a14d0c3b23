"""Finds a file in the cache of huggingface_hub, whose own lookup imports an HTTP client, which takes 0.1 s."""

from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE


def find_cached_file(repository: str, filename: str) -> Path | None:
    """Return `filename` in the cached main revision of `repository`, or None."""
    directory = Path(HF_HUB_CACHE, "--".join(["models", *repository.split("/")]))
    try:
        path = directory / "snapshots" / (directory / "refs" / "main").read_text() / filename
        return path if path.is_file() else None
    except OSError, ValueError:
        return None
