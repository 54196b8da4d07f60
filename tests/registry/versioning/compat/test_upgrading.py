"""What `compat` tells an older plugin of the versions after its own."""

from nnplug import API_VERSION
from nnplug.versioning.catalogue import Catalogue
from nnplug.versioning.compat.upgrading import OFFERS
from nnplug.versioning.snapshot import Role
from support.cli import nnplug
from support.contracts.plugins import project, verdict

RULES = "[spec.Supports(layer) for layer in (spec.BatchMatMul, spec.FullyConnected, spec.Pad)]"


def offered(*arguments):
    return [note["symbol"] for note in verdict(*arguments)["notes"]]


def test_an_older_plugin_is_told_only_what_bears_on_its_rules(tmp_path):
    root = project(tmp_path, RULES)
    assert offered(root) == ["Attention", "BlockQuantizedFullyConnected"]
    shown = nnplug("compat", root)
    assert shown.status == 0 and shown.stdout.count('declare "nnplug.api.1.1"') == 1
    assert offered(project(tmp_path, "spec.Supports(spec.Pad)", name="Other")) == []


def test_nothing_is_offered_that_the_plugin_has_or_the_host_lacks(tmp_path):
    assert offered(project(tmp_path, RULES), "--api", "1.0") == []
    assert offered(project(tmp_path, RULES, "1.1", name="Newer")) == []
    assert offered(project(tmp_path, RULES, name="Both", others=[("1.1", RULES)])) == []


def test_a_plugin_with_an_error_is_told_only_that(tmp_path):
    assert offered(project(tmp_path, f"{RULES}\nspec.Nothing")) == []


def test_the_offers_name_what_exists_and_cover_every_newer_layer():
    symbols = Catalogue.shipped().contract(API_VERSION).symbols
    for offer in OFFERS:
        (since,) = {symbols[path].since for path in offer.symbols}
        assert all(symbols[path].since < since for path in offer.prompts)
    layers = {path for path, s in symbols.items() if s.role is Role.LAYER and s.since.minor}
    assert layers <= {path for offer in OFFERS for path in offer.symbols}
