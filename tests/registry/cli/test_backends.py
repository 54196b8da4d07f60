import sys

import pytest

from support.cli import nnplug, plugin_project, refusal

FAULTS = {
    "Crashes": ("import os, signal; os.kill(os.getpid(), signal.SIGSEGV)", "crashed with SIGSEGV"),
    "Exits": ("import os; os._exit(3)", "ended the process with status 3"),
    "Raises": ("print('{'); import absent_driver", "No module named 'absent_driver'"),
}
SMALL = """
import nnplug_spec as spec

class Memory(spec.HostTensorHandleFactory):
    id = "Small/Heap"
    capacity_bytes, largest_block_bytes = 65536, 4096

class Backend(spec.IBackendInternal):
    def create_workload_factory(self, registry): ...

@spec.hookimpl
def nnplug_backends(backend_id, api_version):
    return [
        spec.BackendDeclaration(
            id=backend_id,
            api_version=api_version,
            layer_support=[spec.Supports(spec.Activation)],
            tensor_handle_factories=[Memory, "nnplug/Host"],
            create=Backend,
        )
    ]
"""


def test_broken_plugins_are_listed_with_the_rest(tmp_path):
    for backend_id, (prologue, _) in FAULTS.items():
        plugin_project(tmp_path, backend_id, prologue)
    plugin_project(tmp_path, "Future", "raise SystemExit", api="2.0")
    result = nnplug("backends", "--plugin-folder", tmp_path, "--json", "--timeout=120")
    assert (result.status, result.json["api_version"]) == (0, "1.1")
    found = {report["id"]: report for report in result.json["backends"]}
    for backend_id, (_, reason) in FAULTS.items():
        assert found[backend_id]["status"] == "broken"
        assert reason in found[backend_id]["reason"]
    assert (found["Future"]["status"], found["Future"]["api_version"]) == ("incompatible", "2.0")
    assert (found["CpuRef"]["status"], found["CpuRef"]["reason"]) == ("ready", None)


def test_a_plugin_that_hangs_is_broken(tmp_path):
    folder = plugin_project(tmp_path, "Hangs", "import time; time.sleep(3600)")
    result = nnplug("backends", "hangs", "--plugin-folder", folder, "--timeout=1", "--json")
    (report,) = result.json["backends"]
    assert report["status"] == "broken"
    assert "no answer in 1 s" in report["reason"]
    assert (report["description"], report["support"], report["factories"]) == (None, None, None)


def test_one_backend_is_described_without_importing_it_here(tmp_path):
    # A thread that never ends must not keep the answer from coming.
    prologue = "import threading, time; threading.Thread(target=time.sleep, args=[3600]).start()"
    folder = plugin_project(tmp_path, "Acme", prologue)
    text = nnplug("backends", "ACME", "--plugin-folder", folder, "--timeout=120").stdout
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert {"status ready", "Activation FLOAT32 function RELU", "dynamic_shapes false"} <= set(
        lines
    )
    assert any(line.startswith("nnplug/Host arena") for line in lines)
    assert next(folder.glob("*.py")).stem not in sys.modules


@pytest.mark.parametrize(("api", "limits"), [("1.1", (65536, 4096)), ("1.0", (None, None))])
def test_a_factory_shows_the_limits_that_the_planner_keeps_to(tmp_path, api, limits):
    folder = plugin_project(tmp_path, "Small", SMALL, api)
    arguments = "backends", "Small", "--plugin-folder", folder
    (report,) = nnplug(*arguments, "--json").json["backends"]
    stated = [(f["capacity_bytes"], f["largest_block_bytes"]) for f in report["factories"]]
    assert stated == [limits, (None, None)]
    page = nnplug(*arguments, "--markdown").stdout
    assert ("holds 65,536 bytes, blocks up to 4,096 bytes" in page) == (api == "1.1")


def test_markdown_is_a_page_of_tables(tmp_path):
    folder = plugin_project(tmp_path, "Acme")
    page = nnplug("backends", "Acme", "--plugin-folder", folder, "--markdown").stdout
    assert page.startswith("# Acme\n\nTakes ReLU \\| only. From acme 0.3,")
    assert "| --- | --- | --- |\n| Activation | FLOAT32 | function RELU |\n" in page


def test_a_backend_with_no_device_still_shows_what_it_declares():
    result = nnplug("backends", "OpenCL", "--option", "opencl.device=no such device", "--json")
    (report,) = result.json["backends"]
    assert report["status"] != "ready"
    assert "Convolution2d" in {rule["layer"] for rule in report["support"]}
    assert "device" in {option["name"] for option in report["options"]}
    assert report["fusions"]
    assert {factory["capacity_bytes"] for factory in report["factories"]} == {None}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["CpuRf"], 'Did you mean "CpuRef"?'),
        (["--markdown"], "needs the ID"),
        (["CpuRef", "--option=CpuRef.speed=9"], 'no option "speed"'),
        (["CpuRef", "--option=OpenCL.device=cpu"], "only CpuRef is tried"),
        (["--plugin-folder=absent"], "does not exist"),
    ],
)
def test_bad_usage_is_refused(arguments, words):
    assert words in refusal("backends", *arguments)
