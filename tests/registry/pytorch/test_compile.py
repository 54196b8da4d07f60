"""`torch.compile(backend="nnplug")`, with eager PyTorch as the oracle."""

import copy
import gc
import runpy
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed: run `make test-torch`")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import nnplug  # noqa: E402
from nnplug import blame, coverage  # noqa: E402
from nnplug.pytorch import FallbackWarning, SlowParametersWarning, record_networks  # noqa: E402
from nnplug_spec import ArrayBackend, Attention, FullyConnected  # noqa: E402
from support.pages import DOCS  # noqa: E402

POINTWISE = DOCS / "examples" / "pointwise"


@pytest.fixture(autouse=True)
def inference():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def exports(monkeypatch):
    """The programs that have been given to the ONNX exporter."""
    programs, export = [], torch.onnx.export

    def counting(program, **arguments):
        programs.append(program)
        return export(program, **arguments)

    monkeypatch.setattr(torch.onnx, "export", counting)
    return programs


def compiled(function, dynamic=None, **options):
    """Strict unless told otherwise, so that no test passes by running in PyTorch."""
    options = {"backends": ["CpuRef"], "strict": True} | options
    return torch.compile(function, backend="nnplug", dynamic=dynamic, options=options)


def perceptron(width=8):
    return nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 3)).eval()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.norm, self.project = (
            nn.Embedding(50, 16),
            nn.RMSNorm(16),
            nn.Linear(16, 48),
        )

    def forward(self, tokens):
        batch, length = tokens.shape
        x = self.project(self.norm(self.words(tokens)))
        q, k, v = x.view(batch, length, 3, 2, 8).permute(2, 0, 3, 1, 4)
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return y.transpose(1, 2).reshape(batch, length, 16).mean(1)


def layer_types(network):
    return {type(layer.node.layer).__name__ for layer in network.plan.layers}


def test_a_plugin_takes_its_layers_in_front_of_opencl():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(64, 5)
    module, x = nn.Sequential(*layers).eval(), torch.randn(2, 3, 6, 6)
    module[1].running_mean.normal_()
    run = compiled(module, backends=["Pointwise", "OpenCL"], plugin_folders=[POINTWISE])
    assert_close(run(x), module(x))
    [network] = record_networks(run, x)
    assert network.plan.backends == ["OpenCL", "Pointwise"]
    assert len(network.inputs) == 1  # Parameters and buffers are constants.


def test_the_manuals_example_runs():
    runpy.run_path(str(DOCS / "recipes" / "torch_compile.py"))


def test_attention_and_rms_normalisation_stay_whole():
    module, tokens = Block().eval(), torch.randint(50, (2, 5))
    run = compiled(module)
    assert_close(run(tokens), module(tokens))
    assert layer_types(*record_networks(run, tokens)) >= {Attention.__name__, "RmsNormalization"}


def test_the_fast_paths_of_torchs_transformer_layers_run():
    layers = nn.ModuleList(
        [
            nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
            nn.TransformerEncoderLayer(8, 2, 16, 0, "gelu", batch_first=True, norm_first=True),
            nn.MultiheadAttention(8, 2, batch_first=True),
        ]
    ).eval()
    for parameter in layers.parameters():
        parameter.normal_(std=0.3)

    def function(x, padding, causal):
        encoded = layers[0](x), layers[0](x, None, padding), layers[1](x, causal, padding)
        return encoded, layers[2](x, x, x, padding), layers[2](x, x, x, need_weights=False)

    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    arguments = torch.randn(2, 5, 8), padding, torch.ones(5, 5, dtype=torch.bool).triu(1)
    assert_close(compiled(function)(*arguments), function(*arguments))


def test_lengths_that_vary_share_one_export_and_are_padded(exports):
    module = Block().eval()
    run = compiled(module, dynamic=True)
    for length in (5, 6, 11, 7, 40):
        tokens = torch.randint(50, (1, length))
        assert_close(run(tokens), module(tokens))
    [network] = record_networks(run, tokens)
    assert len(exports) == 1
    assert min(network.plan.capacities.values()) >= 40


def test_an_export_is_used_only_for_the_lengths_that_it_holds_for(monkeypatch, exports):
    export = torch.export.export

    class Assuming(nn.Module):
        """Stands for a decomposition that branches on a length."""

        def forward(self, x):
            return (x[:4] + 1 if x.shape[0] > 4 else x + 1,)

    monkeypatch.setattr(torch.export, "export", lambda _, *a, **k: export(Assuming(), *a, **k))
    run = compiled(lambda x: x[:4] + 1, dynamic=True)
    for length in (6, 9):
        assert_close(run(torch.ones(length)), torch.full((4,), 2.0))
    assert len(exports) == 1
    assert_close(run(torch.ones(3)), torch.full((3,), 2.0))
    assert len(exports) == 2


