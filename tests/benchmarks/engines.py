"""The engines under test. Each function imports its library, then returns how to load a model.

Loading gives a function from host arrays to host arrays, both by name. This file also runs under
the system's Python, for Arm NN, so it imports nothing but numpy at the top.
"""

import time
import warnings

import numpy as np


def nnplug(threads, backend, options=None):
    import nnplug

    warnings.simplefilter("error", nnplug.BackendUnavailableWarning)
    options = dict(options or {}, **({"threads": threads} if backend == "OnnxRuntime" else {}))

    def load(path, inputs):
        shapes = {name: array.shape for name, array in inputs.items()}
        return nnplug.load(path, [backend], shapes=shapes, options={backend: options}).run

    return "nnplug", load


def onnxruntime(threads):
    import onnxruntime

    def load(path, inputs):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))

    return "onnxruntime", load


def litert(threads):
    """LiteRT with its default delegate, XNNPACK."""
    from ai_edge_litert.interpreter import Interpreter

    def load(path, inputs):
        interpreter = Interpreter(path, num_threads=threads)
        interpreter.allocate_tensors()
        sources = {d["name"]: d["index"] for d in interpreter.get_input_details()}
        results = {d["name"]: d["index"] for d in interpreter.get_output_details()}

        def run(inputs):
            for name, index in sources.items():
                interpreter.set_tensor(index, inputs[name])
            interpreter.invoke()
            return {name: interpreter.get_tensor(index) for name, index in results.items()}

        return run

    return "ai-edge-litert", load


def openvino(threads):
    import openvino

    def load(path, inputs):
        core = openvino.Core()
        model = core.read_model(path)
        model.reshape({name: list(array.shape) for name, array in inputs.items()})
        # Left alone, it computes in bfloat16 where the processor can.
        settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
        request = core.compile_model(model, "CPU", settings).create_infer_request()
        return lambda inputs: {
            name: array for port, array in request.infer(inputs).items() for name in port.names
        }

    return "openvino", load


def armnn(threads):
    """Arm NN's reference backend, which has one thread."""
    import pyarmnn as ann

    def load(path, inputs):
        parser, runtime = ann.ITfLiteParser(), ann.IRuntime(ann.CreationOptions())
        network = parser.CreateNetworkFromBinaryFile(path)
        optimized, _ = ann.Optimize(
            network, [ann.BackendId("CpuRef")], runtime.GetDeviceSpec(), ann.OptimizerOptions()
        )
        network_id, _ = runtime.LoadNetwork(optimized)
        names = parser.GetSubgraphOutputTensorNames(0)
        sources = [parser.GetNetworkInputBindingInfo(0, name) for name in inputs]
        results = ann.make_output_tensors([parser.GetNetworkOutputBindingInfo(0, n) for n in names])

        def run(inputs):
            tensors = ann.make_input_tensors(sources, list(inputs.values()))
            runtime.EnqueueWorkload(network_id, tensors, results)
            return dict(zip(names, ann.workload_tensors_to_ndarray(results), strict=True))

        return run

    return "pyarmnn", load


def pytorch(threads, model, tf32=False, folded=False, half=False, fused=True):
    """cuDNN with autotuning, replayed as a CUDA graph.

    `folded` folds batch norm into the convolutions, and takes the faster of the memory formats.
    `half` is float16, with channels last. `fused` lets an encoder's layers take their fast path.
    """
    import torch
    from torch.fx.experimental.optimization import fuse
    from torch_models import seeded_model

    torch.backends.cudnn.benchmark = True
    torch.backends.mha.set_fastpath_enabled(fused)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32

    @torch.no_grad()
    def capture(x, memory_format):
        module = fuse(seeded_model(model)) if folded else seeded_model(model)
        module = module.to("cuda", torch.half if half else None, memory_format=memory_format)
        source, graph = torch.from_numpy(x).cuda(), torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                module(source.contiguous(memory_format=memory_format))
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            result = module(source.contiguous(memory_format=memory_format))

        def run(inputs, module=module):  # The graph points into the module's weights.
            source.copy_(torch.from_numpy(inputs["x"]))
            graph.replay()
            return {"y": result.cpu().numpy()}

        return run

    def load(path, inputs):
        formats = [torch.contiguous_format, torch.channels_last][: 1 + folded]
        if half and inputs["x"].ndim == 4:
            formats = [torch.channels_last]
        runs = [capture(inputs["x"], memory_format) for memory_format in formats]
        return min(runs, key=lambda run: np.median(time_calls(run, inputs, 0.1)))

    return "torch", load


def time_calls(run, inputs, seconds):
    """Return the durations of calls that fill about this long. There is at least one."""
    durations, end = [], time.perf_counter() + seconds
    while not durations or time.perf_counter() < end:
        start = time.perf_counter()
        run(inputs)
        durations.append(time.perf_counter() - start)
    return durations
