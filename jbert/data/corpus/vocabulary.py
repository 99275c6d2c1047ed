"""Learn a vocabulary from a corpus's files."""

import dataclasses
import logging
import shutil
from collections.abc import Callable, Sequence

from jbert.config import ReadConfig, VocabConfig
from jbert.data.corpus.sampling import sample_passages
from jbert.data.corpus.shards import source_key
from jbert.data.sources.file import SourceFile
from jbert.errors import UserError
from jbert.storage.files import cache_folder, new_folder, writing_cache
from jbert.storage.locks import waiting_for
from jbert.tokenizer import Tokenizer
from jbert.tokenizer.learning import learn_tokenizer, vocabulary_name
from jbert.tokenizer.loading import load_saved_tokenizer
from jbert.version import READING

log = logging.getLogger(__name__)

SAMPLE_CHARACTERS = 50_000_000


def sample_corpora(corpora: Sequence[Sequence[SourceFile]], weights: Sequence[float], reading: ReadConfig) -> list[str]:
    """Return passages to learn from, of which each corpus supplies up to its weight's share."""
    passages = []
    for files, weight in zip(corpora, weights, strict=True):
        sample, reader = sample_passages(files, reading, round(SAMPLE_CHARACTERS * weight / sum(weights)))
        passages += sample
        reader.log_account()
    log.info(f"Learning the vocabulary from {sum(map(len, passages)):,} characters.")
    return passages


def corpus_vocabulary(
    corpora: Sequence[Sequence[SourceFile]], weights: Sequence[float], reading: ReadConfig, config: VocabConfig
) -> Tokenizer:
    purpose = str([dataclasses.astuple(config), list(weights), [len(files) for files in corpora], READING])
    key = source_key([file for files in corpora for file in files], reading, purpose)
    return cached_vocabulary(key, lambda: sample_corpora(corpora, weights, reading), config)


def cached_vocabulary(key: str, sample: Callable[[], list[str]], config: VocabConfig) -> Tokenizer:
    folder = cache_folder() / "vocabularies" / key
    with writing_cache(), waiting_for(folder.with_suffix(".lock")):
        try:
            tokenizer = load_saved_tokenizer(folder)
        except UserError:
            if folder.exists():
                log.warning(f"The cached vocabulary {folder} is damaged, and is learnt again.")
                shutil.rmtree(folder)
            with new_folder(folder) as scratch:
                learn_tokenizer(sample(), config).save(scratch)
            tokenizer = load_saved_tokenizer(folder)
    tokenizer.name = vocabulary_name(config)
    return tokenizer
