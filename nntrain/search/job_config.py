"""The config of a fold or a trial."""

from nntrain.config.config import Config


def pin_thread_count(config: Config) -> Config:
    """Return `config` with training.threads defaulted to 1, so that results do not depend on the available cores."""
    return config.with_training(threads=config.training.threads or 1)
