"""How a check goes on after a failure, what it reports, and what it leaves behind."""

import gc
import json
import os
import textwrap
import threading

import numpy as np
import pytest

import nnplug
import nnplug_spec as spec
from nnplug.conformance import check, replay
from nnplug.conformance.reproducer import Reproducer
from nnplug.conformance.request import Effort, Request
from nnplug.conformance.service import CheckService
from nnplug.conformance.session import Session
from support.faulty import FAULTS, ID, devices, kernels, misbehaving
from support.faulty.parts import declare


class Idle(spec.IBackendInternal):
    def create_workload_factory(self, registry):
        raise NotImplementedError


def with_a_sound_rule_after(flaw):
    backend = misbehaving.leaky_relu(flaw)
    backend.implements(spec.ElementwiseUnary, operation=spec.UnaryOperation.ABS)(
        lambda layer, x: np.abs(x)
    )
    return backend


@pytest.mark.parametrize(
    ("flaw", "words"),
    [("segfaults", "SIGSEGV"), ("exits", "driver: fatal error 7"), ("hangs", "no progress")],
)
def test_a_crash_or_a_hang_fails_its_rule_and_the_check_goes_on(flaw, words):
    plugin = with_a_sound_rule_after(flaw)
    timeout = 2 if flaw == "hangs" else 30
    broken, sound = check(
        ID, plugins=[plugin], only="rule", effort="quick", timeout=timeout
    ).subjects
    assert words in broken.failures[0].message
    assert flaw == "exits" or "misbehaving.py" in broken.failures[0].message
    assert sound.passed and not sound.failed


def test_chains_are_not_blamed_for_a_layer_that_is_wrong_alone():
    plugin = with_a_sound_rule_after("result_kept_from_the_first_run")
    report = check(ID, plugins=[plugin], effort="quick")
    assert {f.subject for f in report.failures} == {"rule Activation"}
    assert any(result.skipped for result in report.subjects if "chains" in result.subject)


def test_a_failure_is_shrunk_to_what_it_needs_and_replays_until_it_is_mended(tmp_path):
    plugin = FAULTS["dilation_ignored"].plugin
    (failure,) = check(
        ID, plugins=[plugin], only="rule", effort="quick", reproducers=tmp_path
    ).failures
    (trial,) = Reproducer.load(failure.reproducer).case.trials
    (node,) = trial.graph.nodes
    assert node.layer.dilation != (1, 1)
    assert (node.layer.stride, node.layer.groups, len(trial.feeds)) == ((1, 1), 1, 1)
    assert node.output.info.size <= 4
    assert replay(failure.reproducer, plugins=[plugin]).worst == failure.worst
    assert replay(failure.reproducer, plugins=[kernels.convolution(None)], in_process=True) is None


def test_a_report_is_strict_json_and_is_false_unless_the_backend_conforms(tmp_path):
    backend = spec.ArrayBackend(ID)
    backend.implements(spec.Reshape)(lambda layer, x: x.reshape(layer.shape))
    backend.implements(spec.Softmax)(lambda layer, x: x * np.nan)
    report = check(ID, plugins=[backend], only="rule", effort="quick", reproducers=tmp_path)
    assert report.passed and not report.conforms and not report
    document = report.to_dict()
    assert json.loads(json.dumps(document, allow_nan=False)) == document


def test_subjects_have_the_names_that_users_keep_in_their_scripts():
    rules = [spec.Supports(spec.Softmax, axis=-1), spec.Supports(spec.Pad)] * 2
    plugin = declare(
        layer_support=rules,
        fusions=[spec.Fusion("twice", *rules[:2])],
        capabilities=spec.BackendCapabilities(dynamic_shapes=True),
        create=Idle,
    )
    with Session(Request(ID, plugins=[plugin])) as session:
        assert session.subjects == [
            f"factory {spec.LEGACY_FACTORY_ID}",
            "rule Softmax",
            "rule Pad",
            "rule Softmax #2",
            "rule Pad #2",
            "fusion twice",
            "contract chains",
            "contract branches",
            "contract an output that is also an intermediate",
            "contract shared constants",
            "contract the order of inputs and outputs",
            "contract many layers",
            "contract similar layers in one network",
            "contract large tensors",
            "contract tensors to and from another backend",
            "contract two networks at once",
            "contract threads",
            "contract dynamic shapes",
            "contract long life and teardown",
            "contract closing the backend and exiting",
        ]


