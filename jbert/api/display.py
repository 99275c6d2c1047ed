"""What a notebook shows: a model, an attention map, tagged entities, and runs' curves."""

import html
import math
import zlib
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jbert.errors import UserError
from jbert.families import family_of
from jbert.loading.weights import Weights

if TYPE_CHECKING:
    from matplotlib.figure import Figure
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from jbert.storage.files import checkpoint_named
from jbert.training.records import Line, read_metrics
from jbert.training.workdir import Workdir

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_LABELS, _MOST_TEXTS = 40, 100  # tokens along an axis; tagged texts
_PANELS_ACROSS = 4
_NO_MATH = "tex2jax_ignore mathjax_ignore"  # These classes stop MathJax from reading dollar signs as a formula.

Run = str | os.PathLike[str]


class Attention(NamedTuple):
    """A text's tokens, and the attention weights between them."""

    pieces: list[str]
    weights: np.ndarray  # [layers, heads, from, to]

    def __repr__(self) -> str:
        return f"Attention(pieces={self.pieces}, weights=<array of {self.weights.shape}>)"

    def picture(self, layer: int | None = None) -> "Figure":
        """Draw each layer's mean over its heads, or each head of one layer, counted from 1 or back from -1."""
        from jbert.pictures import Picture

        if layer is not None and not 1 <= abs(layer) <= len(self.weights):
            raise UserError(f"There is no layer {layer}. Choose one from 1 to {len(self.weights)}, or back from -1.")
        maps = self.weights.mean(axis=1) if layer is None else self.weights[layer - 1 if layer > 0 else layer]
        across, shown = min(len(maps), _PANELS_ACROSS), range(0, len(self.pieces), -(-len(self.pieces) // _MOST_LABELS))
        down, inches = math.ceil(len(maps) / across), 1.6 + 0.13 * len(shown)
        figure = Picture(figsize=(across * inches + 0.8, down * inches), layout="constrained")
        labels = [self.pieces[place] for place in shown]
        for number, values in enumerate(maps, 1):
            axes = figure.add_subplot(down, across, number)
            image = axes.imshow(values, cmap="Blues", vmin=0, vmax=maps.max())
            axes.set_title(f"layer {number}" if layer is None else f"layer {layer}, head {number}", fontsize=9)
            axes.set_xticks(shown, labels, rotation=90, fontsize=7, parse_math=False)
            axes.set_yticks(shown, labels, fontsize=7, parse_math=False)
        figure.colorbar(image, ax=figure.axes, shrink=0.6, label="from row to column")
        return figure

    def _repr_png_(self) -> bytes:
        return self.picture()._repr_png_()  # type: ignore[attr-defined]


class Tagged(dict[str, Any]):
    """A tagger's prediction: a plain dict that a notebook shows as highlighted text."""

    def _repr_html_(self) -> str:
        if "entities" not in self:
            words = (_marked(word, tag) for word, tag in zip(self["words"], self["tags"], strict=True))
            return _paragraph(" ".join(words))
        text, parts, done = self["text"], [], 0
        for entity in self["entities"]:
            start, end = entity["char_start"], entity["char_end"]
            parts += [html.escape(text[done:start]), _marked(text[start:end], entity["type"])]
            done = end
        return _paragraph("".join(parts) + html.escape(text[done:]))


class TaggedList(list[Any]):
    """A list of a tagger's predictions, which a notebook shows as highlighted texts."""

    def _repr_html_(self) -> str:
        more = f"<p>and {len(self) - _MOST_TEXTS:,} more</p>" if len(self) > _MOST_TEXTS else ""
        return "".join(Tagged(prediction)._repr_html_() for prediction in self[:_MOST_TEXTS]) + more


def _paragraph(content: str) -> str:
    return f'<p dir="auto" class="{_NO_MATH}" style="line-height:2.2">{content}</p>'


def _marked(text: str, kind: str) -> str:
    colour = f"hsl({zlib.crc32(kind.encode(errors='replace')) % 360},75%,85%)"
    return (
        f'<mark style="background:{colour};color:#000;padding:.2em .35em;border-radius:.3em">{html.escape(text)} '
        f'<b style="font-size:.7em">{html.escape(kind)}</b></mark>'
    )


def model_picture(weights: Weights) -> str:
    """Return HTML that shows the model as a stack of boxes, from its embeddings up to its heads."""
    network, shape, params = weights.network, weights.network.architecture, weights.params

    def size(part: Any) -> str:
        return f"{sum(leaf.size for leaf in jax.tree.leaves(part)):,} parameters"

    def box(title: str, detail: str, hue: int, depth: int = 1) -> str:
        # A shadow for each further layer, as far as they can be told apart.
        shadows = ",".join(f"{2 * n}px {-2 * n}px 0 hsl({hue},40%,{80 - n % 2 * 20}%)" for n in range(min(depth, 6)))
        return (
            f'<div style="flex:1;background:hsl({hue},60%,90%);color:#000;box-shadow:{shadows};padding:.4em 1em;'
            f'border-radius:.4em"><b>{html.escape(title)}</b><br><small>{html.escape(detail)}</small></div>'
        )

    labels = ", ".join(weights.finetune.labels[:12])
    rows = ["".join(box(head.name, labels or f"{head.outputs:,} outputs", 30) for head in network.heads)]
    for name, stack in reversed(list(zip(("encoder", "decoder"), shape.stacks, strict=False))):
        detail = f"{stack.hidden} wide, {stack.heads} heads; {size(params[name]['layers'])}"
        rows.append(box(f"{stack.layers} {'decoder' if stack.causal else 'encoder'} layers", detail, 210, stack.layers))
    detail = f"{weights.tokenizer.size:,} tokens, {shape.max_positions:,} positions"
    rows.append(box("embeddings", f"{detail}; {size(params['encoder']['embeddings'])}", 130))
    stacked = "<div>↑</div>".join(f'<div style="display:flex;gap:.5em">{row}</div>' for row in rows if row)
    title = f"<b>{html.escape(weights.name)}</b><br>{family_of(shape).model_type}, {size(params)}"
    return f'<div class="{_NO_MATH}" style="max-width:30em;text-align:center"><p>{title}</p>{stacked}</div>'


def plot(runs: Run | Iterable[Run] | Mapping[str, Run], keys: str | Iterable[str] | None = None) -> "Figure":
    """Draw several runs' curves together, and return the Matplotlib figure.

    It has a panel for each of `keys` in metrics.jsonl: by default the loss, and a held-out metric that all runs have.
    """
    from jbert.pictures import Picture

    if not isinstance(runs, Mapping):
        runs = {os.fspath(run): run for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)}
    if not runs:
        raise UserError("There are no runs to plot. Pass their work directories.")
    lines = {str(label): _lines(os.fspath(run)) for label, run in runs.items()}
    known = [dict.fromkeys(key for line in logged for key in line if key != "step") for logged in lines.values()]
    if keys is None:
        shared = [key for key in _main_keys(runs.values(), known[0]) if all(key in run_keys for run_keys in known)]
        keys = ["loss", *shared[:1]]
    keys = [keys] if isinstance(keys, str) else list(keys)
    for label, run_keys in zip(lines, known, strict=True):
        if missing := [key for key in keys if key not in run_keys]:
            raise UserError(f"{label} has logged no `{missing[0]}`. Choose from: {', '.join(run_keys)}.")

    figure = Picture(figsize=(1 + 4.5 * len(keys), 3.8), layout="constrained")
    for key, axes in zip(keys, figure.subplots(1, len(keys), squeeze=False)[0], strict=True):
        for logged in lines.values():
            points = [(line["step"], line[key]) for line in logged if line.get(key) is not None]
            axes.plot(*zip(*points, strict=True) if points else ([], []), marker="." if len(points) < 50 else "")
        axes.set_xlabel("step")
        axes.set_ylabel(key, parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
    for text in figure.axes[0].legend(figure.axes[0].lines, list(lines), frameon=False).get_texts():
        text.set_parse_math(False)
    return figure


def _lines(name: str) -> list[Line]:
    path, step, _ = checkpoint_named(name)
    if not (lines := [line for line in read_metrics(path) if step is None or line["step"] <= step]):
        raise UserError(f"{name} has no metrics.jsonl with any lines. Pass the work directory of a run that has begun.")
    return lines


def _main_keys(runs: Iterable[Run], logged: Iterable[str]) -> list[str]:
    """Return the metrics that pick the runs' best checkpoints, followed by the held-out losses."""
    metrics = [Workdir(checkpoint_named(os.fspath(run))[0]).config().finetune.metric for run in runs]
    losses = [key for key in logged if key.startswith("eval/") and key.endswith("_loss") and "unigram" not in key]
    return [*(f"eval/{metric}" for metric in metrics if metric), *losses]
