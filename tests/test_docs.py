"""Every example in the manual runs, or says why it cannot. `support.pages` lists the marks."""

import re
import runpy
import shlex
import textwrap

import click
import pytest

import nnplug_spec
from support.models import model_path
from support.pages import DOCS, PAGES, ROOT, blocks, inline_code
from support.reader import Reader, command_lines, find_command, parse, shows

CODE = ("python", "sh")
DATA = ("text", "toml", "json")
MOST_EXCUSES = 4
# `check` tries hundreds of cases.
SLOW = re.compile(r"nnplug check|\bcheck\(|^def test_", re.MULTILINE)


def name(page):
    return page.relative_to(ROOT).as_posix()


def runnable(block):
    return block.language in CODE and not block.excuse and not block.quoted_file


def pages_with_examples():
    for page in PAGES:
        if code := "".join(block.code for block in blocks(page) if runnable(block)):
            yield pytest.param(
                page, id=name(page), marks=[pytest.mark.slow] * bool(SLOW.search(code))
            )


@pytest.fixture
def reader(tmp_path, monkeypatch):
    reader = Reader(tmp_path, monkeypatch)
    yield reader
    reader.forget()


def work_through(page, reader, folder):
    code = "".join(block.code for block in blocks(page) if runnable(block))
    reader.assume_backends(code)
    reader.assume_exports(code)
    printed, skipped = None, None
    for block in blocks(page):
        if block.is_output and printed is not None:
            assert shows(printed, block.code), f"{block} is not what was printed:\n{printed}"
        elif block.language in CODE:
            printed = None
            try:
                for model in (model for model in block.needs if not (folder / model).exists()):
                    (folder / model).symlink_to(model_path(model))
            except pytest.skip.Exception as skip:
                skipped = skip  # The page's other blocks run all the same.
            else:
                printed = reader.run(block) if runnable(block) else None
    assert reader.undefined_names() == []
    if skipped:
        raise skipped


@pytest.mark.parametrize("page", list(pages_with_examples()))
def test_a_page_s_examples_run_in_order(page, reader, tmp_path):
    work_through(page, reader, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_no_block_escapes_by_its_language_or_by_a_mistyped_mark(page):
    found = blocks(page)
    assert len(re.findall(r"^[ >]*(?:```|~~~)", page.read_text("utf-8"), re.M)) == 2 * len(found)
    for before, block in zip([None, *found], found, strict=False):
        assert block.language in CODE + DATA, f"{block}: use one of {CODE + DATA}"
        if block.is_output:
            assert block.language == "text" and before and runnable(before), f"{block}: of what?"
        elif block.mark:
            assert block.excuse or block.needs or block.status, f"{block}: unknown mark"


def test_very_few_blocks_are_excused():
    excused = [str(block) for page in PAGES for block in blocks(page) if block.excuse]
    assert len(excused) <= MOST_EXCUSES, excused


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_blocks_that_may_not_run_are_still_parsed(page):
    for block in (block for block in blocks(page) if block.excuse or block.needs):
        if block.language == "python":
            compile(block.code, str(block), "exec")
        else:
            for line in command_lines(block.code):
                parse(line)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_a_quotation_is_in_the_file_that_it_names(page):
    for block in (block for block in blocks(page) if block.quoted_file):
        paths = [root / block.quoted_file for root in (ROOT, *(ROOT / "plugins").iterdir())]
        source = "".join(path.read_text("utf-8") for path in paths if path.is_file())
        code = block.code.partition("\n")[2]
        assert any(textwrap.indent(code, "    " * depth) in source for depth in range(4)), str(
            block
        )


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_the_commands_and_flags_named_in_prose_exist(page):
    for span in (span for span in inline_code(page) if span.startswith("nnplug ")):
        command, words = find_command(shlex.split(span))
        flags = {flag for parameter in command.params for flag in parameter.opts} | {"--help"}
        assert set(re.findall(r"(?<![\w-])--[a-z-]+", " ".join(words))) <= flags, span


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("```sh\nnnplug run absent.onnx\nnnplug cache\n```", AssertionError),
        ("```sh\nnnplug cache | grep -q absent\n```", AssertionError),
        ("```sh\npip install ./nnplug\n```", AssertionError),
        ("<!-- exit 1 -->\n```sh\nnnplug --version\n```", AssertionError),
        ("```python\ndef never_called():\n    return undefined\n```", AssertionError),
        ("- A step:\n\n  ```python\n  undefined\n  ```", NameError),
        ("```python\nprint(12)\n```\n<!-- output -->\n```text\n1\n```", AssertionError),
    ],
)
def test_a_wrong_example_is_caught(reader, tmp_path, text, fault):
    (page := tmp_path / "page.md").write_text(text)
    with pytest.raises(fault):
        work_through(page, reader, tmp_path)


@pytest.mark.parametrize("line", ["nnplug rum m", "nnplug run m --fast", "nnplug api diff 1.0"])
def test_a_wrong_command_is_caught_without_being_run(line):
    with pytest.raises(click.UsageError):
        parse(line)


def test_the_operator_table_is_what_the_code_says():
    generator = runpy.run_path(str(DOCS / "generate.py"))
    assert generator["PAGE"].read_text() == generator["page"](), "run python docs/generate.py"


def test_the_reference_tables_are_what_the_code_says():
    index = runpy.run_path(str(DOCS / "reference_index.py"))
    for page in index["PAGES"]:
        assert page.read_text("utf-8") == index["indexed"](page), "run python docs/generate.py"


def test_every_name_of_the_contract_is_in_the_reference():
    index = runpy.run_path(str(DOCS / "reference_index.py"))
    documented = {name for page in index["PAGES"] for name in index["documented"](page)}
    assert {f"nnplug_spec.{name}" for name in nnplug_spec.__all__} <= documented


def test_the_readmes_backend_is_the_example_that_the_install_test_installs():
    code = (DOCS / "examples" / "pointwise" / "pointwise.py").read_text()
    assert len(code.splitlines()) <= 25
    assert code in [block.code for block in blocks(ROOT / "README.md")]
