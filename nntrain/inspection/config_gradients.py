"""The gradient check of the network, loss and penalties that a config specifies, on its training data."""

from functools import partial

from nntrain.config.config import Config
from nntrain.config.data_splits import DataSplits, load_splits
from nntrain.config.defaults.resolve import resolve_config
from nntrain.config.document import ConfigDocument
from nntrain.config.member import MemberConfig
from nntrain.inspection.gradient_check import ArrayCheck, check_gradients
from nntrain.training.weight_decay import add_l2_penalty, expand_per_weight


def check_config_gradients(document: ConfigDocument) -> list[ArrayCheck]:
    """Check the network of `document`, or that of each candidate of its portfolio, whose name prefixes its arrays."""
    with document.locate_errors():
        user_config = document.validate(Config).with_training(dtype="float64")
        splits = load_splits(user_config)
        members = [member for member in resolve_config(user_config, splits).members if member.fold_index == 0]
        return [
            check._replace(name=f"{member.candidate}/{check.name}") if member.candidate else check
            for member in members
            for check in _check_member_gradients(member, splits)
        ]


def _check_member_gradients(config: MemberConfig, splits: DataSplits) -> list[ArrayCheck]:
    network = config.build_network(splits.encoder.input_spec, splits.encoder.targets, splits.train)
    loss = config.build_loss(network, splits.train)
    decays = expand_per_weight(network, config.regularizer.build(network))
    return check_gradients(network, splits.train, loss, partial(add_l2_penalty, decays=decays), config.seed)