def test_the_forms_of_a_long_fusion_are_sampled_and_not_enumerated():
    step = spec.Supports(spec.Activation, function=spec.ActivationFunction.RELU)
    fusion = spec.Fusion("long", step, *[spec.Maybe(step)] * 40)
    plugin = declare(layer_support=[step], fusions=[fusion], create=Idle)
    service = CheckService(Request(ID, plugins=[plugin]), None)
    lengths = [len(each.case.nodes) for each in service.suite("fusion long", 0, Effort.QUICK).cases]
    service.close()
    assert lengths[0] == 41 and min(lengths) < 5 and len(lengths) < 100


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"options": {"speed": 9}}, "options go by backend"),
        ({"options": {"Other": {"speed": 9}}}, "has no effect"),
        ({"effort": "much"}, "the effort is one of"),
        ({"timeout": np.inf}, "positive number of seconds"),
        ({"float_tolerance": np.inf}, "between 0 and 1"),
        ({"seed": "1"}, "whole number"),
    ],
)
def test_a_bad_argument_is_refused(arguments, words):
    with pytest.raises(nnplug.Error, match=words):
        check(ID, **arguments)


def test_a_seed_always_gives_the_same_cases_and_another_gives_others():
    def failure(seed):
        plugin = FAULTS["beta_ignored"].plugin
        return check(ID, plugins=[plugin], only="Softmax", effort="quick", seed=seed).failures[0]

    assert failure(1) == failure(1) != failure(2)


def test_it_says_which_claims_it_could_not_exercise():
    backend = spec.ArrayBackend(ID)
    backend.implements(spec.StandIn, domain="acme", name="Frobnicate")(lambda layer, x: x)
    backend.implements(spec.Softmax, when=lambda node: node.output.shape == (7777,))(lambda _, x: x)
    backend.implements(spec.Reshape)(lambda layer, x: x.reshape(layer.shape))
    backend.implements(spec.Reshape, rank=2)(lambda layer, x: x.reshape(layer.shape))
    custom, picky, hidden = check(ID, plugins=[backend], only="rule", effort="quick").unexercised
    assert "Frobnicate: no inputs can be made up" in custom
    assert picky.startswith("rule Softmax") and "a predicate does not hold" in picky
    assert "an earlier rule takes it" in hidden


def test_the_edges_of_a_rule_are_reached():
    backend = spec.ArrayBackend(ID)

    @backend.implements(spec.Pooling2d, kernel=spec.Between(1, 11), dilation=1)
    def pool(layer, x, *, info):
        assert 11 not in layer.kernel, "the edge was reached"
        return reference(info.node, [x])

    with nnplug.Runtime() as runtime:
        reference = runtime._registry.reference().run
        (failure,) = check(ID, plugins=[backend], only="rule", effort="quick").failures
    assert "the edge was reached" in failure.message


def test_each_axis_of_a_rule_is_drawn_apart_and_up_to_its_own_edge():
    rule = spec.Supports(spec.Pooling2d, kernel=(spec.Between(1, 9), [1, 9, 10]), dilation=1)
    service = CheckService(Request(ID, plugins=[declare(layer_support=[rule], create=Idle)]), None)
    suite = service.suite("rule Pooling2d", 0, Effort.QUICK)
    service.close()
    heights, widths = zip(*(each.case.nodes[0].layer.kernel for each in suite.cases), strict=True)
    assert (min(heights), max(heights), set(widths), suite.untried) == (1, 9, {1, 9, 10}, [])


def test_a_rule_that_no_layer_can_ever_meet_fails():
    rule = spec.Supports(spec.Convolution2d, dtypes=spec.DataType.SIGNED8)
    (failure,) = check(
        ID, plugins=[declare(layer_support=[rule], create=Idle)], only="rule"
    ).failures
    assert failure.kind == "unreachable" and "Did you mean QASYMM_S8?" in failure.message


def test_a_backend_none_of_whose_layers_ran_does_not_conform():
    backend = spec.ArrayBackend(ID)
    backend.implements(spec.StandIn, domain="acme", name="Frobnicate")(lambda layer, x: x)
    report = check(ID, plugins=[backend])
    assert report.passed and not report.failed and not report.conforms


