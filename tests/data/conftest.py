import json

import pytest

from jbert.config import FieldConfig
from jbert.data.sources.find import find_files


@pytest.fixture
def read(tmp_path):
    """Save text, bytes or JSON Lines records under a name, and read them."""

    def save_and_read(reader, name, content, labelled=True, **settings):
        if isinstance(content, list):
            content = "".join(f"{json.dumps(record)}\n" for record in content)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(reader(find_files([str(tmp_path / name)]), FieldConfig(**settings), labelled))

    return save_and_read
