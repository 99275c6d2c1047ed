"""The metrics that need no model, against their reference libraries and against arithmetic."""

import math
import shutil

import nltk
import numpy as np
import pytest
import sacrebleu
from nltk.corpus.reader.wordnet import WordNetCorpusReader
from nltk.translate.meteor_score import meteor_score
from pycocoevalcap.cider.cider import Cider
from rouge_score.rouge_scorer import RougeScorer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.metrics.pairwise import cosine_similarity

from jbert import UserError, metrics
from jbert.scoring import wordnet
from tests.support.generated import translations, write_wordnet

CANDIDATES, REFERENCES = translations(60)
PAIRS = list(zip(CANDIDATES, REFERENCES, strict=True))
STREAMS = [[group[number] if number < len(group) else None for group in REFERENCES] for number in range(3)]
TEXTBOOK = "Israeli officials are responsible for airport security"
SYSTEM_A = "Israeli officials responsibility of airport safety"
SYSTEM_B = "airport security Israeli officials are responsible"


@pytest.fixture
def nltk_data(tmp_path, monkeypatch):
    """A machine with no WordNet, and the folder in which NLTK looks for it."""
    monkeypatch.setattr(nltk.data, "path", [str(tmp_path / "nltk_data")])
    monkeypatch.setattr(wordnet, "SYSTEM_FOLDER", tmp_path / "system")
    return tmp_path / "nltk_data" / "corpora"


def test_the_textbook_example():
    assert list(metrics.words(SYSTEM_A, TEXTBOOK).values()) == pytest.approx([3 / 6, 3 / 7, 6 / 13])
    assert list(metrics.words(SYSTEM_B, TEXTBOOK).values()) == pytest.approx([6 / 6, 6 / 7, 12 / 13])
    assert metrics.bleu(SYSTEM_A, TEXTBOOK, smooth="none")["bleu"] == 0
    precision = (6 / 6 * 4 / 5 * 2 / 4 * 1 / 3) ** 0.25
    assert metrics.bleu(SYSTEM_B, TEXTBOOK, smooth="none")["bleu"] == pytest.approx(precision * math.exp(1 - 7 / 6))
    linear = metrics.bleu(SYSTEM_B, TEXTBOOK, smooth="none", brevity="linear")
    assert linear["bleu"] == linear.segments["bleu"][0] == pytest.approx(precision * 6 / 7)
    assert linear.settings["signature"].endswith("|bp:linear")
    assert metrics.bleu(TEXTBOOK, SYSTEM_B, brevity="linear") == metrics.bleu(TEXTBOOK, SYSTEM_B)


def test_a_word_is_matched_once_and_against_the_best_reference():
    assert list(metrics.words("the the the cat", ["a dog", "the cat"]).values()) == pytest.approx([2 / 4, 1, 2 / 3])
    assert metrics.words("The cat.", "the cat .", tokenize="13a", lowercase=True)["f1"] == 1


@pytest.mark.parametrize("smooth", ["exp", "none", "floor", "add-k"])
def test_bleu_equals_sacrebleu(smooth):
    found, theirs = metrics.bleu(CANDIDATES, REFERENCES, smooth=smooth), sacrebleu.BLEU(smooth_method=smooth)
    assert found["bleu"] == pytest.approx(theirs.corpus_score(CANDIDATES, STREAMS).score / 100)
    assert found.settings["signature"] == str(theirs.get_signature())
    expected = [sacrebleu.sentence_bleu(text, group, smooth).score / 100 for text, group in PAIRS]
    assert found.segments["bleu"] == pytest.approx(expected)


@pytest.mark.parametrize("word_order", [0, 2])
def test_chrf_equals_sacrebleu(word_order):
    found, theirs = metrics.chrf(CANDIDATES, REFERENCES, word_order=word_order), sacrebleu.CHRF(word_order=word_order)
    assert found["chrf"] == pytest.approx(theirs.corpus_score(CANDIDATES, STREAMS).score / 100)
    assert found.settings["signature"] == str(theirs.get_signature())
    assert found.segments["chrf"] == pytest.approx([theirs.sentence_score(*pair).score / 100 for pair in PAIRS])


@pytest.mark.parametrize("stem", [False, True])
@pytest.mark.parametrize("tokenize", [None, "intl"])
def test_rouge_equals_rouge_score(stem, tokenize):
    found = metrics.rouge(CANDIDATES, REFERENCES, stem=stem, tokenize=tokenize)
    for name in ("rouge1", "rouge2", "rougeL"):
        expected = [RougeScorer([name], stem).score_multi(group, text)[name] for text, group in PAIRS]
        ours = [found.segments[f"{name}{part}"] for part in ("_precision", "_recall", "")]
        np.testing.assert_allclose(np.transpose(ours), expected)


def test_other_scripts_get_a_tokenizer_that_suits_them(caplog):
    assert metrics.rouge("Кошка спит.", "кошка ест")["rouge1"] == 0.5
    assert metrics.rouge("ねこがねている", "ねこがねている")["rouge2"] == 1
    assert metrics.bleu("首都是北京市", "首都是北京")["bleu"] == pytest.approx((2 / 6) ** 0.25)
    assert metrics.bleu("首都是北京市", "首都是北京", tokenize="13a")["bleu"] == 0
    english = "a walk to the corner " * 20 + "café"
    assert metrics.rouge(english, english).settings["tokenize"] == "a-z0-9"
    assert "ROUGE drops" in caplog.text


