"""Parallel text as people have it, its store, and its rows."""

import gzip
import itertools
import json
import random
import tracemalloc

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from jbert.config import DataConfig, SpanCorruptionConfig
from jbert.config.values import parse_directions
from jbert.data.parallel.pairs import Pairs, by_direction, find_with_prefixes
from jbert.data.parallel.store import PairRules, open_pairs
from jbert.data.rows.pair_rows import PairRows, Reconstruction
from jbert.data.rows.span_corruption import CorruptedRows, span_counts
from jbert.errors import UserError
from jbert.tokenizer.markers import SENTINELS
from jbert.tokenizer.vocabulary import Frame
from tests.support.helpers import corpus_of, numbered_tokenizer, write_files

EN = ["A man sleeps on the bench.", 'He said "no", and left.', "[1] Two dogs run\u2028far."]
DE = ["Ein Mann schläft auf der Bank.", "Er sagte „nein“ und ging.", "[1] Zwei Hunde laufen weit."]
BOTH = list(zip(EN, DE, strict=True))
TOKENIZER = numbered_tokenizer(1000).with_template("ended")
END = TOKENIZER.end_id


def lines(texts, end="\n"):
    return "".join(f"{text}{end}" for text in texts)


def records(values):
    return lines(map(json.dumps, values))


def table(header, rows, delimiter=","):
    quoted = [[cell.replace('"', '""').join('""') for cell in row] for row in rows]
    return lines(delimiter.join(row) for row in [*filter(None, [header]), *quoted])


def found(folder, paths, directions="en-de"):
    files = find_with_prefixes([str(folder / path) for path in paths.split(",")])
    return by_direction(files, parse_directions(list(filter(None, directions.split(",")))))


def read(folder, paths, directions="en-de", **settings):
    pairs = (Pairs(files, DataConfig(**settings)) for files in found(folder, paths, directions))
    return [[(pair.source, *pair.targets) for pair in direction] for direction in pairs]


@pytest.mark.parametrize(
    ("files", "path"),
    [
        ({"train.en": lines(EN), "train.de": lines(DE), "train.fr": "x", "train.tok.en": "y"}, "train"),
        ({"train.en": lines(EN), "train.de": lines(DE)}, "train.de,train.en"),
        ({"a/x.de-en.en.gz": gzip.compress(lines(EN).encode()), "a/x.de-en.de": lines(DE), "a/README": "So."}, "a"),
        ({"a/en.txt": "\ufeff" + lines(EN, "\r\n") + "\r\n", "a/de.txt": lines(DE).strip().encode("utf-16")}, "a"),
        ({"news_en.txt": lines(EN), "news_de.txt": lines(DE)}, "news_*"),
        ({"val.source": lines(EN), "val.target": lines(DE)}, "val"),
        ({"x.csv": table(["de", "EN", "fr"], [(b, a, "x") for a, b in BOTH])}, "x.csv"),
        ({"x.csv": table(["source", "target"], BOTH)}, "x.csv"),
        ({"x.en-de.txt": lines(map("\t".join, BOTH))}, "x.en-de.txt"),
        ({"x.de-en.txt": lines(f"{b}\t{a}" for a, b in BOTH)}, "x.de-en.txt"),
        ({"garden-end.txt": lines(map("\t".join, BOTH))}, "garden-end.txt"),
        ({"de-en/x.csv": table(["source", "target"], [pair[::-1] for pair in BOTH])}, "de-en"),
        ({"x.de-en.src": lines(DE), "x.de-en.tgt": lines(EN)}, "x.de-en"),
        ({"x.jsonl": records({"id": 1, "translation": {"de": b, "en": a}} for a, b in BOTH)}, "x.jsonl"),
        ({"x.csv": table(["id", "translation"], [("7", repr({"de": b, "en": a})) for a, b in BOTH])}, "x.csv"),
        ({"x.jsonl": records({"translations": dict(language=["en", "de"], translation=texts)} for texts in BOTH)}, "x"),
    ],
)
def test_every_layout_gives_the_same_pairs_in_both_directions(tmp_path, files, path):
    assert read(write_files(tmp_path, files), path, "en-de,de-en") == [BOTH, [pair[::-1] for pair in BOTH]]


def test_hugging_faces_parquet_and_named_columns(tmp_path):
    rows = [{"translation": {"en": a, "de": b}} for a, b in BOTH]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "x.parquet")
    assert read(tmp_path, "x.parquet") == [BOTH]
    write_files(tmp_path, {"x.csv": table(["German", "English"], [pair[::-1] for pair in BOTH])})
    assert read(tmp_path, "x.csv", text_field="English", pair_field="German") == [BOTH]


def test_a_tfds_translation_data_set(tmp_path):
    from tests.support.datasets import build_translations

    builder = build_translations(tmp_path, [{"en": a, "de": b} for a, b in BOTH])
    (files,) = by_direction(find_with_prefixes([f"tfds:{builder.data_dir}"]), parse_directions(["en-de"]))
    assert sorted((pair.source, *pair.targets) for pair in Pairs(files, DataConfig())) == BOTH


