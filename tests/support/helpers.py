import contextlib
import io
import random
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import tokenizers

from jbert.cli import main
from jbert.config import ReadConfig
from jbert.data.corpus.store import Corpus
from jbert.data.readers.reader import Reader
from jbert.data.sources.find import find_files
from jbert.tokenizer.markers import SPECIAL_TOKENS
from jbert.tokenizer.tokenizer import Tokenizer, wordpiece_backend

SPECIALS = list(SPECIAL_TOKENS.values())
NOUNS = "cat dog river garden teacher window market letter doctor mountain island engine".split()
VERBS = "sees follows paints finds likes watches".split()


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def jbert(*arguments):
    """Run a command in this process."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([str(argument) for argument in arguments])
    return Outcome(status, out.getvalue(), err.getvalue())


def refusal(*arguments):
    """The message of a command that must be refused before anything is compiled."""
    outcome = jbert(*arguments)
    assert outcome.status == 2, outcome
    assert outcome.out == ""
    assert outcome.err.count("error: ") == 1
    assert "Compiling" not in outcome.err
    return outcome.err.partition("error: ")[2]


def python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, check=False, **options)


def prose(documents, seed=0):
    """Documents as lists of sentences."""
    draw = random.Random(seed)

    def sentence():
        return f"The {draw.choice(NOUNS)} {draw.choice(VERBS)} the {draw.choice(NOUNS)}."

    return [[sentence() for _ in range(draw.randint(3, 9))] for _ in range(documents)]


def read(path, **options):
    reader = Reader(ReadConfig(**options))
    return [document for file in find_files([str(path)]) for document in reader.documents(file)], reader


def tokenizer_of(pieces):
    rules = tokenizers.normalizers.BertNormalizer(), tokenizers.pre_tokenizers.BertPreTokenizer()
    return Tokenizer(wordpiece_backend(pieces, *rules), "test vocabulary")


def numbered_tokenizer(size=100):
    return tokenizer_of(SPECIALS + [f"w{index}" for index in range(len(SPECIALS), size)])


def corpus_of(sentence_lengths, vocab_size=None):
    """From each document's sentence lengths. Without a size, a token's id is its place plus 5, so it names itself."""
    sentences = np.cumsum([0, *(length for document in sentence_lengths for length in document)])
    documents = np.cumsum([0, *map(len, sentence_lengths)])
    if vocab_size is None:
        return Corpus(np.arange(sentences[-1]) + len(SPECIALS), sentences, documents)
    return Corpus(np.random.default_rng(0).integers(len(SPECIALS), vocab_size, sentences[-1]), sentences, documents)


def article_lengths(documents, seed=0, sentence=27, sentences=40):
    """Sentence lengths spread as an encyclopedia's are."""
    draw = np.random.default_rng(seed)
    counts = draw.geometric(1 / sentences, documents)
    return [np.ceil(draw.gamma(3, sentence / 3, count)).astype(int).tolist() for count in counts]


def examples_in(batch):
    """Each packed example's row and the slice of it that the example takes."""
    for row, segments in enumerate(np.asarray(batch.tokens.segment_ids)):
        for segment in range(1, segments.max() + 1):
            places = np.flatnonzero(segments == segment)
            yield row, segment - 1, slice(places[0], places[-1] + 1)


def change_shipped(folder, name, statement):
    """Add a statement to the end of a shipped config, as a later release might."""
    path = folder / f"{name}.py"
    path.write_text(path.read_text().replace("    return config", f"    {statement}\n    return config"))


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def flags(settings):
    return [f"--config.{key}={value}" for key, value in settings.items()]


def succeeds(*arguments):
    outcome = jbert(*arguments)
    assert outcome.status == 0, outcome.err
    return outcome
