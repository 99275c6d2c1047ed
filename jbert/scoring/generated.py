"""The metrics that an encoder-decoder's texts are scored by, in training and in `evaluate`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jbert.errors import check_extra
from jbert.scoring.bleu import bleu, chrf
from jbert.scoring.rouge import rouge
from jbert.scoring.scores import Scores

TRANSLATION, SUMMARY = ("bleu", "chrf"), ("rouge1", "rouge2", "rougeL")

_UNSPACED = {"zh": "zh", **dict.fromkeys(["ja", "th", "lo", "km", "my", "bo"], "char")}  # with their tokenizers


def require_generated_metrics() -> None:
    """Raise a UserError before any long work if the libraries that score generated text are missing."""
    for module in ("sacrebleu", "rouge_score"):
        check_extra(module, "metrics", "Scoring generated text")


def generated_metrics(
    texts: Sequence[str], references: Sequence[Sequence[str]], language: str | None, with_rouge: bool
) -> list[Scores]:
    tokenize = _UNSPACED.get((language or "").lower().replace("_", "-").partition("-")[0])
    metrics = [bleu(texts, references, tokenize=tokenize), chrf(texts, references)]
    return [*metrics, rouge(texts, references)] if with_rouge else metrics


def main_scores(metrics: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Pick the ROUGE, BLEU and chrF entries from the metrics' scores, or from their intervals."""
    merged = {name: value for metric in metrics for name, value in metric.items()}
    return {name: merged[name] for name in (*SUMMARY, *TRANSLATION) if name in merged}
