"""Writing, reading and comparing snapshots."""

import json
import re

import numpy as np
import pytest

from nnplug import API_VERSION
from nnplug.versioning.catalogue import Catalogue
from nnplug.versioning.dump import dump, spell
from nnplug.versioning.snapshot import Snapshot
from support.cli import nnplug, refusal
from support.contracts import future, snapshot, version


def test_no_layer_has_a_field_named_like_a_keyword_of_a_rule():
    contract = dump()
    keywords = {p.name for p in contract.symbols["Supports.__init__"].parameters if p.takes_keyword}
    layers = [name for name in contract.members("") if contract.role(name) == "layer"]
    fields = {n for name in layers for n, s in contract.members(name).items() if s.kind == "field"}
    assert "stride" in fields and not fields & keywords


def test_a_dump_reads_back_and_names_no_module(tmp_path):
    text = nnplug("api", "dump").stdout
    (tmp_path / "api.json").write_text(text)
    assert Snapshot.read(tmp_path / "api.json") == dump()
    assert not re.search(r"nnplug_spec|\b(numpy|np|typing|attrs?|abc)\.\w| at 0x", text)


def test_each_symbol_and_parameter_keeps_the_version_in_which_it_arrived():
    latest = Snapshot.read(snapshot(version(2)))
    paths = ("Activation", "Activation.gain", "DataType.COMPLEX64")
    assert [latest.symbols[p].since.dotted for p in paths] == ["1.0", version(1), version(2)]
    assert latest.as_of(API_VERSION).symbols.keys() == dump().symbols.keys()
    assert (
        latest.as_of(API_VERSION).symbols["Activation.__init__"]
        == (dump().symbols["Activation.__init__"])
    )
    assert len(Catalogue.shipped(future()[1].snapshots).versions) == API_VERSION.minor + 4


def test_diff_takes_versions_and_files_and_judges_both_sides():
    assert nnplug("api", "diff", "current", "current", "--json").json["required_bump"] == "none"
    minor = nnplug("api", "diff", version(), snapshot(version(1)), "--json")
    assert (minor.status, minor.json["required_bump"]) == (0, "minor")
    major = nnplug("api", "diff", snapshot(version(2)), snapshot("2.0"), "--json").json
    assert [(c["symbol"], c["implementer"], c["caller"]) for c in major["changes"]] == [
        ("Graph.is_output", "none", "major"),
        ("IWorkload.cancel", "major", "minor"),
    ]


def test_diff_fails_where_the_version_moved_too_little():
    result = nnplug("api", "diff", snapshot(version(1)), snapshot(version()))
    assert result.status == 1
    assert "Required bump: major" in result.stdout


def test_a_dump_opens_however_it_was_saved(tmp_path):
    """PowerShell's `>` writes UTF-16, and `--json` adds a key."""
    text = nnplug("api", "dump", "--json").stdout
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (tmp_path / "api.json").write_text(text, encoding, newline="\r\n")
        assert Snapshot.read(tmp_path / "api.json") == dump()


def test_numpy_values_are_spelt_by_what_they_hold():
    assert (spell(np.float32(0.5)), spell(np.array([1, 2]))) == ("0.5", "[1, 2]")


def holding(**symbol):
    return json.dumps({"format": 1, "version": "1.0", "symbols": {"X": symbol}})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("nonsense", "not an API snapshot"),
        ("[]", '"format" is missing'),
        ('{"format": 2}', "has format 2, and this nnplug reads up to 1. Upgrade nnplug"),
        ('{"format": true}', '"format" cannot be true'),
        ('{"format": 1, "version": "1.0"}', '"symbols" is missing'),
        ('{"format": 1, "version": "1.0", "symbols": {}}', "no symbols"),
        (holding(kind="class", since="1.0"), 'in X, a "role"'),
        (holding(kind="trait", since="1.0"), "'trait' is not a valid Kind"),
        (holding(kind="alias", since="one"), '"one" is not an API version'),
        (holding(kind="method", since="1.0", required="no"), '"required" cannot be "no"'),
        (holding(kind="method", since="1.0", pure=True), '"pure" is not a key of format 1'),
        (holding(kind="method", since="1.0", parameters=[{}]), '"name" is missing'),
        (holding().replace('"X"', '"X": {}, "X"'), '"X" twice'),
    ],
)
def test_a_bad_snapshot_is_refused_with_the_cause(content, cause, tmp_path):
    (tmp_path / "bad.json").write_text(content)
    assert cause in refusal("api", "diff", "1.0", tmp_path / "bad.json")


def test_an_unknown_version_is_refused_with_the_known_ones():
    assert "Give a version (1.0" in refusal("api", "diff", "1.0", "1.99")
