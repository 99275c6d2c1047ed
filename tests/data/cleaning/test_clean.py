import json
import random
import zipfile

import pytest

from jbert.data.cleaning import clean, stages
from jbert.data.corpus import workers
from tests.support.crawls import ARTICLE, MAIN_TEXT, PAGE, distinct_texts, json_lines, response, visible_files
from tests.support.helpers import jbert, read, refusal, succeeds, write_files

TEXTS = distinct_texts(30)
# Written for these tests.
SWAHILI = "Wakulima wa kijiji chetu walipanda mahindi mengi mwaka huu kwa sababu mvua ilinyesha mapema kuliko kawaida."
CHINESE = "今年春天雨水来得很早，所以村里的农民比往年多种了许多玉米，大家都希望秋天能有一个好收成。"
THAI = "ปีนี้ฝนตกเร็วกว่าปกติ ชาวนาในหมู่บ้านของเราจึงปลูกข้าวโพดมากกว่าปีที่แล้วและหวังว่าจะได้ผลผลิตที่ดี"
VAI = " ".join("".join(map(chr, range(0xA500 + 3 * n, 0xA503 + 3 * n))) for n in range(20))


def cleaned(folder, texts, *flags):
    """The report, and the texts that are kept by their number."""
    write_files(folder, {"in.jsonl": json_lines(texts)})
    outcome = succeeds("clean", f"--input={folder / 'in.jsonl'}", f"--output={folder / 'out'}", "--json", *flags)
    records = [json.loads(line) for path in (folder / "out").glob("*.jsonl") for line in path.read_bytes().splitlines()]
    return json.loads(outcome.out), {int(record["url"]): record["text"] for record in records}


def test_each_rule_drops_its_own_and_the_report_adds_up(tmp_path):
    bad = {
        "too_short": "Page not found.",
        "garbled": TEXTS[20].replace("a", "\ufffd"),
        "few_letters": " ".join(f"{number}.{number * 7}" for number in range(90)),
        "repeated_lines": "\n".join([TEXTS[21][:99] + "."] * 2 + [TEXTS[22][:99] + "."]),
        "repeated_words": f"{TEXTS[23][:300]} {'便宜' * 60}",
        "cut_lines": "\n".join(f"{text[:90]} […]" for text in TEXTS[24:29]),
        "near_duplicate": f"{TEXTS[0].upper()} 2026",
    }
    menu, footer = "Home\nSport\n天气\nContact us\n", "\nWe use cookies to give you a better visit."
    texts = [menu + TEXTS[0], *(f"A title {n}\n{text}{footer}" for n, text in enumerate(TEXTS[1:6])), *bad.values()]
    report, kept = cleaned(tmp_path, texts)
    assert kept == {0: TEXTS[0]} | {n + 1: f"A title {n}\n{text}" for n, text in enumerate(TEXTS[1:6])}
    counts = {rule: dropped["documents"] for rule, dropped in report["dropped"].items()}
    assert counts == dict.fromkeys(bad, 1) | {"menus": 1, "common_lines": 5}
    assert (report["documents"], report["kept_characters"]) == (len(texts), sum(map(len, kept.values())))
    assert report["characters"] == pytest.approx(sum(map(len, texts)), abs=1)
    sections = (tmp_path / "out" / "clean-samples.txt").read_text().split("======== ")[1:]
    samples = {section.partition(":")[0]: section for section in sections}
    assert all(text[:40] in samples[rule] for rule, text in bad.items())
    assert "repeats 0: " in samples["near_duplicate"]
    assert sorted(read(tmp_path / "out")[0]) == sorted(kept.values())


def test_a_rule_can_be_switched_off(tmp_path):
    assert len(cleaned(tmp_path, ["Too short.", "Too short!"], "--without=too_short,near_duplicate")[1]) == 2


def test_texts_that_differ_only_in_a_date_become_one(tmp_path):
    texts = [f"{TEXTS[0][:400]} on {day} May {year} {TEXTS[0][400:]}" for day in range(1, 31) for year in range(10)]
    assert list(cleaned(tmp_path, texts)[1]) == [0]


@pytest.mark.parametrize(
    ("codes", "expected"), [("sw", [1]), ("swh,eng", [0, 1]), ("cmn_Hans", [2]), ("tha", [3]), ("vai", [4])]
)
def test_a_language_is_kept_by_any_of_its_codes(tmp_path, codes, expected):
    assert sorted(cleaned(tmp_path, [ARTICLE, SWAHILI, CHINESE, THAI, VAI], f"--language={codes}")[1]) == expected


QUESTION = "Which of the farmers' crops grew best there last year?"
BENCHMARKS = {
    "test.conll": "".join(f"{word} O\n" for word in QUESTION.replace("?", " ?").split()) + "\nA O\n\n",
    "tabs.txt": "".join(f"{word}\tO\n" for word in QUESTION.split()) + "\nA\tO\n\n",
    "test.tsv": f"index\tquestion\tlabel\n0\t{QUESTION}\tyes\n",
    "test.csv": f'label,question\nyes,"{QUESTION}"\n',
    "squad.json": json.dumps({"data": [{"paragraphs": [{"context": "No.", "qas": [{"question": QUESTION}]}]}]}),
    "tokens.jsonl": json.dumps({"tokens": QUESTION.split(), "tags": [0] * 10}),
    "plain.txt": f"Another line.\n{QUESTION}\n",
}