@pytest.mark.parametrize("only", [(), "contract"])
def test_a_backend_that_declares_no_layer_does_not_conform(only):
    report = check(ID, plugins=[spec.ArrayBackend(ID)], only=only)
    assert report.passed and not report.failed and not report.conforms


def test_a_plugin_is_not_held_to_layers_that_its_version_cannot_be_offered():
    rules = [spec.Supports(layer, dtypes=spec.DataType.SIGNED8) for layer in spec.LAYER_TYPES]
    with Session(Request(ID, plugins=[declare(layer_support=rules, create=Idle)])) as session:
        assert "rule Softmax" in session.subjects and "rule Attention" not in session.subjects


def test_weights_that_were_packed_once_are_said_to_have_changed():
    backend = spec.ArrayBackend(ID)

    @backend.implements(spec.FullyConnected)
    def dense(layer, x, weights, bias, *, info):
        return x @ info.shared("packed", weights.T.copy) + bias

    (failure,) = check(ID, plugins=[backend], only="rule", effort="quick").failures
    assert "weights are not those of run 1" in failure.message


def test_a_float_tolerance_admits_narrower_arithmetic_and_is_reported():
    plugin = FAULTS["float16_operands"].plugin
    report = check(ID, plugins=[plugin], only="rule", effort="quick", float_tolerance=4e-3)
    assert report.passed and not report.failed
    assert "0.004" in report.notes[0]


def test_a_backend_that_crashes_while_it_starts_is_a_failure():
    plugin = declare(layer_support=[], create=lambda setup: misbehaving.crash())
    (failure,) = check(ID, plugins=[plugin]).failures
    assert (failure.subject, failure.kind) == ("contract starting up", "crash")


def test_a_backend_with_no_device_is_an_error_and_no_verdict():
    def create(setup):
        raise spec.BackendUnavailableError("plug it in")

    with pytest.raises(spec.BackendUnavailableError, match="plug it in"):
        check(ID, plugins=[declare(layer_support=[], create=create)])


def test_legacy_handles_are_checked_and_their_lack_of_guard_bytes_is_admitted():
    report = check(ID, plugins=[devices.legacy(None)], only="factory")
    assert (report.passed, report.failed) == (2, 0)
    assert "guard bytes" in report.unexercised[0]


def test_a_key_of_the_compile_cache_that_omits_the_weights_is_caught(tmp_path):
    (tmp_path / "pyproject.toml").write_text(
        '[project]\nname = "stale"\nversion = "1"\n'
        '[project.entry-points."nnplug.api.1.0"]\nSuspect = "stale_cache_plugin"\n'
    )
    source = """
        import numpy as np
        from nnplug_spec import hookimpl
        from support.faulty import compilers

        class Stale(compilers.Engine):
            def optimize_subgraph_view(self, subgraph):
                weights, bias = subgraph.nodes[0].inputs[1:]
                data = self.setup.cache.get_or_build(str(weights.shape), weights.value.tobytes)
                packed = np.frombuffer(data, np.float32).reshape(weights.shape)
                views = compilers.spec.OptimizationViews()
                return views.add_precompiled(subgraph, {weights: packed, bias: bias.value})

        @hookimpl
        def nnplug_backends():
            return [compilers.plugin(Stale, None, layer_support=[compilers.DENSE])]
    """
    (tmp_path / "stale_cache_plugin.py").write_text(textwrap.dedent(source))
    report = check(ID, plugin_folders=tmp_path, only="rule", effort="quick")
    assert [failure.kind for failure in report.failures] == ["wrong"]


def test_a_forked_child_leaves_the_garbage_of_its_parent_alone():
    parent = os.getpid()

    class Engine:
        """Like an engine's session, it waits as it dies for threads that a fork does not have."""

        def __del__(self):
            if os.getpid() != parent:
                threading.Event().wait()

    def create(setup):
        gc.collect()
        raise spec.BackendUnavailableError("it got this far")

    gc.disable()
    try:
        engine = Engine()
        engine.cycle = engine
        del engine
        with pytest.raises(spec.BackendUnavailableError, match="it got this far"):
            check(ID, plugins=[declare(layer_support=[], create=create)])
    finally:
        gc.enable()


def test_a_plugin_given_by_import_path_runs_in_a_new_interpreter():
    report = check(
        "Imported", plugins=["support.faulty.importable:backend"], only="rule", effort="quick"
    )
    assert [failure.kind for failure in report.failures] == ["crash"]
