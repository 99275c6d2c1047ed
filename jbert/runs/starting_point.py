"""Start a run from the model that `init` names, grown if the config says so, or from a teacher's layers."""

import functools
import logging
from collections.abc import Callable, Collection

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from jbert.config import Architecture, Config
from jbert.config.recipe import Recipe
from jbert.config.sections import PUBLISHED_VOCABULARY
from jbert.errors import UserError
from jbert.loading.derived import grown, student_of
from jbert.loading.sources import load_weights
from jbert.loading.weights import Weights, checksum
from jbert.runs.model_keys import warn_of_model_keys, with_model_keys
from jbert.tasks import task_of
from jbert.tasks.multitask import HEADS
from jbert.tasks.rerank import Rerank
from jbert.tasks.subtasks import subtask_config
from jbert.tokenizer import Tokenizer, load_tokenizer
from jbert.training.workdir import Workdir
from jbert.types import Params

log = logging.getLogger(__name__)


class StartingPoint:
    """The models that a run starts from. Each is loaded only if it is needed; on resuming, only a teacher is."""

    def __init__(self, config: Config, chosen: Collection[str] = (), workdir: Workdir | None = None) -> None:
        """`chosen` has the keys of `model` that the user set."""
        self._config, self._chosen, self._resumed = config, chosen, None
        if workdir and workdir.has_checkpoint:
            stored = workdir.config()
            if (stored.source, stored.data.tokenizer) == (config.source, config.data.tokenizer):
                self._resumed = workdir

    @functools.cached_property
    def weights(self) -> Weights:
        config = self._config
        if config.init:
            return with_model_keys(grown(load_weights(config.init), config.grow), config, self._chosen)
        assert self.teacher
        return with_model_keys(student_of(self.teacher, config.pretrain.student_layers), config, self._chosen)

    @functools.cached_property
    def teacher(self) -> Weights | None:
        if not (name := self._config.pretrain.teacher):
            return None
        if "mlm" not in (teacher := load_weights(name)).network.head_names:
            raise UserError(
                f"{name} has no MLM head, so it has no predictions to teach. Pass another pretrain.teacher."
            )
        return teacher

    @functools.cached_property
    def architecture(self) -> Architecture:
        """This is the source model's architecture, or else the config's. A resumed run has it in its work directory."""
        if not self._config.source:
            return self._config.model.architecture
        if not self._resumed:
            return self.weights.network.architecture
        stored = self._resumed.config().model.architecture
        warn_of_model_keys(self._config, stored, self._chosen)
        return stored

    def recipe(self, config: Config) -> Recipe | None:
        """Return the recipe of the sentence vectors that the run trains, if it trains any."""
        if not config.source:
            return None
        return task_of(config).trained_recipe(config, self._resumed.recipe() if self._resumed else self.weights.recipe)

    def check(self, config: Config, tokenizer: Tokenizer) -> None:
        """Refuse a recipe that cannot be trained, and a teacher that cannot teach this student."""
        self.recipe(config)
        if not (teacher := self.teacher):
            return
        shape = teacher.network.architecture
        # A resumed run keeps its own tokenizer, even if the teacher's files are now read by other rules.
        if teacher.tokenizer.fingerprint != tokenizer.fingerprint and not self._resumed:
            raise UserError(
                f"The teacher reads {teacher.tokenizer}, and the student {tokenizer}. "
                "Leave init and data.tokenizer unset."
            )
        if config.pretrain.cosine_weight and shape.hidden != config.model.hidden:
            raise UserError(
                f"The teacher is {shape.hidden} wide and the student {config.model.hidden}, so their hidden states "
                "cannot be compared. Pass --config.pretrain.cosine_weight=0."
            )
        config.with_shape_of(shape)  # which refuses rows that are too long for it

    def digests(self) -> list[str]:
        """Return the digests of the weights that a resumed run reads again, and must find unchanged."""
        return [f"teacher:{checksum(self.teacher.params)}"] if self.teacher else []

    def tokenizer(self) -> Tokenizer | None:
        """Return a resumed run's, or the source model's, or data.tokenizer if that is the same with words added."""
        if self._resumed or not self._config.source:
            return self._resumed.tokenizer() if self._resumed else None
        original, named, source = self.weights.tokenizer, self._config.data.tokenizer, self._config.source
        if named in (None, PUBLISHED_VOCABULARY):  # which `base` and `large` name
            return original
        extended = load_tokenizer(str(named))
        if not extended.extends(original):
            raise UserError(
                f"data.tokenizer is {extended}, and the weights of {source} go with {original}. "
                f"Leave data.tokenizer unset, or grow one with `jbert vocab --extend={source}`."
            )
        return extended.with_type_ids(original.has_type_ids)

    def params(self, config: Config, shapes: Params, tokenizer: Tokenizer) -> Params:
        """Return those of a run's parameters that the source model supplies."""
        if not config.source:
            return {}
        available = self._fitting(config)
        if config.tasks:
            available[HEADS] = {name: self._fitting(subtask_config(config, name)) for name in config.tasks}
        needed, resize = flatten_dict(shapes), _resizer(self.weights.tokenizer, tokenizer)
        supplied = {
            path: resize(value) if _spans_vocabulary(path) else value
            for path, value in flatten_dict(available).items()
            if path in needed
        }
        # A generator of another size starts anew, and so does a user's head.
        unfit = {path[0] for path, value in supplied.items() if value.shape != needed[path].shape}
        unfit &= {*self.weights.companions, self.weights.finetune.task}
        supplied = {path: value for path, value in supplied.items() if path[0] not in unfit}
        missing = needed.keys() - supplied.keys()
        if new := sorted({path[1] if path[0] in ("encoder", HEADS) else path[0] for path in missing}):
            log.info(f"New, and so started at random: {', '.join(new)}. All else comes from {config.source}.")
        if (added := tokenizer.size - self.weights.tokenizer.size) > 0:
            log.info(f"{added:,} added words start from the mean of their old tokens.")
        return dict(unflatten_dict(supplied))

    def _fitting(self, config: Config) -> Params:
        """Return the source model's parameters, without a head that was trained for other labels."""
        available = {**self.weights.companions, **self.weights.params}
        before, now = self.weights.finetune, config.finetune
        is_reranker = issubclass(task_of(config), Rerank) and self.weights.inputs.get(
            "pairs"
        )  # whatever it calls its one label
        labels = now.labels if is_reranker else before.labels
        if (labels, before.output, before.feature_layers) != (now.labels, now.output, now.feature_layers):
            return {name: part for name, part in available.items() if name not in (before.task, "mix")}
        return available


def _spans_vocabulary(path: tuple[str, ...]) -> bool:
    is_users = "module" in path
    return not is_users and path[-2] in ("tokens", "mlm", "lm", "plm", "seq2seq", "decoder")


def _resizer(old: Tokenizer, new: Tokenizer) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that drops a table's padding, and adds for each new word the mean of its old tokens."""
    spellings = old.spell(new.pieces[old.size :])
    return lambda rows: np.concatenate(
        [rows[: old.size], *(rows[ids or [old.unk_id]].mean(0)[None] for ids in spellings)]
    )
