"""Embedding models and rerankers from the command line: training, search and scores."""

import csv
import json
import shutil

import numpy as np
import pytest
import scipy.stats
import torch
from sentence_transformers import CrossEncoder
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

from jbert import load
from tests.support.embedders import json_lines, publish_embedder, their_model, topic_pairs, write_beir
from tests.support.helpers import flags, refusal, succeeds
from tests.support.published import publish
from tests.support.workdirs import assert_resumes_alone_and_on_two_hosts

PAIRS = topic_pairs(200)
QUERIES, DOCUMENTS = map(list, zip(*PAIRS, strict=True))
SMALL = {"train.seq_len": 32, "optimizer.learning_rate": 0.01, "model.dropout": 0, "model.attention_dropout": 0}


@pytest.fixture
def beir(tmp_path):
    return write_beir(tmp_path / "beir", PAIRS)


def scores(*arguments):
    return json.loads(succeeds("evaluate", *arguments, "--json").out)


@pytest.mark.slow
def test_search_and_its_scores_are_those_of_sentence_transformers(tmp_path, beir):
    embedder = publish_embedder(tmp_path / "in", prompts={"query": "is a ", "document": "the "})
    publish(tmp_path / "cross", "BertForSequenceClassification", num_labels=1)
    model, cross = f"--model={tmp_path}/in", CrossEncoder(str(tmp_path / "cross"), activation_fn=torch.nn.Identity())
    (tmp_path / "queries.txt").write_text("\n".join(queries := [*QUERIES[:3], "=cat"]))
    command = "search", model, f"--corpus={beir}", f"--queries={tmp_path}/queries.txt", "--top=4"
    expected = embedder.similarity(embedder.encode_query(queries), embedder.encode_document(DOCUMENTS)).topk(9)

    succeeds(*command, f"--output={tmp_path}/hits.csv")
    hits = list(csv.DictReader((tmp_path / "hits.csv").read_text("utf-8-sig").splitlines()))
    assert [hit["id"] for hit in hits] == [f"d{number}" for number in expected.indices[:, :4].ravel()]
    np.testing.assert_allclose([float(hit["score"]) for hit in hits], expected.values[:, :4].ravel(), atol=1e-5)
    assert (hits[-1]["query"], hits[-1]["rank"]) == ("'=cat", "4")

    succeeds(*command, f"--rerank={tmp_path}/cross", "--candidates=9", f"--output={tmp_path}/hits.json")
    hits = json.loads((tmp_path / "hits.json").read_text())[:4]
    ranked = cross.rank(
        queries[0], [DOCUMENTS[number] for number in expected.indices[0]], top_k=4, return_documents=True
    )
    assert [(row["text"], row["score"]) for row in hits] == [
        (row["text"], pytest.approx(row["score"], abs=1e-5)) for row in ranked
    ]

    names = [str(number) for number in range(len(PAIRS))]
    evaluator = InformationRetrievalEvaluator(
        dict(zip(names[:20], QUERIES, strict=False)),
        dict(zip(names, DOCUMENTS, strict=True)),
        {name: {name} for name in names[:20]},
        precision_recall_at_k=[100],
        write_csv=False,
    )
    reference, found = evaluator(embedder), scores(model, f"--data={beir}")
    for metric in ("ndcg@10", "mrr@10", "recall@100"):
        assert found[metric] == pytest.approx(reference[f"cosine_{metric}"])
    assert found["recall@100"] > 0
    both = scores(model, f"--data={beir}", "--task=retrieval", f"--rerank={tmp_path}/cross", "--candidates=5")
    assert (both["retriever/ndcg@10"], both["bm25/ndcg@10"]) == (found["ndcg@10"], found["bm25/ndcg@10"])

    rows = [{"sentence1": a, "sentence2": b, "score": len(b)} for a, b in PAIRS[:30]]
    (tmp_path / "sts.jsonl").write_text(json_lines(rows))
    cosines = embedder.similarity_pairwise(embedder.encode(QUERIES[:30]), embedder.encode(DOCUMENTS[:30]))
    for flag, values in {model: cosines, f"--model={tmp_path}/cross": cross.predict(PAIRS[:30])}.items():
        spearman = scipy.stats.spearmanr(values, [row["score"] for row in rows]).statistic
        assert scores(flag, f"--data={tmp_path}/sts.jsonl", "--task=similarity")["spearman"] == pytest.approx(spearman)

    for arguments, complaint in {
        ("--candidates=9",): "Pass --rerank=MODEL",
        (f"--rerank={tmp_path}/in",): "cannot rerank",
        (f"--rerank={tmp_path}/cross", "--candidates=2"): "Raise --candidates",
    }.items():
        assert complaint in refusal(*command, *arguments, f"--output={tmp_path}/none.csv")


