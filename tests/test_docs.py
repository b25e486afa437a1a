"""The docs' commands are accepted by the product's own parsers, and their links have a target."""

import re
import shlex
import sys

import pytest
import tyro
from helpers import ROOT, find_code_blocks

from edge_of_reach import __main__ as command_line

PAGES = {path: path.read_text("utf-8") for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
PROGRAM = r"(?:edge-of-reach |python (?:algorithms|benchmarks)/)"


class Parsed(BaseException):
    pass


def find_commands():
    text = "\n".join(PAGES.values()).replace("\\\n", " ")
    scripts = "".join(find_code_blocks(text, "sh"))
    commands = re.findall(rf"^({PROGRAM}.*)", scripts, re.M) + re.findall(rf"`({PROGRAM}[^`…]*)`", text)
    return sorted({re.sub(r"^python \w+/(\w+)\.py", r"edge-of-reach \1", command) for command in commands})


def test_every_documented_command_parses(monkeypatch):
    parse = tyro.cli

    def parse_and_stop(*args, **kwargs):
        parse(*args, **kwargs)
        raise Parsed

    monkeypatch.setattr(tyro, "cli", parse_and_stop)
    commands = find_commands()
    assert len(commands) > 40
    for command in commands:
        print(command)
        monkeypatch.setattr(sys, "argv", shlex.split(command, comments=True))
        with pytest.raises(Parsed):
            command_line.main()


def get_anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_relative_link_has_a_target():
    for page, text in PAGES.items():
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            assert not anchor or anchor in get_anchors(target), (page.name, name, anchor)
