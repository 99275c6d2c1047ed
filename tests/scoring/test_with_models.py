"""BERTScore, MoverScore and pseudo-perplexity, against bert-score, Transformers and a linear program."""

import io
import math
import weakref
from types import SimpleNamespace

import bert_score
import jax
import numpy as np
import pytest
import torch
from scipy.optimize import linprog
from scipy.spatial.distance import cdist

import jbert
from jbert import UserError, metrics
from jbert.scoring import bertscore
from jbert.scoring.bertscore import _unrelated_pairs, bertscores
from tests.support.generated import translations
from tests.support.helpers import NOUNS, VERBS
from tests.support.published import TOKENIZER, publish

CANDIDATES, REFERENCES = translations(16, words=(*NOUNS, *VERBS, "the", "is", ",", "ox", "elk"))
FIRSTS = [group[0] for group in REFERENCES]
LONG = " ".join(np.random.default_rng(0).choice(NOUNS, 150))  # the model reads 62 pieces at once


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    # bert-score takes any path with "t5" in it for a T5.
    folder = tmp_path_factory.mktemp("judge")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        yield SimpleNamespace(folder="mini", network=publish(folder / "mini", "BertForMaskedLM"))


@pytest.fixture(scope="module")
def model(published):
    return jbert.load(published.folder)


@pytest.fixture
def encoded(model, monkeypatch):
    """The texts that the model is asked for, and the most vectors that were ever alive at once."""
    seen, alive, real = SimpleNamespace(texts=[], most_alive=0), [], model._scoring_model.vectors

    def vectors(texts, layers):
        found = real(texts, layers)
        alive.extend(map(weakref.ref, found))
        seen.texts += map(tuple, texts)
        seen.most_alive = max(seen.most_alive, sum(each() is not None for each in alive))
        return found

    monkeypatch.setattr(model._scoring_model, "vectors", vectors)
    return seen


def table_of(scores):
    return np.array(list(scores.segments.values()))


def their_bertscore(name, candidates, references, **options):
    return np.array(bert_score.score(candidates, references, name, device="cpu", nthreads=0, **options))


@pytest.mark.parametrize("idf", [False, True])
def test_bertscore_equals_bert_score_at_every_layer(idf, model, published):
    expected = [their_bertscore(published.folder, CANDIDATES, REFERENCES, num_layers=n, idf=idf) for n in range(3)]
    by_layer = metrics.bertscore_by_layer(CANDIDATES, REFERENCES, model, idf=idf)
    np.testing.assert_allclose(list(map(table_of, by_layer)), expected, atol=1e-5)
    found = metrics.bertscore(CANDIDATES, REFERENCES, model, layer=-2, idf=idf)
    np.testing.assert_allclose(table_of(found), expected[1], atol=1e-5)
    assert found.settings == by_layer[1].settings
    assert found.settings.items() >= {"model": "mini", "layer": 1, "idf": idf, "references": "varies"}.items()


@pytest.mark.slow
def test_a_published_model_by_name_equals_bert_score_at_its_default_layer():
    name = "google/bert_uncased_L-2_H-128_A-2"
    candidates, references = (
        ["It is freezing today.", "Zoë's café [SEP] shut"],
        ["The weather is cold.", "A bar closed."],
    )
    found, theirs = metrics.bertscore(candidates, references, name), bert_score.BERTScorer(name, device="cpu")
    theirs._tokenizer.model_max_length = 512  # this model states none, and bert-score fails without one
    np.testing.assert_allclose(table_of(found), np.array(theirs.score(candidates, references)), atol=1e-5)


def test_the_default_layers_are_those_of_bert_score(caplog):
    def default(name, layers=24):
        return bertscore.chosen_layer(SimpleNamespace(name=name, layers=layers), None)

    theirs = {name.rpartition("/")[2].lower(): layer for name, layer in bert_score.utils.model2layers.items()}
    assert bertscore.BEST_LAYERS.items() <= theirs.items()
    assert default("google-bert/bert-base-uncased") == default("models/bert-base-uncased/") == 9
    assert default("hub/models--FacebookAI--roberta-base/snapshots/e2da8e2f") == 10
    assert not caplog.text
    assert default("runs/my-bert-base-uncased", 8) == 6
    assert "layer 6 of 8 is used" in caplog.text