def test_each_direction_takes_its_own_files(tmp_path):
    files = {"a/x.de-en.en": "one", "a/x.de-en.de": "eins", "a/x.en-fr.en": "two", "a/x.en-fr.fr": "deux"}
    assert read(write_files(tmp_path, files), "a", "en-de,fr-en") == [[("one", "eins")], [("deux", "two")]]


def test_a_list_is_a_sources_sentences_or_a_targets_alternatives(tmp_path):
    write_files(tmp_path, {"x.jsonl": records([{"source": ["One.", "Two."], "target": ["A", "B"], "title": "C"}])})
    assert read(tmp_path, "x.jsonl", "") == [[("One. Two.", "A", "B")]]


def test_a_skipped_line_leaves_the_later_ones_with_their_partners(tmp_path):
    write_files(tmp_path, {"x.en": lines(EN), "x.de": lines(DE).encode().replace("„".encode(), b"\xff")})
    with pytest.raises(UserError, match=r"x\.de, line 2: not valid UTF-8"):
        read(tmp_path, "x")
    assert read(tmp_path, "x", skip_bad_records=True) == [[BOTH[0], (EN[1], ""), BOTH[2]]]


@pytest.mark.parametrize(
    ("files", "path", "directions", "complaint"),
    [
        ({"x.en": lines(EN), "x.de": lines(DE[:2])}, "x", "en-de", r"x\.en has 3 lines and .*x\.de has 2"),
        ({"x.en": lines(EN), "x.de": lines(DE)}, "x", "", "directions=de-en"),
        ({"x.en": lines(EN), "x.de": lines(DE)}, "x", "en-fr", "No two files are in en and fr"),
        ({"a/x.en": "a", "a/x.de": "b", "a/y.en": "c"}, "a", "en-de", r"y\.en has no file in another language"),
        ({"x.en": "a", "x.de": "b", "x.de.gz": gzip.compress(b"c")}, "x", "en-de", "could both be meant"),
        ({"x.src": "a", "x.tgt": "b"}, "x", "en-de,en-fr", "does not say which language"),
        ({"x.csv": table(["de", "fr"], BOTH)}, "x.csv", "en-de", "no column for the source"),
        ({"x.en": "a"}, "y", "en-de", "No file matches"),
        ({"x.en": "a"}, "x", "en", "is no direction"),
    ],
)
def test_what_cannot_be_paired_is_refused(tmp_path, files, path, directions, complaint):
    with pytest.raises(UserError, match=complaint):
        read(write_files(tmp_path, files), path, directions)


def words(ids):
    return " ".join(f"w{index}" for index in ids)


def random_pairs(count):
    draw = random.Random(0)
    sizes = ((size, max(size + draw.randint(-2, 2), 1)) for size in (draw.randint(3, 14) for _ in range(count)))
    return [tuple(draw.choices(range(5, 1000), k=size) for size in lengths) for lengths in sizes]


def store_of(folder, pairs, direction="en-de", max_ratio=3.0, hold_out=False, **settings):
    write_files(
        folder, {f"x.{name}": lines(words(pair[side]) for pair in pairs) for side, name in enumerate(["en", "de"])}
    )
    rules = PairRules(48, "", max_ratio)
    return open_pairs(found(folder, "x", direction)[0], DataConfig(**settings), rules, TOKENIZER, hold_out)


def stored_pairs(store):
    return sorted(
        tuple(side[:-1].tolist() for side in pair) for row in range(store.row_count) for pair in store.row(row)
    )


def test_empty_overlong_and_badly_matched_pairs_are_dropped_and_counted(tmp_path):
    good = [([5] * 47, [6] * 47), ([7], [8] * 8), ([9], [9])]
    pairs = [*good, ([], [5]), ([5], []), ([5] * 48, [5] * 40), ([5] * 40, [5] * 48), ([5], [5] * 9), good[1]]
    store = store_of(tmp_path, pairs, drop_duplicates=True)
    assert store.account == {"empty": 2, "overlong": 2, "badly matched": 1, "duplicate": 1}
    assert stored_pairs(store) == good


def test_a_summarys_source_is_cut_and_its_rows_are_short(tmp_path):
    store = store_of(tmp_path, [(range(5, 100), [7, 8]), ([9] * 30, [6])], max_ratio=None)
    assert (store.account, store.lengths) == ({"source cut": 1}, (48, 8))
    assert stored_pairs(store) == [(list(range(5, 52)), [7, 8]), ([9] * 30, [6])]