@pytest.mark.slow
def test_an_embedding_model_learns_and_its_export_gives_its_vectors(tmp_path, beir):
    publish_embedder(init := tmp_path / "in", dense=[(16, True, "Identity")], normalize=False, similarity_fn_name="dot")
    settings = {"init": init, "data.train": beir, "finetune.epochs": 100, "finetune.sizes": 12, "finetune.negatives": 2}
    settings |= {"finetune.miner": init, "finetune.query_prompt": "is a ", "train.batch_size": 32}
    settings |= {"optimizer.learning_rate": 0.02}  # a slower run ends mid-climb, where rounding moves the score
    run, export = tmp_path / "run", tmp_path / "export"
    outcome = succeeds("train", "--config=finetune/embed", *flags(SMALL | settings), f"--workdir={run}")
    assert "with 322 hard negatives" in outcome.err
    assert "search --model=" in outcome.out
    before, after = (scores(f"--model={path}", f"--data={beir}") for path in (init, run))
    assert after["ndcg@10"] > 0.8 > 0.3 > max(before["ndcg@10"], after["bm25/ndcg@10"])
    assert scores(f"--model={run}", f"--data={beir}", "--size=12")["ndcg@10"] > 0.7
    succeeds("export", f"--model={run}", f"--output={export}")
    embedder = their_model(export)
    assert (embedder.prompts["query"], embedder.max_seq_length, embedder.similarity_fn_name) == ("is a ", 32, "cosine")
    np.testing.assert_allclose(load(run).encode(QUERIES, "query"), embedder.encode_query(QUERIES), atol=1e-5)
    assert str(tmp_path) not in (export / "README.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("data", ["pairs", "text"])
def test_it_resumes_bit_for_bit_without_its_models_and_gives_the_same_losses_on_two_hosts(
    data, tmp_path, beir, corpus_file, start
):
    publish_embedder(
        init := tmp_path / "in", dense=[(8, True, "Tanh")], prompts={"query": "is a "}, include_prompt=False
    )
    settings = {"init": init, "train.steps": 6, "train.save_every": 3, "train.log_every": 1, "train.batch_size": 16}
    settings |= {"data.train": beir, "finetune.miner": init} if data == "pairs" else {"data.train": corpus_file}
    settings |= {"train.keep_checkpoints": 3, "train.eval_every": 3, "optimizer.learning_rate": 1e-3}
    command, run = ["--config=finetune/embed", *flags(SMALL | settings)], tmp_path / "run"
    assert "can be read" in succeeds("train", "--check", *command, f"--workdir={run}").out
    succeeds("train", *command, f"--workdir={run}")
    shutil.rmtree(init)

    mesh = {"mesh.data": 2, "mesh.fsdp": 2, "train.micro_batches": 2}
    assert_resumes_alone_and_on_two_hosts(run, command, start, mesh, {"loss", "gradient_norm", "eval/ndcg@10"})


@pytest.mark.slow
def test_a_reranker_learns_and_its_export_scores_alike_in_sentence_transformers(tmp_path, corpus_file):
    publish(init := tmp_path / "in", "BertModel", spread=0.1)
    beir = write_beir(tmp_path / "beir", PAIRS[:150])
    corpus = [{"_id": f"d{n}", "text": f"{query} is"} for n, query in enumerate(QUERIES[:150])]
    corpus += [{"_id": f"x{n}{m}", "text": f"{query} {m}"} for n, query in enumerate(QUERIES[:150]) for m in "abcd"]
    (beir / "corpus.jsonl").write_text(json_lines(corpus[::-1]))  # so that BM25 puts the wrong ones first
    settings, run = {"init": init, "data.train": beir, "optimizer.learning_rate": 0.005}, tmp_path / "run"
    assert "by BM25" in succeeds("train", "--config=finetune/rerank", *flags(SMALL | settings), f"--workdir={run}").err
    found = scores(f"--model={run}", f"--data={beir}", "--candidates=5")
    assert found["mrr@10"] > 0.9 > 0.3 > found["bm25/mrr@10"]
    succeeds("export", f"--model={run}", f"--output={run}-hf")
    logits = CrossEncoder(f"{run}-hf", activation_fn=torch.nn.Identity()).predict(PAIRS[:9])
    np.testing.assert_allclose([row["number"] for row in load(run).predict(PAIRS[:9])], logits, atol=1e-4)
    assert scores(f"--model={run}-hf", f"--data={beir}", "--candidates=5") == found
    again = flags(SMALL | {"init": f"{run}-hf", "data.train": corpus_file, "train.steps": 1})
    outcome = succeeds("train", "--config=finetune/rerank", *again, f"--workdir={run}-again")
    assert "cropped from its text" in outcome.err
    assert "at random" not in outcome.err


@pytest.mark.parametrize(
    ("config", "data", "settings", "complaint"),
    [
        ("embed", "beir", {"finetune.sizes": 17}, "have 16 numbers"),
        ("embed", "beir", {"train.batch_size": 1}, "2 or more"),
        ("embed", "beir", {"finetune.feature_layers": 1}, "has no use for finetune.feature_layers"),
        ("embed", "beir", {"finetune.metric": "spearman"}, "Choose from: ndcg@10"),
        ("embed", "beir", {"data.pair_field": "text"}, "is a BEIR folder"),
        ("embed", "scored.csv", {"finetune.negatives": 1}, "no negatives to mine"),
        ("embed", "scored.csv", {"finetune.query_prompt": "a"}, "of one kind"),
        ("embed", "text.txt", {"finetune.negatives": 1}, "holds plain text"),
        ("embed", "text.txt", {}, "no document of 8 tokens"),
        ("rerank", "text.txt", {"data.label_field": "score"}, "which has no scores"),
        ("rerank", "beir", {"finetune.negatives": 0}, "a reranker needs some"),
        ("rerank", "beir", {"finetune.pooling": "cls"}, "has no use for finetune.pooling"),
        ("classify", "scored.csv", {"finetune.miner": "x"}, "has no use for finetune.miner"),
    ],
)
def test_a_setting_that_does_not_fit_is_refused(tmp_path, beir, config, data, settings, complaint):
    publish(tmp_path / "in")
    (tmp_path / "text.txt").write_text("\n\n".join(QUERIES))
    (tmp_path / "scored.csv").write_text(
        "sentence1,sentence2,score\n" + "".join(f"{a},{b},{len(b)}\n" for a, b in PAIRS)
    )
    settings = SMALL | {"init": tmp_path / "in", "data.train": tmp_path / data} | settings
    assert complaint in refusal("train", f"--config=finetune/{config}", *flags(settings), f"--workdir={tmp_path}/run")
