"""Find the fenced blocks of the README and the manual, and the jbert commands in them."""

import re
import shlex
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [path for path in (ROOT / "README.md", ROOT / "CONTRIBUTING.md") if path.exists()]
PAGES += sorted((ROOT / "docs").glob("*.md"))

_FENCED = re.compile(r"^ *(```+|~~~+) *(.*)\n((?:.*\n)*?) *\1 *$", re.MULTILINE)
_MARK = re.compile(r"<!-- (needs|tested in): (.+) -->")
_COMMAND = re.compile(r"(?:^|[\s/\"(])(?:jbert +(?=[a-z-])|jbert\.(?=train\b))(.*)")


class Block(NamedTuple):
    """A fenced block, with what the comment on the line before it says."""

    place: str
    language: str
    code: str
    needs: str | None
    tested_in: str | None

    @property
    def is_run(self):
        return self.language in ("sh", "python") and not (self.needs or self.tested_in)


def blocks_of(page):
    text, blocks = page.read_text(), []
    for fenced in _FENCED.finditer(text):
        before = text[: fenced.start()]
        mark = _MARK.fullmatch(before.rstrip().rpartition("\n")[2].strip())
        marks = {mark[1]: mark[2]} if mark else {}
        line = before.count("\n") + 1
        code = textwrap.dedent(fenced[3])
        blocks.append(Block(f"{page.name}, line {line}", fenced[2], code, marks.get("needs"), marks.get("tested in")))
    return blocks


def jbert_commands(script):
    """Yield the arguments of each jbert command in a shell script, without running anything."""
    for line in script.replace("\\\n", " ").splitlines():
        if command := _COMMAND.search(re.sub(r"(^|\s)#.*", "", line)):
            arguments = re.split(r" (?:&&|\|\||[|&;<>])", command[1])[0]
            is_quoted = arguments.count('"') % 2  # the whole command is an argument of another, such as ssh
            yield shlex.split(arguments.removesuffix('"') if is_quoted else arguments)
