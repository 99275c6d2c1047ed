"""Score a model on any kind of data: by the task that is named, or else by the model's own."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jbert.config import FieldConfig
from jbert.config.loading import read_config
from jbert.data.parallel.files import find_with_prefixes
from jbert.data.sources.find import find_files
from jbert.errors import UserError
from jbert.inference import language_scores, search
from jbert.inference.ensemble import Ensemble, Evaluation
from jbert.inference.generation_settings import Request
from jbert.inference.mlm_loss import mlm_report
from jbert.inference.pair_scores import pair_scores
from jbert.inference.placed import PlacedModel
from jbert.loading.weights import Weights

_SEARCH = "search"  # retrieval or similarity, as the data suits
_SEARCH_TASKS = (_SEARCH, "retrieval", "similarity")
_WITHOUT_LABELS = ("seq2seq", "mlm", "perplexity", "blimp", *_SEARCH_TASKS)


class Options(NamedTuple):
    """Each of these is for some tasks only."""

    resamples: int = 0
    stride: int | None = None
    seq_len: int | None = None
    directions: Sequence[str] = ()
    generating: Request = Request()
    searching: search.Settings = search.Settings()


def evaluate(
    models: Sequence[Weights],
    paths: Sequence[str],
    task: str | None,
    fields_over: Callable[[FieldConfig | None], FieldConfig],
    options: Options,
) -> Evaluation:
    """`fields_over` gives the way to read the files, over that of a named config."""
    task = task or _own_task(models[0])
    _check(task, models[0], options)
    if task not in _WITHOUT_LABELS:
        config = read_config(f"finetune/{task}", {}) if task else None
        ensemble = Ensemble(models, config.finetune if config else None, top_labels=1)
        return ensemble.evaluate(find_files(paths), fields_over(config.data if config else None), options.resamples)
    if len(models) > 1:
        raise UserError(f"The task {task} scores one model at a time. Pass one --model.")
    fields, resamples = fields_over(None), options.resamples
    if task in _SEARCH_TASKS:
        return Evaluation(search.search_report(models[0], paths, fields, options.searching, task, resamples))
    model = PlacedModel(models[0])
    if task == "seq2seq":
        files = find_with_prefixes(paths)
        return Evaluation(pair_scores(model, files, fields, options.directions, options.generating, resamples))
    if task == "mlm":
        return Evaluation(mlm_report(model, paths, fields, options.seq_len, resamples))
    if task == "blimp":
        return Evaluation(language_scores.minimal_pairs(model, find_files(paths), fields, resamples))
    return Evaluation(language_scores.text_perplexity(model, find_files(paths), fields, options.stride))


def _own_task(model: Weights) -> str | None:
    """None for a model that is scored on labels."""
    if model.network.architecture.decoder_layers:
        return "seq2seq"
    if "lm" in model.network.head_names:
        return "perplexity"
    if (model.recipe and not model.finetune.task) or model.inputs.get("reranks"):
        return _SEARCH
    return None


def _check(task: str | None, model: Weights, options: Options) -> None:
    writes = bool(model.network.architecture.decoder_layers)
    if writes != (task == "seq2seq") or (not writes and (options.generating != Request() or options.directions)):
        kind = "an encoder-decoder" if writes else "not an encoder-decoder"
        fix = "Leave out --task" if writes else "Pass one, or leave out that task and the flags for generating"
        raise UserError(f"{model.name} is {kind}, which is scored on what it writes. {fix}.")
    if options.stride and task != "perplexity":
        raise UserError("Only a decoder's perplexity is read in windows. Leave out --stride.")
    if options.seq_len and task != "mlm":
        raise UserError("Only --task=mlm takes a length. Leave out --seq-len.")
    if task not in _SEARCH_TASKS and options.searching != search.Settings():
        raise UserError("The flags for searching need --task=retrieval or --task=similarity. Pass one, or drop them.")
    if not task and not model.finetune.task and "mlm" in model.network.head_names:
        raise UserError(
            f"{model.name} is not fine-tuned. For its loss on a text, pass --task=mlm; for labels, first run "
            "`jbert train --config=finetune/classify --config.init=MODEL`."
        )
