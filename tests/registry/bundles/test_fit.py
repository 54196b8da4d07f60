"""Each way in which a bundle can fit or not: its verdict, and the run that follows."""

import contextlib
import importlib.metadata
import shutil
import sys
import threading

import numpy as np
import pytest

import nnplug
from support import cli
from support.bundles import Acme, assert_right, edit_manifest, manifest_of, members_of
from support.ort import make_model

pytestmark = pytest.mark.filterwarnings("error::nnplug.BundleWarning")


def verdicts(bundle, *plugins, flags=()):
    folders = [word for plugin in plugins for word in ("--plugin-folder", plugin)]
    result = cli.nnplug("compat", bundle, "--json", *folders, *flags)
    found = {each["id"]: (each["verdict"], each["reason"]) for each in result.json["backends"]}
    assert result.status == any(verdict != "fits" for verdict, _ in found.values())
    return found


@contextlib.contextmanager
def one_warning(match):
    with pytest.warns(nnplug.BundleWarning, match=match) as caught:
        yield
    assert len(caught) == 1


def assert_recompiles(bundle, acme, reason, flags=(), **arguments):
    verdict, told = verdicts(bundle, acme, flags=flags)["Acme"]
    assert verdict == "recompiles" and reason in told
    arguments |= {"trust": True, "plugin_folders": [acme]}
    with pytest.raises(nnplug.PlanningError, match=f"forbidden.*{reason}"):
        nnplug.load(bundle, allow_compile=False, **arguments)
    assert acme.compiled() == 0
    with one_warning(reason), nnplug.load(bundle, **arguments) as network:
        assert_right(network)
        assert acme.compiled() == 1 and "Acme" in network.plan.backends
        assert_right(network, rows=3)


def test_a_bundle_that_fits_compiles_nothing_wherever_the_plugin_lies(bundle, tmp_path, cache):
    elsewhere = Acme.install(tmp_path)
    assert verdicts(bundle, elsewhere).keys() == {"Acme"}
    assert verdicts(bundle, elsewhere)["Acme"][0] == "fits"
    with nnplug.load(
        bundle, trust=True, allow_compile=False, plugin_folders=[elsewhere]
    ) as network:
        assert_right(network)
        assert "Acme" in network.plan.backends
    assert elsewhere.compiled() == 0 and not cache.exists()


def test_without_trust_the_model_is_compiled_afresh(bundle, acme):
    with pytest.raises(nnplug.PlanningError, match="trust=True"):
        nnplug.load(bundle, allow_compile=False, plugin_folders=[acme])
    with one_warning("trust=True"), nnplug.load(bundle, plugin_folders=[acme]) as network:
        assert_right(network)
    assert acme.compiled() == 1
    with pytest.raises(nnplug.Error, match="trust must be"):
        nnplug.load(bundle, trust="no")


def test_another_version_of_the_plugin_recompiles(bundle, tmp_path):
    assert_recompiles(bundle, Acme.install(tmp_path, "1.1"), "was acme 1.0 and is now acme 1.1")


def test_an_edited_plugin_recompiles(bundle, tmp_path):
    edited = Acme.install(tmp_path, edit=lambda text: text.replace("negate", "minus"))
    assert_recompiles(bundle, edited, "the files of acme 1.0 have changed")


def test_a_plugin_that_was_edited_after_its_import_does_not_pass_for_the_edit(make, acme, tmp_path):
    make()
    [module] = acme.folder.glob("*.py")
    module.write_text(module.read_text().replace("negate", "minus"))
    edited = Acme.install(tmp_path, edit=lambda _: module.read_text())
    assert_recompiles(make(), edited, "the files of acme 1.0 have changed")


def test_another_option_recompiles(bundle, acme):
    flags, options = ["--option", "acme.level=3"], {"acme": {"level": 3}}
    assert_recompiles(bundle, acme, "level was 1 and is now 3", flags, options=options)


def test_another_device_recompiles(bundle, acme, monkeypatch):
    monkeypatch.setenv("ACME_DEVICE", "card B")
    assert_recompiles(bundle, acme, 'was "card A" and is now "card B"')


