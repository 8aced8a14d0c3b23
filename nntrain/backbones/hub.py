"""Downloads the files of a backbone from the Hugging Face Hub, through that library's cache."""

import logging
from pathlib import Path
from typing import Any

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import disable_progress_bars

from nntrain.backbones.names import DOCUMENTED_BACKBONES, format_backbone_hint
from nntrain.errors import DownloadError
from nntrain.resources import setup_stopwatch

log = logging.getLogger("nntrain")

CONNECT_TIMEOUT_SECONDS = 3
NOT_FOUND_STATUS_CODES = (401, 403, 404)  # the Hub does not distinguish a missing repository from a private one


@setup_stopwatch.measure()
def download_file(repository: str, filename: str, show_progress: bool = False) -> Path:
    """Download the file `filename` of `repository` to the cache, and return its path."""
    try:
        # Unlike the download, this request is not retried, so it fails quickly without a connection.
        timeouts: Any = (CONNECT_TIMEOUT_SECONDS, constants.HF_HUB_ETAG_TIMEOUT, None, None)
        get_hf_file_metadata(hf_hub_url(repository, filename), timeout=timeouts)
        if show_progress and log.isEnabledFor(logging.INFO):
            log.info(f"Downloading {repository}, the first time only")
            return Path(hf_hub_download(repository, filename))
        with disable_progress_bars():
            return Path(hf_hub_download(repository, filename))
    except Exception as error:  # the library passes on the errors of the OS, of HTTP and of its storage backend
        cause = str(error).partition("\n")[0]
        hint = "check the name and the connection, or set model.backbone to a local directory"
        if isinstance(error, HfHubHTTPError):
            cause = f"HTTP status {error.response.status_code}"
            if error.response.status_code in NOT_FOUND_STATUS_CODES and repository not in DOCUMENTED_BACKBONES:
                hint = format_backbone_hint(repository)
        message = f"cannot download {filename} of {repository} ({cause or type(error).__name__})"
        raise DownloadError(message, hint=hint) from None
