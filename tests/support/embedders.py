"""Small sentence-transformers models, and data to train them on."""

import json
import random

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.support.helpers import NOUNS, VERBS, write_files
from tests.support.published import publish

NO_DROPOUT = dict(hidden_dropout_prob=0, attention_probs_dropout_prob=0)


def publish_embedder(folder, pooling="mean", dense=(), normalize=True, encoder=None, include_prompt=True, **options):
    publish(bare := folder.with_name(f"{folder.name}-bare"), options.pop("architecture", "BertModel"), **NO_DROPOUT)
    steps = [modules.Transformer(str(bare), **encoder or {}), modules.Pooling(16, pooling, include_prompt)]
    for size, bias, activation in dense:
        steps.append(modules.Dense(steps[-1].get_embedding_dimension(), size, bias, getattr(torch.nn, activation)()))
    if normalize:
        steps.append(modules.Normalize())
    SentenceTransformer(modules=steps, device="cpu", **options).save(str(folder), create_model_card=False)
    return their_model(folder)


def their_model(folder):
    return SentenceTransformer(str(folder), device="cpu")


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def topic_pairs(count, seed=0):
    """A query names three nouns, and its document has each one's successor in the list, which must be learnt."""
    draw, pairs = random.Random(seed), {}
    while len(pairs) < count:
        topic = draw.sample(range(len(NOUNS)), 3)
        words = [NOUNS[(number + 1) % len(NOUNS)] for number in topic] + draw.sample(VERBS, draw.randint(0, 4))
        pairs[frozenset(topic)] = " ".join(NOUNS[number] for number in topic), " ".join(draw.sample(words, len(words)))
    return list(pairs.values())


def write_beir(folder, pairs, held_out=20):
    def qrels(numbers):
        return "query-id\tcorpus-id\tscore\n" + "".join(f"q{number}\td{number}\t1\n" for number in numbers)

    parts = [document.partition(" ") for _, document in pairs]
    files = {
        "corpus.jsonl": json_lines({"_id": f"d{n}", "title": own[0], "text": own[2]} for n, own in enumerate(parts)),
        "queries.jsonl": json_lines({"_id": f"q{number}", "text": query} for number, (query, _) in enumerate(pairs)),
        "qrels/test.tsv": qrels(range(held_out)),
        "qrels/train.tsv": qrels(range(held_out, len(pairs))),
    }
    return write_files(folder, files)