def test_an_option_that_the_plugin_no_longer_takes_is_dropped(make, tmp_path):
    bundle = make(options={"Acme": {"level": 3}})
    later = Acme.install(tmp_path, "2.0", edit=lambda text: text.replace('"level"', '"effort"'))
    assert_recompiles(bundle, later, "is now acme 2.0")


@pytest.mark.parametrize(
    ("state", "reason"),
    [("absent", "not installed"), ("unplugged", "no card is plugged in"), ("broken", "by zero")],
)
def test_a_missing_backend_leaves_its_layers_to_the_others(
    make, tmp_path, monkeypatch, state, reason
):
    bundle = make(backends=["Acme", "CpuRef"], strict=True, pins={"ElementwiseUnary": "Acme"})
    monkeypatch.setenv("ACME_DEVICE", "none")
    prologue = "1 / 0" if state == "broken" else ""
    plugins = [Acme.install(tmp_path, edit=lambda text: prologue + text)] * (state != "absent")
    found = verdicts(bundle, *plugins)
    assert (found["Acme"][0], found["CpuRef"][0]) == ("missing", "fits")
    assert reason in found["Acme"][1]
    with pytest.raises(nnplug.PlanningError, match=reason):
        nnplug.load(bundle, trust=True, allow_compile=False, plugin_folders=plugins)
    with one_warning(reason), nnplug.load(bundle, trust=True, plugin_folders=plugins) as network:
        assert_right(network)
        assert list(network.plan.backends) == ["CpuRef"]


def test_with_no_backend_left_the_default_runs_it_unless_the_caller_is_strict(bundle, monkeypatch):
    monkeypatch.setenv("NNPLUG_BACKENDS", "CpuRef")
    with one_warning("Acme is missing"), nnplug.load(bundle, trust=True) as network:
        assert_right(network)
    with pytest.raises(nnplug.BackendUnavailableError, match="Acme: it is not installed"):
        nnplug.load(bundle, trust=True, strict=True)


def test_a_backend_that_inherits_a_missing_ones_layers_recompiles(make, acme, tmp_path):
    first = Acme.install(tmp_path, id="First", edit=lambda text: text.replace("NEG", "NEG, rank=1"))
    text = "(float[4] a, float[2, 3] b) => (float[4] c, float[2, 3] d) { c = Neg(a) d = Neg(b) }"
    source = make_model(text).SerializeToString()
    bundle = make(source, ["First", "Acme"], plugin_folders=[first, acme])
    assert verdicts(bundle, first, acme)["Acme"][0] == "fits"
    assert verdicts(bundle, acme)["Acme"] == ("recompiles", "it is offered the layers of First")
    with one_warning("First is missing"):
        network = nnplug.load(bundle, trust=True, plugin_folders=[acme])
    results = network.run({"a": np.ones(4, np.float32), "b": np.ones((2, 3), np.float32)})
    assert all((result == -1).all() for result in results.values())
    assert acme.compiled() == 1  # Its own part still serves.


def test_another_release_uses_the_parts_that_it_still_asks_for(bundle, acme):
    edit_manifest(bundle, lambda manifest: manifest.update(nnplug="0.9", later_key=1))
    assert importlib.metadata.version("nnplug") != "0.9"
    verdict, reason = verdicts(bundle, acme)["Acme"]
    assert verdict == "fits" and "nnplug 0.9" in reason
    assert_right(nnplug.load(bundle, trust=True, allow_compile=False, plugin_folders=[acme]))


def test_a_shape_that_was_not_compiled_is_compiled_with_one_warning(bundle, acme):
    with nnplug.load(bundle, trust=True, plugin_folders=[acme]) as network:
        assert_right(network)
        with one_warning("no part of Acme for this plan"):
            for rows in (3, 9):
                assert_right(network, rows)
    assert acme.compiled() == 2


def test_a_plugin_cannot_hide_that_compiling_was_forbidden(bundle, acme):
    """This one catches the error, and gives the layer back."""
    with pytest.raises(nnplug.PlanningError, match="forbidden"):
        nnplug.load(
            bundle, trust=True, allow_compile=False, shapes={"x": (2, 8)}, plugin_folders=[acme]
        )
    assert acme.compiled() == 0


def test_forbidding_compiling_needs_a_bundle(model):
    with pytest.raises(nnplug.Error, match="only for a bundle"):
        nnplug.load(model, allow_compile=False)


