"""Generating, a line's perplexity and attribution, against Transformers."""

import json
import math

import jax
import numpy as np
import pytest
import torch
import transformers
from transformers.generation import logits_process

import jbert
from jbert import metrics
from jbert.models.generation import Decoding, Prompts
from tests.support.decoders import END, START, publish_decoder, reference_log_likelihood
from tests.support.helpers import jbert as command
from tests.support.helpers import refusal
from tests.support.published import TOKENIZER, publish

PROMPTS = ["the cat sees the", "dog", "the teacher paints the window. the doctor finds the letter, the river", "a b"]


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoder")
    return folder, publish_decoder(folder), jbert.load(folder)


def reference_text(reference, prompt, **settings):
    (ids,) = TOKENIZER.ids_of([prompt])
    added = reference.generate(torch.tensor([ids]), **settings)[0, len(ids) :].tolist()
    return TOKENIZER.continuation(ids, added)


def with_settings(folder, tmp_path, name, **settings):
    for file in folder.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    (tmp_path / name).write_text(json.dumps(json.loads((folder / name).read_text()) | settings))
    return tmp_path


@pytest.mark.parametrize("penalty", [1.0, 1.7])
def test_greedy_text_of_a_batch_is_transformers_for_each_prompt(decoder, penalty):
    _, reference, model = decoder
    found = model.generate(PROMPTS, 14, repetition_penalty=penalty)
    settings = dict(max_new_tokens=14, repetition_penalty=penalty)
    assert found == [reference_text(reference, prompt, **settings) for prompt in PROMPTS]
    assert len(set(found)) == len(found)
    assert max(len(set(text)) for text in found) > 4  # a model that only repeats itself would show little


@pytest.mark.slow
def test_a_reformer_generates_what_its_full_forward_pass_would(tmp_path):
    publish(tmp_path, "ReformerModelWithLMHead", spread=0.5, attn_layers=["local", "lsh"], eos_token_id=None)
    model = jbert.load(tmp_path)
    forward = jax.jit(lambda ids, mask: model.module.apply({"params": model.params}, ids, mask)["logits"])
    for prompt, found in zip(PROMPTS[1:3], model.generate(PROMPTS[1:3], 8), strict=True):
        (ids,) = TOKENIZER.ids_of([prompt])
        given = len(ids)
        while len(ids) < given + 8 and ids[-1] != END:
            padding = (0, -len(ids) % 8)
            ids.append(
                int(
                    forward(np.pad(ids, padding)[None], np.pad([1] * len(ids), padding)[None])[0, len(ids) - 1].argmax()
                )
            )
        assert found == TOKENIZER.continuation(ids[:given], ids[given:])


def test_it_stops_at_the_end_token_of_the_models_settings(decoder, tmp_path):
    folder, reference, _ = decoder
    (ids,) = TOKENIZER.ids_of([PROMPTS[0]])
    added = reference.generate(torch.tensor([ids]), max_new_tokens=14, repetition_penalty=1.7)[0, len(ids) :].tolist()
    settings = dict(eos_token_id=[added[5]], repetition_penalty=1.7, max_new_tokens=14)
    model = jbert.load(with_settings(folder, tmp_path, "generation_config.json", **settings))
    assert model.generate(PROMPTS)[0] == TOKENIZER.continuation(ids, added[: added.index(added[5])]) != ""


def test_a_sample_follows_from_the_seed_and_its_own_prompt(decoder):
    *_, model = decoder
    settings = dict(max_tokens=12, temperature=2.0, top_p=0.95)
    together = model.generate(PROMPTS, seed=7, **settings)
    assert [model.generate(prompt, seed=7, **settings) for prompt in PROMPTS[:2]] == together[:2]
    assert model.generate(PROMPTS[::-1] * 3, seed=7, **settings)[:4] == together[::-1]
    assert all(a != b for a, b in zip(model.generate(PROMPTS, seed=8, **settings), together, strict=True))


