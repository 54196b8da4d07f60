"""The verdict for each version is what a real host of that version does with the plugin."""

import pytest

from nnplug import API_VERSION
from nnplug.versioning.catalogue import Catalogue
from nnplug_spec import BackendVersion
from support.contracts.hosts import RELEASES, host_of, install
from support.contracts.plugins import verdict
from support.contracts.strangers import STRANGERS
from support.contracts.variants import ADDITIONS, MISTAKES, STYLES, TWO_VERSIONS


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Each plugin's wheel or project, and the folder that it is installed in."""
    folder = tmp_path_factory.mktemp("corpus")
    variants = MISTAKES | STYLES | ADDITIONS | TWO_VERSIONS
    targets = {name: variant.write(folder, name) for name, variant in variants.items()}
    for name, stranger in STRANGERS.items():
        targets[f"right {name}"] = stranger.write(folder / "right", faulty=False)
        if not stranger.words.endswith("but"):  # compat says that it cannot see that fault.
            targets[f"wrong {name}"] = stranger.write(folder / "wrong", faulty=True)
    return {name: (target, install(target)) for name, target in targets.items()}


@pytest.mark.slow
@pytest.mark.parametrize("api", [*RELEASES, API_VERSION.dotted])
def test_each_verdict_is_what_that_host_does(api, corpus, tmp_path):
    version, results = host_of(api, tmp_path).attempt(site for _, site in corpus.values())
    assert version == api
    outcomes, differences = dict(zip(corpus, results, strict=True)), []
    for name, outcome in outcomes.items():
        plugin = verdict(corpus[name][0], "--api", api)
        warned = any(problem["kind"] == "newer-layer" for problem in plugin["problems"])
        said = plugin["compatible"], warned
        if said != (outcome["failure"] is None, not all(outcome["given"].values())):
            differences.append(f"{name}: {outcome}, but compat says {plugin['problems']}")
    assert not differences, "\n".join(differences)
    assert [name for name in MISTAKES if not outcomes[name]["failure"]] == []
    assert [name for name in STYLES if outcomes[name]["failure"]] == []
    if api != "1.0":
        assert [name for name in ADDITIONS if outcomes[name]["failure"]] == []


def test_the_corpus_uses_each_addition():
    catalogue = Catalogue.shipped()
    old, new = (catalogue.contract(BackendVersion(1, minor)).symbols for minor in (0, 1))
    added = {
        path
        for path, symbol in new.items()
        if path not in old or symbol.parameters != old[path].parameters
        if "." not in path or path.partition(".")[0] in old
    }
    # These come with their fields, or are inherited from the interface.
    added -= {"BackendCapabilities.__init__", "Option.__init__"}
    added = {path.replace("HostTensorHandleFactory", "ITensorHandleFactory") for path in added}
    assert added == {name.rpartition("-")[0] for name in ADDITIONS}