def test_numbers_that_vary_are_not_exported_for_each_value(exports):
    def function(x, scale, start):
        return x[start:] * scale + start, x.shape[0] * 2

    run = compiled(function, dynamic=True)
    for step in range(2, 7):
        arguments = torch.randn(10 + step), step / 4, step
        assert_close(run(*arguments), function(*arguments))
    assert len(exports) <= 2


def test_each_graph_between_breaks_is_a_network_and_outputs_may_nest():
    def function(x, given):
        y = x.sin() + given["bias"]
        y = y * 2 if y.sum() > 0 else y * 3
        return {"y": y, "more": [y.argmax(), (None, 4, y > 0)]}

    run = compiled(function)
    arguments = torch.rand(3), {"bias": torch.tensor(1.0)}
    assert_close(run(*arguments), function(*arguments))
    assert len(record_networks(run, *arguments)) == 2


def test_strided_inputs_are_read_and_outputs_have_pytorchs_strides():
    def function(a, b, c):
        return a + 1, (b * c).t()

    image = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    arguments = image, torch.randn(5, 8)[1:, ::2], torch.randn(4).expand(4, 4)
    assert_close(compiled(function)(*arguments), function(*arguments), check_stride=True)


def test_outputs_share_memory_just_where_pytorchs_do():
    def function(x):
        y = x + 1
        row = y[0]
        y.mul_(2)
        return x.t(), y, row, *y.split(1), x.clone(), x + 2, x + 2, torch.ones(2)

    def after_writing(run):
        x = torch.arange(6.0).view(2, 3)
        outputs = run(x)
        for index, output in enumerate(outputs):
            output.add_(10**index % 7)
        return x, outputs

    run = compiled(function)
    for _ in range(2):
        assert_close(after_writing(run), after_writing(function))


def test_a_graph_of_views_alone_needs_no_network():
    run, x = compiled(lambda x: x[1:].t()), torch.randn(3, 2)
    assert record_networks(run, x) == []
    assert run(x).data_ptr() == x[1].data_ptr()


def test_a_graph_may_switch_autograd():
    def function(x):
        torch.set_grad_enabled(True)
        return x + 1

    compiled(function)(torch.ones(2))
    assert torch.is_grad_enabled()


def test_bfloat16_goes_in_and_comes_out():
    module, x = nn.Linear(8, 3).bfloat16(), torch.randn(2, 8).bfloat16()
    assert_close(compiled(module)(x), module(x))


def test_autocast_is_obeyed():
    module, x = nn.Linear(8, 3), torch.randn(2, 8)
    with torch.autocast("cpu"):
        assert_close(compiled(module)(x), module(x))


def test_a_backend_reads_and_writes_the_tensors_own_memory():
    backend, seen = ArrayBackend("Spy"), []

    @backend.implements(FullyConnected)
    def fully_connected(layer, x, weights, bias):
        seen.append(x.ctypes.data)
        return x @ weights.T + bias

    x = torch.randn(2, 8)
    compiled(nn.Linear(8, 3), backends=["Spy"], plugins=[backend])(x)
    assert seen == [x.data_ptr()]


def test_the_next_call_follows_every_kind_of_change_to_a_parameter(exports):
    module, x = perceptron(256), torch.randn(2, 256)
    first, run = module[0], compiled(module)
    changes = [
        lambda: None,
        lambda: first.weight[:, 0].add_(1),
        lambda: first.weight[0].neg_(),
        lambda: module.load_state_dict(perceptron(256).state_dict()),
        lambda: module.load_state_dict(perceptron(256).state_dict(), assign=True),
        lambda: first.weight.data.mul_(2),
        lambda: setattr(first.weight, "data", first.weight.data.flip(0)),
        lambda: module.share_memory(),
    ]
    with pytest.warns(SlowParametersWarning, match="keep changing") as caught:
        for change in changes:
            change()
            assert_close(run(x), module(x))
    assert len(exports) == [w.category for w in caught].count(SlowParametersWarning) == 1
    assert record_networks(run, x) == record_networks(run, x)


def test_parameters_made_in_inference_mode_are_followed_too():
    with torch.inference_mode():
        module, x = perceptron(600), torch.randn(2, 600)
        run = compiled(module)
        for _ in range(2):
            module[0].weight[0].add_(x[0])
            with pytest.warns(SlowParametersWarning, match="Make the module outside"):
                assert_close(run(x), module(x))