def test_an_epoch_has_each_pair_once_in_full_rows_that_depend_on_their_number_alone(tmp_path):
    store = store_of(tmp_path, pairs := random_pairs(2500))
    rows = PairRows(store.row, store.row_count, store.lengths, 0, (3,))
    batch, seen = rows(store.row_count + np.arange(store.row_count)), []
    source, target = batch.streams.values()
    for row in range(store.row_count):
        for number in range(1, source.segment_ids[row].max() + 1):
            first, second = (side.segment_ids[row] == number for side in (source, target))
            wanted = batch.targets["seq2seq"][row, second].tolist()
            assert target.ids[row, second].tolist() == [0, *wanted[:-1]]
            assert target.positions[row, second].tolist() == list(range(len(wanted)))
            seen.append((source.ids[row, first].tolist(), wanted))
    assert sorted(seen) == sorted(([*a, END], [*b, END]) for a, b in pairs)
    assert batch.weights["seq2seq"].mean() > 0.9
    np.testing.assert_array_equal(rows(np.array([store.row_count + 5])).tokens.ids[0], source.ids[5])
    assert not np.array_equal(rows(np.arange(store.row_count)).tokens.ids, source.ids)


def test_both_directions_hold_out_the_same_pairs_and_train_on_the_rest(tmp_path):
    pairs = random_pairs(1500)
    forward, backward = (store_of(tmp_path, pairs, direction, hold_out=True) for direction in ("en-de", "de-en"))
    held_out = {(pair.source, *pair.targets) for pair in forward.held_out}
    assert held_out == {(*pair.targets, pair.source) for pair in backward.held_out}
    assert len(held_out) == 75
    assert stored_pairs(forward) == sorted(pair for pair in pairs if tuple(map(words, pair)) not in held_out)


def test_a_damaged_store_is_built_again(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("JBERT_CACHE", str(tmp_path / "cache"))
    store_of(tmp_path, pairs := random_pairs(50))
    (path,) = (tmp_path / "cache").rglob("tokens.bin")
    path.write_bytes(path.read_bytes()[::-1])
    assert stored_pairs(store_of(tmp_path, pairs)) == sorted(pairs)
    assert "is damaged, and is built again" in caplog.text


@pytest.mark.slow
def test_ten_times_the_pairs_take_no_more_memory(tmp_path):
    peaks = []
    for count in (20_000, 200_000):
        pairs = [list(map(words, pair)) for pair in random_pairs(count)]
        write_files(tmp_path, {"x.en": lines(pair[0] for pair in pairs), "x.de": lines(pair[1] for pair in pairs)})
        tracemalloc.start()
        config = DataConfig(encoding="utf-8")  # guessing it reads a bounded sample, which is larger than these files
        store = open_pairs(found(tmp_path, "x")[0], config, PairRules(48, "", 3.0), TOKENIZER, True)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert store.pair_count == count - 1000
    assert peaks[1] < 1.3 * peaks[0]


def test_t5s_own_figures_for_a_row_of_512():
    tokens, hidden, spans = span_counts(SpanCorruptionConfig(), 512)
    assert (tokens, hidden + spans + 1) == (568, 114)


def test_the_spans_and_the_rest_join_up_to_a_stretch_of_the_corpus():
    tokenizer, corpus = TOKENIZER.with_special(SENTINELS), corpus_of([[100, 200], [600]])
    batch = CorruptedRows(corpus, tokenizer, SpanCorruptionConfig(0.25, 2.5), 64, (0,))(np.arange(40))
    layouts = set()
    for source, target in zip(batch.tokens.ids, batch.targets["seq2seq"], strict=True):
        assert source[-1] == target[-1] == END
        spans = np.split(target[:-1], np.flatnonzero(target >= 1000))[1:]
        assert [span[0] for span in spans] == source[source >= 1000].tolist() == list(range(1000, 1007))
        text = np.concatenate([spans[index - 1000][1:] if index >= 1000 else [index] for index in source[:-1]])
        assert (np.diff(text) % 900 == 1).all()
        assert (len(text), sum(len(span) - 1 for span in spans)) == (74, 18)
        assert min(map(len, spans)) > 1
        layouts.add(tuple(np.flatnonzero(source >= 1000)))
    assert len(layouts) == 40


def test_reconstruction_replaces_a_share_of_the_rows_sources_by_their_noisy_targets():
    pairs = [([9, *range(20, 32), 3], [*range(50, 60), 3]), ([9, 20, 21, 3], [*range(70, 80), 3])]
    rows = PairRows(lambda _: pairs, 1, (18, 22), 0, (0,), Reconstruction(0.25, [9], Frame((), (3,), (3,))))
    batch = rows(np.arange(400))
    assert (batch.targets["seq2seq"] == [*pairs[0][1], *pairs[1][1]]).all()
    changed = [ids for ids in batch.tokens.ids.tolist() if ids != [*pairs[0][0], *pairs[1][0]]]
    assert 70 < len(changed) == len(set(map(tuple, changed))) < 130
    for ids in changed:
        assert [ids[0], *ids[8:10], *ids[12:14]] == [9, 3, 9, 3, 0]
        assert len(set(ids[1:8]) & set(range(50, 60))) == 7
        assert len(set(ids[10:12]) & set(range(70, 80))) == 2  # no longer than the source was
        assert all(first - later <= 3 for first, later in itertools.combinations(ids[1:8], 2))
    np.testing.assert_array_equal(rows(np.arange(200, 400)).tokens.ids, batch.tokens.ids[200:])
