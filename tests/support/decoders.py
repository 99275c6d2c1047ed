"""A small random GPT-2, and its likelihoods as Transformers computes them."""

import torch

from tests.support.published import publish

START, END = 2, 3


def publish_decoder(folder):
    return publish(folder, "GPT2LMHeadModel", spread=0.7, tie_word_embeddings=False)


def reference_log_likelihood(reference, ids, first=1):
    with torch.no_grad():
        logits = reference(torch.tensor([ids])).logits[0, :-1]
    return logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]][first - 1 :].sum().item()
