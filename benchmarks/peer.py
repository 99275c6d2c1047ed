"""Transformers' BERT on PyTorch, trained on jbert's batches."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
import transformers
from torch.nn.functional import cross_entropy

from jbert.config import Config
from jbert.families import bert
from jbert.families.naming import Naming
from jbert.types import Batch, Params, Stat, Stats

IGNORED = -100


class Peer:
    """With PyTorch's own AdamW, schedule, clipping and dropout. On a GPU it computes in bfloat16, as jbert does."""

    def __init__(self, config: Config, vocab_size: int, device: str = "cpu") -> None:
        self._config, self._device, recipe = config, device, config.optimizer
        settings = bert.FAMILY.write_config(config.model, ("mlm", "nsp")) | {"vocab_size": vocab_size}
        self.model = transformers.BertForPreTraining(transformers.BertConfig(**settings)).to(device)
        groups = [
            {"params": [own for own in self.model.parameters() if (own.ndim > 1) == decays], "weight_decay": decay}
            for decays, decay in [(True, recipe.weight_decay), (False, 0.0)]
        ]
        betas, steps = (recipe.beta1, recipe.beta2), config.train.last_step
        self._optimizer = torch.optim.AdamW(groups, recipe.learning_rate, betas, recipe.epsilon, fused=True)
        warmup = round(recipe.warmup_fraction * steps)
        self._schedule = transformers.get_linear_schedule_with_warmup(self._optimizer, warmup, steps)

    def load(self, params: Params) -> None:
        tensors = Naming(bert.FAMILY, self._config.model).to_tensors(jax.device_get(params))
        missing, _ = self.model.load_state_dict({name: torch.tensor(value) for name, value in tensors.items()}, False)
        assert all("decoder" in name for name in missing), missing  # these are tied

    def step_as_it_comes(self, batch: Batch) -> None:
        """The stock forward pass, with logits everywhere. It takes each row as one sequence."""
        batch = self._as_torch(batch)
        labels = torch.full_like(batch.tokens.ids, IGNORED)
        labels.scatter_(1, batch.target_positions["mlm"], batch.targets["mlm"].where(batch.weights["mlm"] > 0, IGNORED))
        inputs = dict(
            input_ids=batch.tokens.ids,
            token_type_ids=batch.tokens.type_ids,
            attention_mask=batch.tokens.segment_ids > 0,
        )
        self._update(lambda: self.model(**inputs, labels=labels, next_sentence_label=batch.targets["nsp"][:, 0]).loss)

    def step_at_masks(self, batch: Batch, compiled: bool = False) -> None:
        """The least work that Transformers can do: each row as one sequence with no mask, and no unused logits."""
        batch = self._as_torch(batch)
        loss = self._compiled_loss if compiled else self._loss
        self._update(lambda: loss((batch.tokens.ids, None, batch.tokens.type_ids), self._targets(batch)))

    def step_packed(self, batch: Batch) -> None:
        """jbert's objective exactly: attention within each example."""
        batch = self._as_torch(batch)
        self._update(lambda: self._loss(self._packed_inputs(batch), self._targets(batch)))

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> Stats:
        self.model.eval()
        batch, stats = self._as_torch(batch), {}
        for term, (logits, targets) in self._logits(self._packed_inputs(batch), self._targets(batch)).items():
            stats[f"{term}_loss"] = Stat(cross_entropy(logits, targets, reduction="sum").item(), len(targets))
            stats[f"{term}_accuracy"] = Stat((logits.argmax(-1) == targets).sum().item(), len(targets))
        return stats

    def _as_torch(self, batch: Batch) -> Any:
        return jax.tree.map(lambda array: torch.from_numpy(np.array(array, np.int64)).to(self._device), batch)

    @staticmethod
    def _packed_inputs(batch: Batch) -> tuple[Any, ...]:
        same_example = batch.tokens.segment_ids[:, None, :, None] == batch.tokens.segment_ids[:, None, None, :]
        return batch.tokens.ids, same_example, batch.tokens.type_ids, batch.tokens.positions

    @staticmethod
    def _targets(batch: Batch) -> dict[str, tuple[torch.Tensor, ...]]:
        """For each term, the targets' rows, positions and values."""
        used = {term: weights.nonzero(as_tuple=True) for term, weights in batch.weights.items()}
        return {term: (at[0], batch.target_positions[term][at], batch.targets[term][at]) for term, at in used.items()}

    def _logits(self, inputs: tuple[Any, ...], targets: dict[str, Any]) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        hidden = self.model.bert(*inputs).last_hidden_state
        heads = {
            "mlm": self.model.cls.predictions,
            "nsp": lambda first_tokens: self.model.cls.seq_relationship(self.model.bert.pooler(first_tokens[:, None])),
        }
        return {term: (heads[term](hidden[rows, places]), values) for term, (rows, places, values) in targets.items()}

    def _loss(self, inputs: tuple[Any, ...], targets: dict[str, Any]) -> Any:
        return sum(cross_entropy(logits, values) for logits, values in self._logits(inputs, targets).values())

    @functools.cached_property
    def _compiled_loss(self) -> Callable[..., Any]:
        return torch.compile(self._loss)

    def _update(self, find_loss: Callable[[], Any]) -> None:
        self.model.train()
        with torch.autocast(self._device, torch.bfloat16, enabled=self._device != "cpu"):
            loss = find_loss()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), self._config.optimizer.clip_norm)
        self._optimizer.step()
        self._schedule.step()
        self._optimizer.zero_grad()
