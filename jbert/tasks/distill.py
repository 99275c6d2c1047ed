"""Distillation: MLM, the teacher's softened guesses, and the direction of its last hidden states."""

import jax
import jax.numpy as jnp
import optax

from jbert.config import ModelConfig, PretrainConfig
from jbert.model.layers import gather
from jbert.tasks.pretrain import Part, PretrainTask, class_stats, everywhere, masked_model_flops, weighted
from jbert.tokenizer import Tokenizer
from jbert.types import Batch, DropoutKey, Params, Stats

_FORWARD_SHARE = 1 / 3  # of a training step's work


class DistillTask(PretrainTask):
    def __init__(self, model: ModelConfig, config: PretrainConfig, tokenizer: Tokenizer, teacher: Part) -> None:
        super().__init__(model, config, tokenizer)
        self._teacher, self.frozen = teacher[0], {"teacher": teacher[1]}
        self._is_everywhere = config.soft_targets == "everywhere"
        self.loss_weights = {**self.loss_weights, "soft": config.soft_weight, "cosine": config.cosine_weight}

    def describe(self) -> str:
        return f"{super().describe()}, and a teacher's guesses at temperature {self.config.temperature:g}"

    def flops_per_token(self, seq_len: int) -> float:
        share = 1 if self._is_everywhere else self.config.mask_rate
        own, teacher = (masked_model_flops(network, seq_len, share) for network in (self.network, self._teacher))
        return own + _FORWARD_SHARE * teacher

    def prepare(self, batch: Batch, key: jax.Array) -> Batch:
        masked, real = super().prepare(batch, key), (batch.segment_ids > 0).astype(jnp.float32)
        weights = masked.weights | {"soft": real if self._is_everywhere else masked.weights["mlm"]}
        return masked._replace(weights=weights | ({"cosine": real} if self.config.cosine_weight else {}))

    def loss(self, params: Params, batch: Batch, key: DropoutKey | None) -> Stats:
        masked, temperature = batch.target_positions["mlm"], self.config.temperature
        scored = {"mlm": everywhere(batch) if self._is_everywhere else masked}
        hidden, logits = self.network.run(params, batch._replace(target_positions=batch.target_positions | scored), key)
        their_hidden, theirs = self._teacher.run(params["teacher"], batch._replace(target_positions=scored))

        ours = logits["mlm"]  # a teacher's vocabulary may be padded
        softened = [jax.nn.log_softmax(own[..., : ours.shape[-1]] / temperature) for own in (ours, theirs["mlm"])]
        divergence = temperature**2 * optax.losses.kl_divergence_with_log_targets(*softened)
        stats = class_stats(logits | {"mlm": gather(ours, masked) if self._is_everywhere else ours}, batch)
        stats["soft_loss"] = weighted(divergence, batch.weights["soft"])
        if self.config.cosine_weight:
            distances = optax.losses.cosine_distance(hidden, their_hidden, epsilon=1e-12)
            stats["cosine_loss"] = weighted(distances, batch.weights["cosine"])
        return stats