@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_document_that_quotes_a_benchmark_is_dropped(tmp_path, name):
    write_files(tmp_path, {name: BENCHMARKS[name]})
    seven = " ".join(QUESTION.split()[:7])
    texts = [f"{TEXTS[0]} “{QUESTION.upper()}” {TEXTS[1]}", f"{TEXTS[2]} {seven} {TEXTS[3]}"]
    assert list(cleaned(tmp_path, texts, f"--exclude={tmp_path / name}")[1]) == [1]


def test_a_quotation_is_found_without_spaces_and_when_it_is_short(tmp_path):
    write_files(tmp_path, {"test.txt": f"{CHINESE[11:33]}\n{THAI[22:70]}\nYes , he said , it rained .\n"})
    texts = [CHINESE, THAI, f"{TEXTS[0]} Yes, he said, it rained.", TEXTS[1], CHINESE[:20] + CHINESE[30:]]
    assert sorted(cleaned(tmp_path, texts, f"--exclude={tmp_path / 'test.txt'}")[1]) == [3, 4]


def test_addresses_are_masked_in_the_text_and_in_the_samples(tmp_path):
    given = "Write to a.b+c@mail.example.org or 写信x@example.cn吧, from 8.8.4.4. Or 2606:4700::1111,"
    same = "at 12:30:45 on 10.0.0.1 v1.2.3.4.5"
    report, kept = cleaned(tmp_path, [f"{TEXTS[0]} {given} {same}", "Ask me@example.net"], "--mask-addresses")
    wanted = "Write to email@example.com or 写信email@example.com吧, from 192.0.2.1. Or 2001:db8::1,"
    assert (kept, report["masked"]) == ({0: f"{TEXTS[0]} {wanted} {same}"}, {"email": 2, "ip": 2})
    assert "example.net" not in (tmp_path / "out" / "clean-samples.txt").read_text()


@pytest.fixture
def command(tmp_path, monkeypatch):
    """On six shards, which have copies of each other's documents."""
    monkeypatch.setattr(clean, "GROUP_BYTES", 1)
    files = {f"in/{n}.jsonl": json_lines(random.Random(n).sample(TEXTS, 9)) for n in range(4)}
    write_files(tmp_path, files | {"in/crawl.warc": response(PAGE.format("utf-8").encode())})
    with zipfile.ZipFile(tmp_path / "in" / "more.zip", "w") as archive:
        archive.writestr("a.txt", SWAHILI)
    return ["clean", f"--input={tmp_path / 'in'}"]


def test_processes_and_a_bucket_do_not_change_a_byte(command, tmp_path, monkeypatch, bucket):
    printed = succeeds(*command, f"--output={tmp_path / 'alone'}", "--workers=1").out
    assert "near_duplicate" in printed
    assert {MAIN_TEXT, SWAHILI} < set(read(tmp_path / "alone")[0])
    succeeds(*command, f"--output={bucket}")
    monkeypatch.setattr(workers, "SMALLEST_FOR_PROCESSES", 0)
    succeeds(*command, f"--output={tmp_path / 'two'}", "--workers=2")
    assert visible_files(tmp_path / "alone") == visible_files(tmp_path / "two") == visible_files(bucket)


def test_a_stopped_cleaning_is_not_read_and_goes_on_with_its_unfinished_shards(command, tmp_path, monkeypatch):
    succeeds(*command, f"--output={tmp_path / 'whole'}")
    command += [f"--output={tmp_path / 'in' / 'out'}", "--workers=1"]
    write_files(tmp_path, {"in/z.jsonl": '{"text": null}'})
    assert "z.jsonl, line 1" in refusal(*command)
    assert "is unfinished" in refusal("vocab", f"--input={tmp_path / 'in' / 'out'}", f"--output={tmp_path / 'vocab'}")
    (tmp_path / "in" / "z.jsonl").unlink()
    filtered, filter_shard = [], stages.filter_shard
    monkeypatch.setattr(stages, "filter_shard", lambda *given: filtered.append(given[-1]) or filter_shard(*given))
    succeeds(*command)
    assert all(not shard.is_portable for shard in filtered)  # the archive, whose turn comes last
    assert visible_files(tmp_path / "in" / "out") == visible_files(tmp_path / "whole")
    assert jbert(*command).status == 0
    assert "with other flags" in refusal(*command, "--min-words=3")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--language=english", "is not a language's code"),
        ("--language=aii", "--language=aii-Latn or aii-Syrc"),
        ("--language=ko", "most of their text by the rule `language`"),
        ("--without=spam", "There is no rule spam"),
        ("--exclude=missing.txt", "No file matches"),
        ("--cluster=nowhere", "Cannot join a Ray cluster"),
    ],
)
def test_a_mistake_is_named(command, tmp_path, flag, message):
    assert message in refusal(*command, f"--output={tmp_path / 'out'}", flag)


def test_a_folder_of_other_things_is_left_alone(command, tmp_path):
    write_files(tmp_path, {"out/part-000000.jsonl": "mine"})
    assert "is not empty" in refusal(*command, f"--output={tmp_path / 'out'}")
