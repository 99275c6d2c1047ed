"""Rules for the source that ruff does not check."""

import ast
from pathlib import Path

import jbert


def test_every_public_class_says_what_it_is_for():
    classes = [
        (path.name, node)
        for path in Path(jbert.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    ]
    assert len(classes) > 100
    assert [(name, node.name) for name, node in classes if not ast.get_docstring(node)] == []