def test_the_bundles_options_apply_unless_the_caller_gives_others(make, acme):
    bundle = make(options={"Acme": {"level": 3}})
    with nnplug.load(bundle, trust=True, allow_compile=False, plugin_folders=[acme]) as network:
        assert network.backend("Acme").setup.options["level"] == 3
    with pytest.raises(nnplug.Error, match="takes a whole number"):
        nnplug.load(bundle, options={"Acme": {"level": "high"}}, plugin_folders=[acme])


def test_the_caller_may_choose_other_backends(make, acme):
    bundle = make(pins={"ElementwiseUnary": "Acme"})
    with nnplug.load(bundle, ["CpuRef"]) as network:
        assert_right(network)
        assert list(network.plan.backends) == ["CpuRef"]


def test_free_text_is_never_stored_and_so_must_be_given_again(make, acme):
    options = {"Acme": {"library": "/opt/secret.so"}}
    bundle = make(options=options)
    (acme.folder / "opened").unlink()
    assert b"secret" not in bundle.read_bytes()
    assert_recompiles(bundle, acme, "the option library was not ''")
    assert not (acme.folder / "opened").exists()
    trusted = {"trust": True, "allow_compile": False, "plugin_folders": [acme]}
    assert_right(nnplug.load(bundle, options=options, **trusted))


def test_a_lost_option_is_told_even_for_a_backend_with_no_parts(make, acme):
    options = {"Acme": {"library": "fast.so"}}
    bundle = make(backends=["CpuRef", "Acme"], options=options)
    assert verdicts(bundle, acme)["Acme"][0] == "recompiles"
    with one_warning("the option library"):
        assert_right(nnplug.load(bundle, trust=True, plugin_folders=[acme]))
    assert_right(nnplug.load(bundle, options={"Acme": {"library": ""}}, plugin_folders=[acme]))


def test_compiling_a_bundle_again_loses_no_backend_and_no_option_unasked(make):
    bundle = make(options={"Acme": {"library": "fast.so"}})
    with pytest.raises(nnplug.Error, match="Acme's option library"):
        make(bundle, None)
    with pytest.raises(nnplug.BackendUnavailableError, match="for Acme, but it is not installed"):
        make(bundle, None, plugin_folders=[])
    assert manifest_of(make(bundle, ["CpuRef"]))["settings"]["backends"] == ["CpuRef"]


@pytest.mark.parametrize("trust", [False, True])
def test_a_manifest_cannot_name_a_library_a_folder_or_a_command(bundle, acme, tmp_path, trust):
    mark = tmp_path / "ran"
    other = Acme.install(tmp_path, id="Other", edit=lambda text: f"open({str(mark)!r}, 'w')")

    def edit(manifest):
        manifest["backends"][0]["options"]["library"] = "other.so"
        manifest["settings"] |= {
            "plugin_folders": [str(other)],
            "isolate": {"Acme": f"touch {mark}"},
            "options": {"Acme": {"library": "other.so"}},
        }

    edit_manifest(bundle, edit)
    with one_warning("library"):
        assert_right(nnplug.load(bundle, trust=trust, plugin_folders=[acme]))
    assert not mark.exists() and not (acme.folder / "opened").exists()


def test_a_plugin_that_is_registered_in_the_process_has_no_parts(make, bundle, acme):
    [module] = acme.folder.glob("*.py")
    [declaration] = sys.modules[module.stem].nnplug_backends("Acme")
    with one_warning("has no version"):
        assert_right(nnplug.load(bundle, trust=True, plugins=[declaration]))
    assert acme.compiled() == 1
    with one_warning("holds no part of Acme"):
        again = make(bundle, name="again.nnplug", plugins=[declaration])
    assert not any(name.startswith("compiled/") for name in members_of(again))


def test_a_bundle_binds_only_its_own_network(make, model, acme):
    bundle = make()
    with nnplug.Runtime(plugin_folders=[acme]) as runtime:
        bundled = runtime.load(bundle, trust=True, allow_compile=False)
        plain = runtime.load(model, ["Acme"], shapes={"x": (5, 8)})
        assert plain.backend("Acme") is bundled.backend("Acme") and acme.compiled() == 1
        thread = threading.Thread(target=assert_right, args=(plain, 7))
        thread.start()
        assert_right(bundled)
        thread.join()
        assert acme.compiled() == 1
        with one_warning("trust=True"):
            assert_right(runtime.load(bundle))
        assert acme.compiled() == 1  # Trust in one load is not trust in another.