@pytest.mark.parametrize(("top_k", "top_p"), [(5, 1.0), (0, 0.6), (7, 0.8), (100, 0.01), (0, 1.0)])
def test_tokens_are_drawn_with_transformers_probabilities(top_k, top_p):
    logits, seen = np.random.default_rng(0).normal(size=(1, 20)).astype(np.float32), [1, 6, 7, 19]
    steps = [logits_process.RepetitionPenaltyLogitsProcessor(1.5), logits_process.TemperatureLogitsWarper(0.7)]
    steps += [logits_process.TopKLogitsWarper(top_k or 20), logits_process.TopPLogitsWarper(top_p)]
    expected = logits_process.LogitsProcessorList(steps)(torch.tensor([seen]), torch.tensor(logits)).softmax(-1)[0]
    keys, decoding = jax.random.split(jax.random.key(0), 20_000), Decoding(20, (), 0.7, top_k, top_p, 1.5)
    prompts = Prompts(np.array([seen]), *np.array([[4], [1], [0], [0]]))
    logits = jax.jit(decoding.constrained)(logits[None], prompts.ids[None], 0, prompts)[0]
    drawn = jax.jit(decoding.choose)(np.repeat(logits, len(keys), axis=0), keys)
    shares = np.bincount(drawn, minlength=20) / len(keys)
    np.testing.assert_array_equal(shares > 0, expected > 0)
    np.testing.assert_allclose(shares, expected, atol=0.012)


def test_a_models_own_sampling_is_the_default_and_survives_an_export(decoder, tmp_path, caplog):
    folder, _, plain = decoder
    settings = dict(do_sample=True, temperature=2.0, top_p=0.95, top_k=0, max_new_tokens=12, typical_p=0.5)
    jbert.load(with_settings(folder, tmp_path, "generation_config.json", **settings)).export(tmp_path / "export")
    model = jbert.load(tmp_path / "export")
    assert model.generate(PROMPTS) == plain.generate(PROMPTS, 12, temperature=2.0, top_p=0.95)
    assert "typical_p, which jbert does not follow" in caplog.text
    assert model.generate(PROMPTS, 14, temperature=0) == plain.generate(PROMPTS, 14)


def test_a_prompt_may_fill_all_but_one_position_and_no_more(decoder):
    _, reference, model = decoder
    assert model.generate("cat " * 63) == reference_text(reference, "cat " * 63, max_new_tokens=1)
    with pytest.raises(jbert.UserError, match="Input 1 fills the model's 64 positions"):
        model.generate(["cat", "cat " * 64])
    with pytest.raises(jbert.UserError, match="ask for at most 4 tokens"):
        model.generate("cat " * 60, max_tokens=5)


@pytest.mark.parametrize(
    "setting",
    [dict(temperature=-1), dict(top_p=0), dict(top_k=1.5), dict(seed=-1), dict(max_tokens=0), dict(top_p="x")],
)
def test_a_setting_out_of_range_is_refused(decoder, setting):
    with pytest.raises(jbert.UserError, match=f"{next(iter(setting))} cannot be"):
        decoder[2].generate("cat", **setting)


def test_the_command_writes_a_line_or_a_record_for_each_input(decoder, tmp_path):
    folder, reference, model = decoder
    (prompts := tmp_path / "prompts.txt").write_text(f"{PROMPTS[0]}\n\n{PROMPTS[1]}\n")
    from_start = TOKENIZER.continuation(
        [START], reference.generate(torch.tensor([[START]]), max_new_tokens=14)[0, 1:].tolist()
    )
    expected = [model.generate(PROMPTS[0], 14), from_start, model.generate(PROMPTS[1], 14)]
    for name in ("out.txt", "out.jsonl"):
        outcome = command(
            "generate", f"--model={folder}", f"--input={prompts}", f"--output={tmp_path / name}", "--max-tokens=14"
        )
        assert outcome.status == 0, outcome.err
    assert (tmp_path / "out.txt").read_text().split("\n") == [*map(str.strip, expected), ""]
    assert [json.loads(line)["text"] for line in (tmp_path / "out.jsonl").read_text().splitlines()] == expected