def test_a_baseline_rescales_as_in_bert_score(model, published, tmp_path):
    corpus = ["the cat sees the dog .", "is the river", "elk , ox"]
    found = metrics.bertscore(CANDIDATES, FIRSTS, model, layer=1, baseline=iter([*corpus, "", *corpus]))
    baseline = found.settings["baseline"]
    ring = their_bertscore(published.folder, corpus, [*corpus[1:], corpus[0]], num_layers=1).mean(1)
    assert [*sorted(list(baseline.values())[:2]), baseline["f1"]] == pytest.approx([*sorted(ring[:2]), ring[2]])
    (tmp_path / "baseline.csv").write_text("LAYER,P,R,F\n0,0,0,0\n1,{},{},{}\n".format(*baseline.values()))
    options = dict(num_layers=1, lang="en", rescale_with_baseline=True, baseline_path=tmp_path / "baseline.csv")
    expected = their_bertscore(published.folder, CANDIDATES, FIRSTS, **options)
    np.testing.assert_allclose(table_of(found), expected, atol=1e-4)
    assert metrics.bertscore(CANDIDATES, FIRSTS, model, layer=1, baseline=baseline) == pytest.approx(found, abs=1e-5)


def test_a_large_baseline_is_sampled_whatever_its_order():
    corpus = [f"text {number}" for number in range(3000)]
    pairs = _unrelated_pairs(corpus)
    assert pairs == _unrelated_pairs(corpus[::-1] * 2)
    assert len({first for first, second in pairs if first != second}) == 1000


def test_each_text_is_encoded_once_and_then_dropped(model, encoded, monkeypatch):
    systems = [translations(100, seed, NOUNS)[0] for seed in range(3)]
    groups = [[text] for text in systems.pop()]
    systems[1][::10] = [systems[0][0]] * 10
    whole = bertscores(systems, groups, model._scoring_model, [1], False, None)
    encoded.texts, encoded.most_alive = [], 0
    monkeypatch.setattr("jbert.scoring.model._TOKENS_AT_ONCE", 200)
    chunked = bertscores(systems, groups, model._scoring_model, [1], False, None)
    assert len(encoded.texts) == len({text for texts in (*systems, *groups) for text in texts})
    assert encoded.most_alive < 25
    for (first,), (second,) in zip(whole, chunked, strict=True):
        np.testing.assert_allclose(table_of(first), table_of(second), atol=1e-5)


def test_a_score_does_not_depend_on_its_neighbours(model):
    alone = metrics.bertscore(CANDIDATES[3], FIRSTS[3], model, layer=1)
    among = metrics.bertscore([LONG, *CANDIDATES[::-1]], [LONG, *FIRSTS[::-1]], model, layer=1)
    np.testing.assert_allclose(table_of(among)[:, -4], list(alone.values()), atol=1e-5)


@pytest.mark.parametrize("metric", [metrics.bertscore, metrics.moverscore])
def test_an_empty_candidate_scores_0_with_a_warning(metric, model, caplog):
    found = table_of(metric(["", "\u200b", "the cat", "the dog"], ["the cat", "the ox", "", "the dog"], model))
    np.testing.assert_allclose(found, [[0, 0, 0, 1]] * len(found), atol=1e-3)
    assert "empty candidate" in caplog.text
    assert "1 text(s) have nothing that the model reads" in caplog.text


@pytest.mark.parametrize("metric", [metrics.bertscore, metrics.moverscore])
def test_idf_never_gives_nan(metric, model, caplog):
    assert metric("the cat", "the dog", model, idf=True) == metric("the cat", "the dog", model, idf=False)
    assert "idf needs several different references" in caplog.text
    found = table_of(metric(["the cat", "the"], ["the", "the dog"], model, idf=True))
    assert np.isfinite(found).all()
    assert found.all()
    assert "whose idf is 0" in caplog.text


def test_text_past_the_length_limit_is_all_scored(model, monkeypatch):
    changed = f"{LONG} the elk is the ox"
    ours, theirs = (each / np.linalg.norm(each, axis=1)[:, None] for each in model.embed([changed, LONG], 1, "none"))
    assert len(theirs) == 152
    monkeypatch.setattr("jbert.scoring.bertscore._CELLS_AT_ONCE", 5000)
    found = metrics.bertscore(changed, LONG, model, layer=1)
    cosines = ours @ theirs.T
    assert found["precision"] == pytest.approx(cosines[1:-1].max(1).mean(), abs=1e-5)
    assert found["recall"] == pytest.approx(cosines[:, 1:-1].max(0).mean(), abs=1e-5)
    assert found["precision"] < 0.999
    assert metrics.moverscore(changed, LONG, model)["moverscore"] < 0.99


