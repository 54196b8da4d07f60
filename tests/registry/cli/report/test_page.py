import pytest

import nnplug
from nnplug.cli.report import summary
from nnplug.cli.report.page import page_data, render_page
from nnplug_spec import Activation, ElementwiseBinary, GraphBuilder
from support import hub
from support.browser import browser_page
from support.cli import onnx_file
from support.mocks import Memory, mock_backend

RESIDUAL = """block (float[1, 256] x) => (float[1, 256] y) {
    a = Sin(x) b = Relu(a) c = Add(a, b) y = Softmax(c) }"""
HOSTILE = [
    "</script><script>window.owned = 1</script>",
    '<img src=x onerror="window.owned = 1">',
    "<!--<script>$title ${x} &amp;",
]


def plan_of(model, **arguments):
    npu = mock_backend("Npu", [Memory("Npu/Sram")], layers=[Activation, ElementwiseBinary])
    with nnplug.load(model, ["Npu"], plugins=[npu], lazy=True, **arguments) as network:
        return network.plan


@pytest.fixture
def plan(tmp_path):
    return plan_of(onnx_file(tmp_path / "block.onnx", RESIDUAL))


@pytest.fixture(scope="module")
def tab():
    with browser_page() as page:
        yield page


@pytest.fixture
def show(tab, tmp_path):
    """Open a plan's page. Afterwards, nothing may have failed or been fetched."""
    path = tmp_path / "plan.html"

    def open_page(plan, title="model", **size):
        path.write_text(render_page(plan, title), "utf-8")
        tab.open(path, **size)
        return tab

    yield open_page
    assert tab.evaluate("window.owned") is None
    assert not tab.reported("Runtime.exceptionThrown", "Log.entryAdded")
    assert {r["request"]["url"] for r in tab.reported("Network.requestWillBeSent")} == {
        path.as_uri()
    }


def test_a_tensor_crosses_once_however_many_layers_read_it(plan):
    rows = [(row["kind"], row["sources"]) for row in page_data(plan._blueprint)["rows"]]
    assert rows == [
        ("input", []),
        ("layer", [0]),
        ("copy", [1]),
        ("layer", [2]),
        ("layer", [2, 3]),
        ("copy", [4]),
        ("layer", [5]),
        ("output", [6]),
    ]
    copies = [
        crossing.tensor.info.nbytes
        for crossing in summary.crossings(plan._blueprint)
        if crossing.is_copy
    ]
    assert sum(copies) == plan.copied_bytes == 2048


def test_layers_are_coloured_by_backend_and_copies_show_their_bytes(show, plan):
    page = show(plan)
    dots = "[...document.querySelectorAll('#lanes circle:not(.hollow)')]"
    first, relu, add, last = page.evaluate(f"{dots}.map(dot => getComputedStyle(dot).fill)")
    assert first == last != relu == add
    assert page.texts(".row.copy .chip") == ["copy 1.0 KiB"] * 2
    assert "2.0 KiB in 2 of 2 crossings" in page.texts("#totals dd")


def test_a_click_shows_the_refusals_and_the_blocks_that_are_live(show, plan):
    page = show(plan)
    blocks = sum(len(arena.blocks) for arena in plan._blueprint.memory.arenas)
    assert len(page.texts(".arena rect")) == blocks
    page.click("#row-6")
    assert page.texts("#details .refusal") == ["Npu: no rule for Softmax"]
    assert 0 < len(page.texts(".arena rect.live")) < blocks
    page.press("ArrowUp")
    assert "copies 1.0 KiB from Npu/Sram to nnplug/Host" in page.texts("#details")[0]
    page.press("Escape")
    assert page.texts("#details h2") == ["Why layers fell back"]


def test_search_dims_the_other_rows(show, plan):
    page = show(plan)
    page.click("#search")
    page.call("Input.insertText", text="no rule for soft")
    assert page.texts(".row:not(.dimmed) .chip") == ["Softmax"]


def test_names_from_the_model_stay_text(show, tmp_path):
    model = onnx_file(tmp_path / "odd.onnx", RESIDUAL, dict(zip("xay", HOSTILE, strict=True)))
    page = show(plan_of(model), HOSTILE[1])
    for row in range(8):
        page.click(f"#row-{row}")
    assert set(HOSTILE) <= set(page.texts(".row span"))
    assert HOSTILE[1] in page.texts("h1")[0]
    assert page.evaluate("[document.images.length, document.scripts.length]") == [0, 2]


def test_a_long_name_does_not_push_the_refusal_out_of_sight(show, tmp_path):
    page = show(plan_of(onnx_file(tmp_path / "long.onnx", RESIDUAL, {"y": "scope/" * 300})))
    page.click("#row-6")
    bottom = "document.querySelector('{}').getBoundingClientRect().bottom".format
    assert page.evaluate(bottom("#details .refusal")) < page.evaluate(bottom("#details"))


def test_a_model_with_no_layer_has_a_page(show):
    builder = GraphBuilder()
    graph = builder.build({"y": builder.input("x", (2,))})
    assert show(plan_of(graph)).texts(".row .chip") == ["input", "output"]


@pytest.mark.slow
@pytest.mark.parametrize("width", [1280, 600])
def test_resnet50_stays_readable(show, width):
    plan = plan_of(hub.resnet50(), shapes={"pixel_values": (1, 3, 224, 224)})
    page = show(plan, width=width)
    assert len(page.texts(".row.layer")) == len(plan.layers) > 100
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    cut = "[...document.querySelectorAll('.row .chip')].filter(c => c.scrollWidth > c.clientWidth)"
    assert page.evaluate(f"{cut}.length") == 0
    assert page.evaluate("document.getElementById('lanes').clientWidth") < 100
    page.click("#rows > :nth-last-child(2)")
    assert page.texts("#details .refusal") == ["Npu: no rule for FullyConnected"]