def test_what_a_model_cannot_do_is_refused(decoder, tmp_path):
    publish(encoder := tmp_path / "encoder")
    (texts := tmp_path / "texts.txt").write_text("the cat\n")
    streams = f"--input={texts}", f"--output={tmp_path}/out.jsonl"
    assert "cannot generate" in refusal("generate", f"--model={encoder}", *streams)
    assert "pseudo-perplexity" in refusal("score", "--metric=perplexity", f"--model={encoder}", f"--candidates={texts}")
    assert "its perplexity" in refusal(
        "score", "--metric=pseudo-perplexity", f"--model={decoder[0]}", f"--candidates={texts}"
    )
    assert "`generate`" in refusal("predict", f"--model={decoder[0]}", *streams)
    assert "`last`" in refusal("embed", f"--model={decoder[0]}", "--pooling=cls", *streams)
    assert "would skip" in refusal("evaluate", f"--model={decoder[0]}", f"--data={texts}", "--stride=65")
    assert not (tmp_path / "out.jsonl").exists()


def test_a_decoders_vectors_are_its_hidden_states(decoder):
    _, reference, model = decoder
    expected = reference.transformer(torch.tensor(TOKENIZER.ids_of(PROMPTS[:1]))).last_hidden_state[0].detach()
    np.testing.assert_allclose(model.embed(PROMPTS, pooling="last")[0], expected[-1], atol=1e-5)
    np.testing.assert_allclose(model.embed(PROMPTS[0], spans="sees"), expected[2], atol=1e-5)
    assert model.embed("cat " * 100, pooling="none").shape == (100, 18)


def test_each_lines_perplexity_starts_from_the_beginning_token(decoder):
    _, reference, model = decoder
    ids = TOKENIZER.ids_of(PROMPTS)
    totals = np.array([reference_log_likelihood(reference, [START, *line]) for line in ids])
    scores = metrics.perplexity(PROMPTS, model)
    np.testing.assert_allclose(scores.segments["perplexity"], np.exp(-totals / list(map(len, ids))), rtol=1e-5)
    assert scores["perplexity"] == pytest.approx(math.exp(-totals.sum() / sum(map(len, ids))), rel=1e-5)


def test_a_control_code_opens_the_prompt_and_a_text_goes_to_its_likeliest(decoder, tmp_path):
    folder, reference, _ = decoder
    model = jbert.load(with_settings(folder, tmp_path, "config.json", jbert={"codes": ["river", "a cat"]}))
    assert model.generate("the", 14, code="a cat") == reference_text(reference, "a cat [CLS] the", max_new_tokens=14)
    for code in (None, "dog"):
        with pytest.raises(jbert.UserError, match="river, a cat"):
            model.generate("the", code=code)

    (ids,) = TOKENIZER.ids_of([PROMPTS[0]])
    leads = [[*code_ids, START] for code_ids in TOKENIZER.ids_of(model.codes)]
    totals = torch.tensor([reference_log_likelihood(reference, [*lead, *ids], len(lead)) for lead in leads])
    found = model.attribute(PROMPTS)[0]
    assert found["code"] == model.codes[totals.argmax()]
    assert list(found["probabilities"].values()) == pytest.approx(totals.softmax(0).tolist(), abs=1e-5)
    mean = totals.logsumexp(0).item() - math.log(2)
    assert metrics.perplexity(PROMPTS[0], model)["log_likelihood"] == pytest.approx(mean, abs=1e-4)


@pytest.mark.slow
def test_the_published_distilgpt2_generates_transformers_text():
    name, prompts = "distilbert/distilgpt2", ["The capital of France", "Café — naïve 東京\n\nIn 1905,", " "]
    reference, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    for prompt, found in zip(prompts, jbert.load(name).generate(prompts, 16), strict=True):
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        added = reference.generate(ids, max_new_tokens=16)[0, ids.shape[1] :]
        assert found == tokenizer.decode(added, skip_special_tokens=True)
