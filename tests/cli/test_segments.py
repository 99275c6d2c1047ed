"""Candidates, references and ratings line up as their files mean them to."""

import json

import pytest
import sacrebleu

from tests.support.helpers import jbert, refusal, write_files

TEXTS = [f"the {word} was seen near the old mill today" for word in ("cat", "dog", "hen", "fox")]


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(**files):
        write_files(tmp_path, dict(files.values()))
        return ["score", "--metric=bleu", "--json", *(f"--{flag}={name}" for flag, (name, _) in files.items())]

    return write


def table(name, order, first=0):
    return f"id,{name}\n" + "".join(f"{n + first},{TEXTS[n]}\n" for n in order)


def test_rows_are_matched_by_id(command):
    flags = command(
        candidates=("c.csv", table("candidate", range(4))), references=("r.csv", table("ref", [2, 0, 3, 1]))
    )
    assert json.loads(jbert(*flags).out)["bleu"] == pytest.approx(1)
    assert json.loads(jbert(*flags, "--id-field=none").out)["bleu"] < 0.9


def test_a_repeated_id_is_several_references(command):
    references = table("reference", [2, 0, 3, 1]) + "1,something else\n"
    flags = command(candidates=("c.csv", table("candidate", range(4))), references=("r.csv", references))
    assert json.loads(jbert(*flags).out)["bleu"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"references": ("r.csv", table("reference", range(4), first=1))}, "c.csv has the id `0` and r.csv does not"),
        ({"candidates": ("c.csv", table("candidate", [0, 1, 2, 2]))}, "has the id `2` more than once"),
        ({"human": ("h.txt", "1\n2\n3\n4\n")}, "h.txt has none to match it by"),
    ],
)
def test_ids_that_do_not_line_up_are_refused(command, files, message):
    usual = {"candidates": ("c.csv", table("candidate", range(4))), "references": ("r.csv", table("ref", [2, 0, 3, 1]))}
    flags = command(**usual | files)
    assert message in refusal(*flags)
    assert jbert(*flags, "--id-field=none").status == 0


@pytest.mark.parametrize(
    "lines",
    [
        [TEXTS[0], TEXTS[1].replace(" near", "\rnear"), "the hen\x0cwas\u2028seen", TEXTS[0]],
        [json.dumps({"text": text, "intent": "tell"}) for text in TEXTS],
    ],
)
def test_a_line_is_scored_whole_as_sacrebleu_scores_it(command, lines):
    flags = command(candidates=("c.txt", "\n".join(lines) + "\n"), references=("r.txt", "\r\n".join(TEXTS)))
    report = json.loads(jbert(*flags).out)
    assert (report["segments"], report["bleu"]) == (4, pytest.approx(sacrebleu.corpus_bleu(lines, [TEXTS]).score / 100))


def test_totals_are_left_out_and_thousands_are_not_guessed(command):
    rows = "".join(f'{text},{TEXTS[0]},"{n + 1},200"\n' for n, text in enumerate(TEXTS))
    file = ("a.csv", f'candidate,reference,human\n{rows}Total,,"10,800"\n')
    flags = command(candidates=file, references=file, human=file)
    assert "line 2: `1,200` could be 1200 or 1.2" in refusal(*flags)
    outcome = jbert(*flags, "--decimal=point")
    assert json.loads(outcome.out)["segments"] == 4
    assert "line 6 looks like a row of totals" in outcome.err
