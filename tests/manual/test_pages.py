"""Every page agrees with the code. `make docs` checks the links between pages, and ruff parses their Python."""

import json
import re
import shlex
import tomllib

import jsonschema
import pytest

import perdure
from manual import generated
from manual.blocks import DOCS, PAGES, ROOT, blocks
from perdure.cli.app import repeat_flags

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.fixture(scope="module")
def commands():
    return generated.commands()


def test_the_generated_pages_are_current_and_whole():
    assert sorted(name for names in generated.API.values() for name in names) == sorted(perdure.__all__)
    for path, text in generated.pages().items():
        assert path.read_text() == text, "run make docs"
        assert re.findall(r"^.*(?:\|  \|$|\n\n\n)", text, re.MULTILINE) == [], "these lack a help text or a docstring"


def test_the_site_and_the_contents_have_every_page():
    pages = {str(page.relative_to(DOCS)) for page in PAGES[1:]}
    assert set(re.findall(r'"(\S+\.md)"', (ROOT / "zensical.toml").read_text())) == pages
    assert set(re.findall(r"\((\S+\.md)\)", (DOCS / "index.md").read_text())) == pages - {"index.md"}
    links = re.findall(r"\]\((?!http)([^)#]+)", (ROOT / "README.md").read_text())
    assert [link for link in links if not (ROOT / link).exists()] == []


@each_page
def test_its_examples_use_keys_commands_flags_and_names_that_exist(page, commands):
    schema = json.loads((ROOT / "campaign.schema.json").read_text())
    for language, text in blocks(page.read_text()):
        assert language
        if language == "toml":
            errors = jsonschema.Draft202012Validator(schema).iter_errors(tomllib.loads(text))
            assert [error.message for error in errors if error.validator != "required"] == []
        elif language == "python":
            assert set(re.findall(r"\bperdure\.(\w+)", text)) <= {*perdure.__all__, "recipes"}
        elif language in ("sh", "console"):
            for line in re.findall(r"^(?:\$ )?perdure (\w.*)", text.replace("\\\n", " "), re.MULTILINE):
                name, *arguments = repeat_flags(shlex.split(line, comments=True))
                command = commands[name]
                command = command.commands[arguments.pop(0)] if hasattr(command, "commands") else command
                ours = arguments[: arguments.index("--")] if "--" in arguments else arguments
                flags = {word.partition("=")[0] for word in ours if word.startswith("--")}
                assert flags <= {flag for each in command.params for flag in each.opts + each.secondary_opts}, line