def test_moverscore_equals_a_linear_program(model, published):
    ids_of = TOKENIZER.encode

    def cloud(text, order):
        with torch.no_grad():
            layers = published.network(torch.tensor([ids_of(text)]), output_hidden_states=True).hidden_states[1:]
        layers = torch.nn.functional.normalize(torch.cat(layers), dim=-1).double().numpy()
        vectors = np.concatenate([layers.min(0), layers.mean(0), layers.max(0)], axis=1)
        words = [
            (vector, math.log((len(FIRSTS) + 1) / (1 + sum(index in ids_of(each) for each in FIRSTS))))
            for vector, index in zip(vectors, ids_of(text), strict=True)
            if TOKENIZER.pieces[index].isalpha()
        ]
        grams = [words[start : start + order] for start in range(max(len(words) - order + 1, 1))]
        points = np.array([sum(vector * idf for vector, idf in gram) for gram in grams])
        masses = np.array([sum(idf for _, idf in gram) for gram in grams])
        return points / np.linalg.norm(points, axis=1, keepdims=True), masses / masses.sum()

    def score(candidate, reference, order):
        (ours, supply), (theirs, demand) = cloud(candidate, order), cloud(reference, order)
        leaving, arriving = np.kron(np.eye(len(ours)), np.ones(len(theirs))), np.tile(np.eye(len(theirs)), len(ours))
        return 1 - linprog(cdist(ours, theirs).ravel(), A_eq=[*leaving, *arriving], b_eq=[*supply, *demand]).fun

    expected = [[score(*pair, order) for pair in zip(CANDIDATES, FIRSTS, strict=True)] for order in (1, 2)]
    np.testing.assert_allclose(table_of(metrics.moverscore(CANDIDATES, FIRSTS, model)), expected, atol=1e-5)


def test_pseudo_perplexity_equals_masking_one_piece_at_a_time(model, published, caplog):
    def log_probabilities(pieces):
        ids = torch.tensor([TOKENIZER.cls_id, *pieces, TOKENIZER.sep_id])
        with torch.no_grad():
            logits = published.network(ids.repeat(len(ids), 1).fill_diagonal_(TOKENIZER.mask_id)).logits
        return logits.log_softmax(-1)[range(len(ids)), range(len(ids)), ids][1:-1].double().numpy()

    texts = [*CANDIDATES[:3], CANDIDATES[0], " ".join(LONG.split()[:70])]
    *short, long = TOKENIZER.ids_of(texts)
    in_two_windows = np.r_[log_probabilities(long[:62])[:35], log_probabilities(long[8:])[27:]]
    expected = [*map(log_probabilities, short), in_two_windows]
    found = metrics.pseudo_perplexity([*texts, ""], model)
    perplexities = [*(np.exp(-each.mean()) for each in expected), TOKENIZER.size]
    np.testing.assert_allclose(table_of(found), [perplexities, [*map(sum, expected), 0]], rtol=1e-5)
    assert found["pseudo_perplexity"] == pytest.approx(np.exp(-np.concatenate(expected).mean()), rel=1e-5)
    assert "an empty text" in caplog.text


def test_new_parameters_are_used(model, monkeypatch):
    before = metrics.bertscore(CANDIDATES, FIRSTS, model, layer=1)["f1"]
    monkeypatch.setattr(model, "params", jax.tree.map(lambda values: np.asarray(values) / 2, model.params))
    assert abs(metrics.bertscore(CANDIDATES, FIRSTS, model, layer=1)["f1"] - before) > 1e-3


def test_the_picture_shows_the_cosines_and_keeps_text_as_text(model):
    text = r"the cat $\nonsense{$"
    figure = metrics.similarity_picture(text, "the dog", model, layer=1)
    axes, vectors = figure.axes[0], model.embed([text, "the dog"], 1, "none")
    np.testing.assert_allclose(axes.images[0].get_array(), 1 - cdist(*(v[1:-1] for v in vectors), "cosine"), atol=1e-5)
    assert [label.get_text() for label in axes.get_xticklabels()] == ["the", "dog"]
    assert "".join(label.get_text() for label in axes.get_yticklabels()) == text.replace(" ", "")
    figure.savefig(io.BytesIO())
    assert not any(each.get_parse_math() for each in [axes.title, *axes.get_xticklabels(), *axes.get_yticklabels()])


def test_mistakes_are_named(model, published, tmp_path):
    publish(tmp_path, "BertModel")
    mistakes = {
        "no MLM head": lambda: metrics.pseudo_perplexity("the cat", tmp_path),
        "no layer 3": lambda: metrics.bertscore("a", "b", model, layer=3),
        "BertForMaskedLM is not a jbert model": lambda: metrics.bertscore("a", "b", published.network),
        "1 distinct text": lambda: metrics.bertscore("a", "b", model, layer=1, baseline="corpus.txt"),
        "lacks a number": lambda: metrics.bertscore("a", "b", model, layer=1, baseline={"f1": 0.3}),
        "nothing to rescale": lambda: metrics.bertscore("a", "b", model, layer=1, baseline=["the cat", "The Cat"]),
        "a picture shows 1 to 150": lambda: metrics.similarity_picture(f"{LONG} a", "b", model),
    }
    for message, call in mistakes.items():
        with pytest.raises(UserError, match=message):
            call()
