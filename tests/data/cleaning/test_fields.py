import datetime
import json

import pyarrow
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet
import pytest

from tests.support.crawls import ARTICLE
from tests.support.helpers import succeeds

ROW = {"url": "http://8.8.8.8/a", "licence": "CC0", "source": "a paper", "date": datetime.date(2020, 1, 2)}
WRITERS = {
    "parquet": pyarrow.parquet.write_table,
    "arrow": pyarrow.feather.write_feather,
    "csv": pyarrow.csv.write_csv,
    "jsonl": lambda table, path: path.write_text(json.dumps(table.to_pylist()[0], default=str)),
}


def cleaned(folder, suffix, row, *flags):
    WRITERS[suffix](pyarrow.Table.from_pylist([row]), folder / f"a.{suffix}")
    succeeds("clean", f"--input={folder / f'a.{suffix}'}", f"--output={folder / 'out'}", *flags)
    return json.loads((folder / "out/part-000000.jsonl").read_bytes())


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_records_other_fields_pass_through(tmp_path, suffix):
    row = ROW | {"text": ARTICLE}
    assert cleaned(tmp_path, suffix, row) == row | {"date": "2020-01-02", "language": "en"}


def test_other_fields_become_json_and_are_masked_too(tmp_path):
    row = {"body": ARTICLE, "text": "A title", "score": float("nan"), "icon": b"\xff", "by": {"to": ["a@b.org"]}}
    assert cleaned(tmp_path, "parquet", row | {"url": ROW["url"]}, "--text-field=body", "--mask-addresses") == {
        "text": ARTICLE,
        "input_text": "A title",
        "source": "a.parquet",
        "language": "en",
        "url": ROW["url"],
        "score": None,
        "icon": "/w==",
        "by": {"to": ["email@example.com"]},
    }
