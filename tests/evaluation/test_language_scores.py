"""`evaluate` on a long text's perplexity and on minimal pairs, against Transformers."""

import json
import math

import numpy as np
import pytest
import torch

from tests.support.decoders import START, publish_decoder, reference_log_likelihood
from tests.support.helpers import jbert as command
from tests.support.helpers import refusal, write_files
from tests.support.published import PIECES, TOKENIZER, publish


@pytest.mark.parametrize(("flags", "stride"), [([], 32), (["--stride=10"], 10), (["--stride=64"], 63)])
def test_a_long_text_is_scored_in_sliding_windows_for_each_token_word_and_byte(tmp_path, flags, stride):
    reference = publish_decoder(folder := tmp_path / "model")
    text = " 北京 is\n\n" + " ".join(np.random.default_rng(0).choice(PIECES[-12:], 150)) + ".\n"
    (tmp_path / "long.txt").write_text(text)
    ids, total, scored = [START, *TOKENIZER.ids_of([text])[0]], 0.0, 1
    for start in range(0, len(ids), stride):
        if scored < len(ids):
            total -= reference_log_likelihood(reference, ids[start : start + 64], scored - start)
            scored = start + 64
    report = json.loads(command("evaluate", f"--model={folder}", f"--data={tmp_path}/long.txt", "--json", *flags).out)
    counts = {"tokens": len(ids) - 1, "words": 152, "bytes": len(text.encode())}
    expected = dict(
        zip(
            ("perplexity", "word_perplexity", "byte_perplexity"),
            np.exp(total / np.array([*counts.values()])),
            strict=True,
        )
    )
    assert report == pytest.approx(
        counts | expected | {"bits_per_byte": math.log2(expected["byte_perplexity"])}, rel=1e-5
    )


def test_a_perplexity_does_not_mix_splits(tmp_path):
    publish_decoder(tmp_path / "model")
    data = write_files(tmp_path / "text", {"train.txt": "the cat", "test.txt": "the dog"})
    assert "several splits" in refusal("evaluate", f"--model={tmp_path}/model", f"--data={data}")


def pseudo_log_likelihood(reference, text):
    ids = torch.tensor(
        TOKENIZER.with_template("cls_last" if reference.config.model_type == "xlnet" else "cls_first").encode(text)
    )
    total = 0.0
    for place in np.flatnonzero(TOKENIZER.is_ordinary[ids]):
        is_target = torch.arange(len(ids)) == place
        if reference.config.model_type == "xlnet":
            hiding = dict(
                perm_mask=is_target.expand(1, len(ids), -1).float(), target_mapping=is_target[None, None].float()
            )
            types = 2 * (ids == TOKENIZER.cls_id).long()
            logits = reference(ids[None], token_type_ids=types[None], **hiding).logits[0, 0]
        else:
            logits = reference(ids.where(~is_target, TOKENIZER.mask_id)[None]).logits[0, place]
        total += logits.log_softmax(-1)[ids[place]].item()
    return total


@pytest.mark.parametrize("kind", ["GPT2LMHeadModel", "BertForMaskedLM", "XLNetLMHeadModel"])
@pytest.mark.slow
def test_minimal_pairs_are_scored_by_likelihood_or_pseudo_likelihood(tmp_path, kind):
    reference, draw = publish(tmp_path / "model", kind, spread=0.5), np.random.default_rng(0)
    pairs = {
        name: [[" ".join(draw.choice(PIECES[-18:], 3)) for _ in "gb"] for _ in range(count)]
        for name, count in [("one", 9), ("two", 14)]
    }
    pairs["one"].append(["the cat", "the cat"])
    files = {
        f"{name}.jsonl": "".join(
            json.dumps({"sentence_good": good, "sentence_bad": bad, "field": "syntax"}) + "\n" for good, bad in rows
        )
        for name, rows in pairs.items()
    }

    def score(text):
        if kind == "GPT2LMHeadModel":
            return reference_log_likelihood(reference, [START, *TOKENIZER.ids_of([text])[0]])
        return pseudo_log_likelihood(reference, text)

    right = {name: [score(good) > score(bad) for good, bad in rows] for name, rows in pairs.items()}
    outcome = command(
        "evaluate",
        f"--model={tmp_path}/model",
        "--task=blimp",
        f"--data={write_files(tmp_path / 'blimp', files)}",
        "--json",
    )
    report = json.loads(outcome.out)
    assert report["files"] == {name: np.mean(rows) for name, rows in right.items()}
    assert (report["accuracy"], report["examples"]) == (np.mean(right["one"] + right["two"]), 24)