def test_a_plugin_may_compile_on_threads_of_its_own(make, acme, monkeypatch):
    monkeypatch.setenv("ACME_THREADS", "1")
    with nnplug.load(make(), trust=True, plugin_folders=[acme]) as network:
        assert_right(network)
        assert acme.compiled() == 0
        with one_warning("no part of Acme"):
            assert_right(network, 3)


def test_a_thread_that_carries_the_context_is_refused_beside_other_networks(
    make, acme, model, monkeypatch
):
    monkeypatch.setenv("ACME_THREADS", "with context")
    with nnplug.Runtime(plugin_folders=[acme]) as runtime, runtime.load(model, ["CpuRef"]):
        network = runtime.load(make(), trust=True, allow_compile=False)
        with pytest.raises(nnplug.PlanningError, match="forbidden"):
            assert_right(network, 3)
    assert acme.compiled() == 0


@pytest.mark.slow
def test_a_placement_measured_through_a_worker_does_not_fit_without_one(make, acme):
    verdict, reason = verdicts(make(placement="measured", isolate=iter(["Acme"])), acme)["Acme"]
    assert verdict == "recompiles" and "Acme's isolation" in reason


def test_a_measured_placement_is_kept_and_measured_again_only_after_a_change(
    make, acme, monkeypatch, cache
):
    monkeypatch.setenv("ACME_SECONDS", "0.01")
    bundle = make(placement="measured")
    assert manifest_of(bundle)["settings"]["measured"]
    assert not any(name.startswith("compiled/") for name in members_of(bundle))  # Only trials.
    monkeypatch.setattr("platform.node", lambda: "another machine")
    with nnplug.load(bundle, trust=True, allow_compile=False, plugin_folders=[acme]) as network:
        assert_right(network)
        assert list(network.plan.backends) == ["CpuRef"]
    assert acme.compiled() == 0 and not cache.exists()
    monkeypatch.setenv("ACME_DEVICE", "card B")
    verdict, reason = verdicts(bundle, acme)["Acme"]
    assert verdict == "recompiles" and "card B" in reason
    with one_warning("card B"):
        assert_right(nnplug.load(bundle, trust=True, plugin_folders=[acme]))
    assert list(cache.glob("timings.*"))


@pytest.mark.slow
def test_an_isolated_backend_gives_and_takes_parts(make, acme, cache):
    bundle = make(isolate=["Acme"])
    arguments = {"trust": True, "plugin_folders": [acme], "isolate": {"Acme": [sys.executable]}}
    with nnplug.load(bundle, allow_compile=False, **arguments) as network:
        assert_right(network)
        assert "Acme" in network.plan.backends
        with pytest.raises(nnplug.PlanningError, match="forbidden"):
            assert_right(network, 3)
    assert_right(nnplug.load(bundle, trust=True, allow_compile=False, plugin_folders=[acme]))
    assert acme.compiled() == 0 and not cache.exists()


def test_a_bundle_is_compiled_again_for_what_has_changed(make, acme, monkeypatch, cache):
    bundle = make(options={"Acme": {"level": 3}}, shapes=[{"x": (2, 8)}, {"x": (5, 8)}])
    monkeypatch.setenv("ACME_DEVICE", "card B")
    nnplug.compile(bundle, output=bundle, plugin_folders=[acme])
    shutil.rmtree(cache)
    with nnplug.load(bundle, trust=True, allow_compile=False, plugin_folders=[acme]) as network:
        assert network.backend("Acme").setup.options["level"] == 3
        for rows in (5, 2):
            assert_right(network, rows)


def test_an_option_that_loads_code_is_never_supplied_whatever_its_type(make, tmp_path):
    def mark(text):
        return text.replace('"How hard to try"', '"How hard to try", loads_code=True')

    marked = Acme.install(tmp_path, edit=mark)
    bundle = make(options={"Acme": {"level": 2}}, plugin_folders=[marked])
    assert marked.compiled() == 1
    assert_recompiles(bundle, marked, "the option level was not 1")
