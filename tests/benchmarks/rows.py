"""What is measured, beside what, and the goal for each."""

import functools
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

import llamas
import numpy as np
from attrs import evolve, field, frozen
from PIL import Image

from support import hub

SYSTEM_PYTHON = "/usr/bin/python3"


@frozen
class Engine:
    """A function of `engines.py`, with its arguments."""

    name: str
    function: str
    given: Mapping[str, object] = field(factory=dict)
    python: str = sys.executable
    tolerance: float = 0.0
    """For a peer that computes in less precision than its row's tolerance allows."""


@frozen(kw_only=True)
class Row:
    """One model on our engine and its peers. The goal bounds our time over the first peer's."""

    name: str
    prepare: Callable[[Path], tuple[Path, dict[str, np.ndarray]]]
    """Returns the model's file and inputs, given a folder that it may write to."""
    ours: Engine
    peers: tuple[Engine, ...]
    goal: float | None
    tolerance: float = 1e-4
    """The relative L2 error allowed in float outputs. Quantized ones must pick the same class."""
    threads: int | None = None

    @property
    def oracle(self):
        """The peer whose answers the others' are held to: the first that has full precision."""
        return next(peer for peer in self.peers if not peer.tolerance)


def _noise(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def _tokens(*shape):
    return np.random.default_rng(0).integers(1000, 30000, shape)


def _published(name):
    if "NNPLUG_MODELS" not in os.environ:
        raise FileNotFoundError("set NNPLUG_MODELS to the folder of the public models")
    return Path(os.environ["NNPLUG_MODELS"]) / name


def _classifier(find):
    return lambda folder: (find(), {"pixel_values": _noise(1, 3, 224, 224)})


def _minilm(folder, quantized=False):
    tokens = _tokens(1, 128)
    ones, zeros = np.ones_like(tokens), np.zeros_like(tokens)
    return hub.minilm(quantized), {
        "input_ids": tokens,
        "attention_mask": ones,
        "token_type_ids": zeros,
    }


def _ultraface(folder):
    return _published("ultraface.onnx"), {"input": _noise(1, 3, 240, 320)}


def _tflite(name):
    def prepare(folder):
        import nnplug

        path = _published(f"{name}.tflite")
        with nnplug.load(path, ["CpuRef"], lazy=True) as network:
            (spec,) = network.inputs
        shape, dtype = (1, *spec.shape[1:]), spec.dtype.numpy
        if dtype.kind == "f":
            return path, {spec.name: _noise(*shape)}
        # Noise has no clear class for quantized engines to agree on.
        photo = Image.open(_published("samples/bird.bmp")).convert("RGB").resize(shape[2:0:-1])
        return path, {spec.name: (np.asarray(photo, int) + np.iinfo(dtype).min).astype(dtype)[None]}

    return prepare


def _nnplug(backend, **options):
    return Engine(f"nnplug {backend}", "nnplug", {"backend": backend, "options": options})


_ONNXRUNTIME = Engine("ONNX Runtime", "onnxruntime")
_LITERT = Engine("LiteRT", "litert")
_OPENVINO = Engine("OpenVINO", "openvino")
_ARMNN = Engine("Arm NN CpuRef", "armnn", python=SYSTEM_PYTHON)


def _cpu(name, prepare, peer, goal):
    ours = _nnplug("OpenCL", device="cpu")
    return Row(name=f"cpu/{name}", prepare=prepare, ours=ours, peers=(peer, _OPENVINO), goal=goal)


def _gpu(model, shape, *, tf32=False, is_tuned=True):
    """The peers are PyTorch as it comes, and for the models that have a goal, at its best too."""

    def prepare(folder):
        import torch_models

        x = _noise(*shape) if len(shape) == 4 else _tokens(*shape)
        return torch_models.export(model, x, folder), {"x": x}

    given = {"model": model, "tf32": tf32}
    plain = Engine("PyTorch", "pytorch", given)
    folded = Engine("PyTorch, folded", "pytorch", given | {"folded": True})
    tuned = f"gpu/{model}-{'tf32' if tf32 else 'float32'}-batch{shape[0]}"
    return Row(
        name=tuned if is_tuned else f"gpu-wide/{model}-{'x'.join(map(str, shape))}",
        prepare=prepare,
        ours=_nnplug("OpenCL", device="gpu", tf32=tf32),
        peers=(plain, folded) if is_tuned else (plain,),
        goal=(1.0 if tf32 else 0.9) if is_tuned else None,
        tolerance=1e-2 if tf32 else 1e-4,
    )


def _gpu_goal(model, shape, goal, *, half):
    """Float16 against PyTorch's, or float32 against PyTorch with TF32 off."""

    def prepare(folder):
        import torch_models

        x = _noise(*shape).astype(np.float16) if len(shape) == 4 else _tokens(*shape)
        return torch_models.export(model, x, folder, half), {"x": x}

    given = {"model": model, "half": half}
    peers = [Engine("PyTorch", "pytorch", given)]
    if len(shape) == 4:
        peers.append(Engine("PyTorch, folded", "pytorch", given | {"folded": True}))
    elif not half:
        # On a GPU, the fused layer takes GELU by tanh whichever the model names.
        unfused = Engine("PyTorch, unfused", "pytorch", given | {"fused": False})
        peers = [evolve(peers[0], tolerance=1e-2), unfused]
    size = f"batch{shape[0]}" if len(shape) == 4 else "x".join(map(str, shape))
    return Row(
        name=f"gpu/{model}-{'float16' if half else 'float32'}-{size}",
        prepare=prepare,
        ours=_nnplug("OpenCL", device="gpu"),
        peers=tuple(peers),
        goal=goal,
        tolerance=1e-2 if half else 1e-4,
    )


def _gpu_llama(model):
    lengths = {"prompt": llamas.PROMPT, "steps": llamas.CONTEXT - llamas.PROMPT}
    return Row(
        name=f"gpu/{model}-float16-token",
        prepare=lambda folder: (
            llamas.export(model, folder),
            {"tokens": _tokens(1, llamas.CONTEXT)},
        ),
        ours=Engine(
            "nnplug OpenCL", "language.nnplug", {"work": "token", "device": "gpu", **lengths}
        ),
        peers=(Engine("torch.compile", "llamas.pytorch", {"model": model}),),
        goal=0.8,
        tolerance=1e-2,
    )


def _reference(name):
    ours, prepare = _nnplug("CpuRef"), _tflite(name)
    return Row(name=f"ref/{name}", prepare=prepare, ours=ours, peers=(_ARMNN,), goal=0.1, threads=1)


_IMAGE = 3, 224, 224
_WIDE = {
    "convnext_tiny": _IMAGE,
    "deeplabv3": (3, 257, 321),
    "densenet121": _IMAGE,
    "efficientnet_b0": (3, 231, 197),
    "encoder": (117,),
    "inception_v3": (3, 299, 299),
    "maxvit_t": _IMAGE,
    "mobilenet_v3_large": _IMAGE,
    "regnet_y_1_6gf": _IMAGE,
    "resnext50_32x4d": _IMAGE,
    "shufflenet_v2_x1_0": _IMAGE,
    "swin_t": _IMAGE,
    "vgg16": _IMAGE,
    "vit_b_16": _IMAGE,
}
"""Models of other kinds than those that the GPU's tile chooser was fitted on, with one input."""

ROWS = (
    _cpu("resnet50", _classifier(hub.resnet50), _ONNXRUNTIME, 1.1),
    _cpu("minilm", _minilm, _ONNXRUNTIME, 1.25),
    evolve(
        _cpu("minilm_int8", functools.partial(_minilm, quantized=True), _ONNXRUNTIME, 1.1),
        peers=(_ONNXRUNTIME,),
        tolerance=0.1,  # Activations are rounded to 8 bits, and a last digit can tip one over.
    ),
    _cpu("mobilenet_v2", _classifier(hub.mobilenet_v2), _ONNXRUNTIME, 1.3),
    _cpu("ultraface", _ultraface, _ONNXRUNTIME, 1.3),
    _cpu("mobilenet_v2_int8", _tflite("mobilenet_v2_int8"), _LITERT, 2.0),
    _cpu("resnet8_f32", _tflite("resnet8_f32"), _LITERT, 2.5),
    _cpu("vww_f32", _tflite("vww_f32"), _LITERT, 2.5),
    *(_gpu(model, (n, *_IMAGE)) for model in ("resnet50", "mobilenet_v2") for n in (1, 32)),
    *(_gpu("resnet50", (n, *_IMAGE), tf32=True) for n in (1, 32)),
    *(_gpu_goal("resnet50", (n, *_IMAGE), 0.7, half=True) for n in (1, 32)),
    _gpu_goal("encoder", (1, 256), 1.3, half=True),
    *(_gpu_goal("encoder_base", (1, n), 1.3, half=True) for n in (200, 512, 1500)),
    _gpu_goal("encoder", (16, 128), 0.9, half=False),
    _gpu_goal("encoder_base", (8, 200), 0.9, half=False),
    *map(_gpu_llama, llamas.SHAPES),
    *(_gpu(model, (n, *one), is_tuned=False) for model, one in _WIDE.items() for n in (1, 13)),
    *map(_reference, ("resnet8_f32", "vww_f32", "mobilenet_v2_int8")),
    Row(
        name="onnxruntime/resnet50",
        prepare=_classifier(hub.resnet50),
        ours=_nnplug("OnnxRuntime"),
        peers=(_ONNXRUNTIME,),
        goal=1.05,
    ),
)
