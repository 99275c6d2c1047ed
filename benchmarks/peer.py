"""The other ways in which the benchmarks train and score Transformers' BERT."""

from typing import Any

import jax
import torch
from torch.nn.functional import cross_entropy

from jbert.families import bert
from jbert.families.naming import Naming
from jbert.runs.benchmark import peer
from jbert.types import Batch, Params, Stat, Stats

IGNORED = -100


class Peer(peer.Peer):
    def load(self, params: Params) -> None:
        tensors = Naming(bert.FAMILY, self.config.model).to_tensors(jax.device_get(params))
        missing, _ = self.model.load_state_dict({name: torch.tensor(value) for name, value in tensors.items()}, False)
        assert all("decoder" in name for name in missing), missing  # these are tied

    def step_as_it_comes(self, batch: Batch) -> None:
        """The stock forward pass, with logits everywhere. It takes each row as one sequence."""
        batch = self.as_torch(batch)
        labels = torch.full_like(batch.tokens.ids, IGNORED)
        labels.scatter_(1, batch.target_positions["mlm"], batch.targets["mlm"].where(batch.weights["mlm"] > 0, IGNORED))
        inputs = dict(
            input_ids=batch.tokens.ids,
            token_type_ids=batch.tokens.type_ids,
            attention_mask=batch.tokens.segment_ids > 0,
        )
        self.update(lambda: self.model(**inputs, labels=labels, next_sentence_label=batch.targets["nsp"][:, 0]).loss)

    def step_packed(self, batch: Batch) -> None:
        """jbert's objective exactly: attention within each example."""
        batch = self.as_torch(batch)
        self.update(lambda: self.loss(self._packed_inputs(batch), self.targets(batch)))

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> Stats:
        self.model.eval()
        batch, stats = self.as_torch(batch), {}
        for term, (logits, targets) in self.logits(self._packed_inputs(batch), self.targets(batch)).items():
            stats[f"{term}_loss"] = Stat(cross_entropy(logits, targets, reduction="sum").item(), len(targets))
            stats[f"{term}_accuracy"] = Stat((logits.argmax(-1) == targets).sum().item(), len(targets))
        return stats

    @staticmethod
    def _packed_inputs(batch: Batch) -> tuple[Any, ...]:
        same_example = batch.tokens.segment_ids[:, None, :, None] == batch.tokens.segment_ids[:, None, None, :]
        return batch.tokens.ids, same_example, batch.tokens.type_ids, batch.tokens.positions
