"""The training step of Muon: a step of AdamW that skips the hidden weight matrices, and then their own updates."""

from dataclasses import replace
from itertools import takewhile

from nntrain.engine.thread_group import ThreadGroup
from nntrain.layers.dense import Affine
from nntrain.network.batch_loader import STEP
from nntrain.network.loss import Loss
from nntrain.network.network import Network
from nntrain.optimizers.first_order import FIRST_MOMENT
from nntrain.optimizers.muon import MatrixSettings, record_matrix_update
from nntrain.training.train_step import TrainStep, UpdateSettings


class MuonTrainStep(TrainStep):
    """`settings.optimizer` must be AdamW. The threads divide the matrices among them."""

    def __init__(
        self, network: Network, loss: Loss, settings: UpdateSettings, batch_size: int, max_threads: int, iterations: int
    ) -> None:
        hidden_blocks = takewhile(lambda block: network.output_layer not in block.children, network.blocks)
        layers = (layer for block in hidden_blocks for layer in block.iter_layers() if isinstance(layer, Affine))
        weights = [layer.weight for layer in layers if layer.weight.trainable]
        self._matrices = {
            weight: MatrixSettings(weight.size // weight.shape[0], iterations, *settings.get_hyperparameters(weight))
            for weight in weights
        }
        # With a multiplier of 0, AdamW updates only the moments of a matrix.
        multipliers = {**settings.learning_rate_multipliers, **{weight.name: 0 for weight in weights}}
        super().__init__(
            network, loss, replace(settings, learning_rate_multipliers=multipliers), batch_size, max_threads
        )

    def _record_update(self, thread_group: ThreadGroup, thread: int) -> None:
        super()._record_update(thread_group, thread)
        tape = thread_group.tapes[thread]
        step_index = self.executor.cursors[thread, STEP:]
        for weight, settings in list(self._matrices.items())[thread :: len(thread_group.tapes)]:
            values = weight.view(self.network.storage, padded=True)
            momentum = weight.view(self.moments[FIRST_MOMENT], padded=True)
            record_matrix_update(tape, values, momentum, settings, self._coefficients, step_index)
        thread_group.record_barrier(tape)