def test_modules_that_share_a_graph_have_their_own_networks_until_they_are_freed(exports):
    modules, x = [perceptron(), perceptron()], torch.randn(2, 8)
    run = compiled(lambda module, x: module(x))
    held = [weakref.ref(*record_networks(run, module, x)) for module in modules]
    assert_close([run(module, x) for module in modules], [module(x) for module in modules])
    assert len(exports) == 1
    modules.pop()
    gc.collect()
    assert [network() is not None for network in held] == [True, False]


def test_threads_may_call_one_module():
    module, batches = perceptron().requires_grad_(False), torch.randn(16, 2, 8)
    run = torch.no_grad()(compiled(module))
    run(batches[0])
    module[0].bias.add_(1)
    with ThreadPoolExecutor(4) as pool:
        assert_close(torch.stack(list(pool.map(run, batches))), module(batches))


@torch.library.custom_op("nnplug_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


twice.register_fake(torch.empty_like)


def reshaping_in_place(x):
    y = x + 1
    row = y[0]
    return y.t_(), row


FALLBACKS = {
    "cannot export it.*twice": lambda x: twice(x) + 1,
    "writes to .* in place": lambda x: x.add_(1) * 2,
    "writes to l_x_": lambda x: x.__setitem__(0, 5),
    "random generator": lambda x: functional.dropout(x, 0.5),
    "lays a tensor out": lambda x: x.t().as_strided((2,), (1,)) + 1,
    "complex64": lambda x: torch.complex(x, x),
    "reshapes a tensor in place": reshaping_in_place,
}


@pytest.mark.parametrize("reason", FALLBACKS)
def test_a_graph_that_cannot_be_a_network_runs_in_pytorch_with_one_warning(reason):
    def call(function):
        torch.manual_seed(1)
        x = torch.arange(4.0).view(2, 2)
        return function(x), function(x), x

    with pytest.warns(FallbackWarning, match=f"test_compile.py.*runs in PyTorch.*{reason}") as said:
        assert_close(call(compiled(FALLBACKS[reason], strict=False)), call(FALLBACKS[reason]))
    assert [warning.category for warning in said].count(FallbackWarning) == 1


def test_a_model_that_the_host_refuses_runs_in_pytorch():
    module, x = perceptron(), torch.randn(2, 8)
    with pytest.warns(FallbackWarning, match="limit layers"):
        assert_close(compiled(module, strict=False, limits=nnplug.Limits(layers=1))(x), module(x))


def test_training_runs_in_pytorch_and_inference_still_on_nnplug():
    module, x = perceptron(), torch.randn(2, 8)
    twin, run = copy.deepcopy(module), compiled(module, strict=False)
    with torch.enable_grad(), pytest.warns(FallbackWarning, match="torch.no_grad"):
        run(x).sum().backward()
        twin(x).sum().backward()
    assert_close(module[0].weight.grad, twin[0].weight.grad)
    assert len(record_networks(run, x)) == 1


def test_strict_makes_a_fallback_an_error_before_anything_is_written():
    x = torch.zeros(2)
    with pytest.raises(nnplug.ModelError, match=r"cannot run on nnplug: it writes to"):
        compiled(lambda x: x.add_(1))(x)
    assert not x.any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"options": {"stict": True}}, 'Did you mean "strict"'),
        ({"options": {"backends": ["OpenGL"]}}, "OpenGL"),
        ({"mode": "max-autotune"}, "no mode"),
    ],
)
def test_a_slip_in_the_options_is_an_error_and_not_a_fallback(arguments, message):
    with pytest.raises(Exception, match=message):
        torch.compile(torch.sin, backend="nnplug", **arguments)(torch.ones(2))


def test_load_takes_an_exported_program_with_its_open_lengths():
    module = Block().eval()
    lengths = [{1: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(module, (torch.randint(50, (2, 5)),), dynamic_shapes=lengths)
    with nnplug.load(program, ["CpuRef"]) as network:
        for length in (3, 9):
            tokens = torch.randint(50, (2, length))
            [result] = network.run({"tokens": tokens}).values()
            assert_close(torch.from_numpy(result), module(tokens))


def test_diff_and_coverage_take_an_exported_program():
    wrong = ArrayBackend("Wrong")
    wrong.implements(FullyConnected)(lambda layer, x, weights, bias: x @ weights.T)
    program = torch.export.export(perceptron(), (torch.randn(2, 8),))
    assert blame.diff(program, ["Wrong"], plugins=[wrong]).first_divergence is not None
    with nnplug.load(program, ["Wrong"], plugins=[wrong]) as network:
        assert coverage.measure("Wrong", {"model": network}).models[0].layers_taken == 2


def test_load_refuses_a_program_that_writes_to_its_buffers():
    program = torch.export.export(nn.BatchNorm1d(2), (torch.randn(3, 2),))
    with pytest.raises(nnplug.ModelError, match=r"writes to \w+ in place"):
        nnplug.load(program)