def test_punctuation_does_not_stick_to_words():
    assert metrics.words(CANDIDATES, REFERENCES).settings["tokenize"] == "none"
    assert metrics.words("The cat sleeps.", "A cat sleeps well.")["precision"] == 0.75
    assert metrics.words("The cat sleeps.", "A cat sleeps well.", tokenize="none")["precision"] == pytest.approx(1 / 3)


@pytest.mark.filterwarnings("ignore:The multilingual")
def test_meteor_equals_nltk(nltk_data):
    theirs = WordNetCorpusReader(str(write_wordnet(nltk_data / "wordnet", for_nltk=True)), None)
    expected = [meteor_score([each.split() for each in group], text.split(), wordnet=theirs) for text, group in PAIRS]
    found = metrics.meteor(CANDIDATES, REFERENCES)
    assert found.segments["meteor"] == pytest.approx(expected)
    assert found["meteor"] > metrics.meteor(CANDIDATES, REFERENCES, stages=["exact", "stem"])["meteor"]


@pytest.mark.parametrize("stages", [["exact"], ["exact", "stem"], ["exact", "stem", "synonym"]])
def test_each_stage_of_meteor_matches_one_more_word(stages, nltk_data, tmp_path):
    folder, count = write_wordnet(tmp_path / "dict"), len(stages)
    found = metrics.meteor("The gardens hound", "the garden dog", stages=stages, wordnet=folder)
    assert found["meteor"] == pytest.approx(count / 3 * (1 - 0.5 / count**3))
    assert found.settings["stages"] == ",".join(stages)


def test_wordnet_is_found_zipped_or_on_the_system_and_is_never_done_without(nltk_data, tmp_path):
    with pytest.raises(UserError, match=r"needs WordNet.*nltk\.downloader wordnet.*exact,stem"):
        metrics.meteor("hound", "dog")
    with pytest.raises(UserError, match="is not WordNet"):
        metrics.meteor("hound", "dog", wordnet=tmp_path)
    write_wordnet(wordnet.SYSTEM_FOLDER)
    assert metrics.meteor("hound", "dog")["meteor"] == 0.5
    wordnet.SYSTEM_FOLDER.rename(tmp_path / "wordnet")
    shutil.make_archive(nltk_data / "wordnet", "zip", tmp_path, "wordnet")
    assert metrics.meteor("hound", "dog").settings["wordnet"] == "0.1"
    (tmp_path / "wordnet" / "data.adj").unlink()
    with pytest.raises(UserError, match="cannot be read"):
        metrics.meteor("hound", "dog", wordnet=tmp_path / "wordnet")


def test_cider_equals_pycocoevalcap():
    mean, each = Cider().compute_score(dict(enumerate(REFERENCES)), {n: [text] for n, text in enumerate(CANDIDATES)})
    found = metrics.cider(CANDIDATES, REFERENCES)
    assert found["cider"] == pytest.approx(mean)
    assert found.segments["cider"] == pytest.approx(each)


def test_plain_cider_is_the_mean_cosine_of_tf_idf_vectors():
    expected = np.zeros(len(PAIRS))
    for order in range(1, 5):
        counter = CountVectorizer(token_pattern=r"\S+", ngram_range=(order, order))
        counter.fit([text for candidate, group in PAIRS for text in (candidate, *group)])
        counts = [counter.transform(group).toarray() for group in REFERENCES]
        idf = np.log(len(PAIRS) / np.maximum(sum(group.any(0) for group in counts), 1))
        rows = zip(counter.transform(CANDIDATES).toarray(), counts, strict=True)
        expected += [10 / 4 * cosine_similarity([ours * idf], theirs * idf).mean() for ours, theirs in rows]
    assert metrics.cider(CANDIDATES, REFERENCES).segments["cider_plain"] == pytest.approx(expected)


@pytest.mark.parametrize("name", ["words", "bleu", "chrf", "rouge", "meteor", "cider"])
def test_empty_texts_score_0_with_a_warning(name, caplog):
    options = {"stages": ["exact"]} if name == "meteor" else {}
    found = getattr(metrics, name)([" ", "a dog", "", TEXTBOOK], ["a cat", [], "", ["", TEXTBOOK]], **options)
    for values in found.segments.values():
        assert values[:3].tolist() == [0, 0, 0]
        assert values[3] > 0.99
    assert "2 of 4 segments (first: number 1): an empty candidate" in caplog.text
    assert "2 of 4 segments (first: number 2): an empty reference" in caplog.text


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.bleu(["a", "b", "c"], [["a", "b", "c"]]), "3 candidates and 1 references"),
        (lambda: metrics.chrf([], []), "no candidates"),
        (lambda: metrics.words(["a", None], ["a", "b"]), r"candidates\[1\] holds None"),
        (lambda: metrics.rouge(["a"], [float("nan")]), r"references\[0\] holds nan"),
        (lambda: metrics.bleu("a", "a", tokenize="spm"), "Choose from: none, 13a"),
        (lambda: metrics.bleu("a", "a", brevity="short"), "exponential, linear"),
        (lambda: metrics.meteor("a", "a", stages=["stem"]), "List exact"),
        (lambda: metrics.cider("a cat", "a cat"), "whole test set"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(UserError, match=message):
        call()


def test_the_private_calls_behind_chrf_still_add_up_to_its_public_score():
    scorer, texts, references = sacrebleu.CHRF(), ["the cat sat", "a dog"], [["the cat sat down", "the dog"]]
    counts = [sum(column) for column in zip(*scorer._extract_corpus_statistics(texts, references), strict=True)]
    assert scorer._compute_score_from_stats(counts).score == scorer.corpus_score(texts, references).score
