"""Transformers' BERT on PyTorch, trained on jbert's batches. Only the benchmarks import this."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
import transformers
from torch.nn.functional import cross_entropy

from jbert.config import Config
from jbert.families import bert
from jbert.types import Batch

Targets = dict[str, tuple[Any, Any, Any]]  # for each term of the loss: its targets' rows, positions and values


class Peer:
    """It has PyTorch's own AdamW, schedule, clipping and dropout. On a GPU it computes in bfloat16, as jbert does."""

    def __init__(self, config: Config, vocab_size: int, device: str = "cpu") -> None:
        self.config, self.device, recipe = config, device, config.optimizer
        settings = bert.FAMILY.write_config(config.model, ("mlm", "nsp")) | {"vocab_size": vocab_size}
        with torch.device(device):
            self.model = transformers.BertForPreTraining(transformers.BertConfig(**settings))
        weights = list(self.model.parameters())
        groups = [
            {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": recipe.weight_decay},
            {"params": [weight for weight in weights if weight.ndim == 1], "weight_decay": 0.0},
        ]
        betas, steps = (recipe.beta1, recipe.beta2), config.train.last_step
        self._optimizer = torch.optim.AdamW(groups, recipe.learning_rate, betas, recipe.epsilon, fused=True)
        warmup = round(recipe.warmup_fraction * steps)
        self._schedule = transformers.get_linear_schedule_with_warmup(self._optimizer, warmup, steps)
        self._compiled_loss: Callable[..., Any] | None = None

    def leanest_step(self, batch: Batch, compiled: bool = False) -> Callable[[], Any]:
        """Return a step on this batch with the least work that Transformers can do.

        Each row is one sequence with no mask, which lets PyTorch use flash attention, and no unused logit is computed.
        """
        batch = self.as_torch(batch)
        inputs, targets = (batch.tokens.ids, None, batch.tokens.type_ids), self.targets(batch)
        if compiled and not self._compiled_loss:
            self._compiled_loss = torch.compile(self.loss)
        loss = self._compiled_loss if compiled and self._compiled_loss else self.loss
        return lambda: self.update(lambda: loss(inputs, targets))

    def as_torch(self, batch: Batch) -> Any:
        return jax.tree.map(lambda array: torch.from_numpy(np.array(array, np.int64)).to(self.device), batch)

    @staticmethod
    def targets(batch: Any) -> Targets:
        used = {term: weights.nonzero(as_tuple=True) for term, weights in batch.weights.items()}
        return {term: (at[0], batch.target_positions[term][at], batch.targets[term][at]) for term, at in used.items()}

    def logits(self, inputs: tuple[Any, ...], targets: Targets) -> dict[str, tuple[Any, Any]]:
        """Return each term's logits at its targets, with the targets' values."""
        hidden = self.model.bert(*inputs).last_hidden_state
        heads = {
            "mlm": self.model.cls.predictions,
            "nsp": lambda first_tokens: self.model.cls.seq_relationship(self.model.bert.pooler(first_tokens[:, None])),
        }
        return {term: (heads[term](hidden[rows, places]), values) for term, (rows, places, values) in targets.items()}

    def loss(self, inputs: tuple[Any, ...], targets: Targets) -> Any:
        return sum(cross_entropy(logits, values) for logits, values in self.logits(inputs, targets).values())

    def update(self, find_loss: Callable[[], Any]) -> Any:
        """Take one step, and return its loss without waiting for the device."""
        self.model.train()
        with torch.autocast(self.device, torch.bfloat16, enabled=self.device != "cpu"):
            loss = find_loss()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.config.optimizer.clip_norm)
        self._optimizer.step()
        self._schedule.step()
        self._optimizer.zero_grad()
        return loss.detach()
