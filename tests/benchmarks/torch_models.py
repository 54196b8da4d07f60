"""torchvision's models and a text encoder, with seeded weights, for PyTorch and as ONNX files."""

from pathlib import Path

import torch
import torchvision
from torch import nn


class _Encoder(nn.Module):
    """By default the shape of all-MiniLM-L6-v2, from tokens to their embeddings."""

    def __init__(self, width=384, heads=12, layers=6, places=512):
        super().__init__()
        self.words, self.places = nn.Embedding(30522, width), nn.Embedding(places, width)
        self.norm = nn.LayerNorm(width)
        layer = {"dim_feedforward": 4 * width, "activation": "gelu", "batch_first": True}
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, heads, **layer) for _ in range(layers))
        )

    def forward(self, tokens):
        return self.layers(self.norm(self.words(tokens) + self.places.weight[: tokens.shape[1]]))


class _Segmenter(nn.Module):
    """DeepLabV3, giving its scores as a tensor and not in a dictionary."""

    def __init__(self):
        super().__init__()
        self.model = torchvision.models.segmentation.deeplabv3_resnet50(weights_backbone=None)

    def forward(self, image):
        return self.model(image)["out"]


_MAKERS = {
    "encoder": _Encoder,
    "encoder_base": lambda: _Encoder(768, 12, 12, places=1500),
    "deeplabv3": _Segmenter,
    "inception_v3": lambda: torchvision.models.inception_v3(aux_logits=False, init_weights=False),
}


def seeded_model(name):
    """Return the model, scaled so that every layer counts and nothing vanishes or explodes."""
    torch.manual_seed(0)
    model = _MAKERS[name]() if name in _MAKERS else torchvision.models.get_model(name)
    model = model.eval().requires_grad_(False)
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight)
        elif isinstance(module, nn.Linear):
            module.reset_parameters()  # A ViT's last starts as zeros.
        elif isinstance(module, nn.BatchNorm2d | nn.LayerNorm):
            module.weight.uniform_(0.6, 1.0)
            module.bias.uniform_(-0.1, 0.1)
        if isinstance(module, nn.BatchNorm2d):
            module.running_var.uniform_(0.8, 1.2)
            module.running_mean.uniform_(-0.1, 0.1)
        if hasattr(module, "layer_scale"):
            module.layer_scale.uniform_(0.2, 0.4)
    _calibrate(model)
    return model


def _calibrate(model):
    """Scale each batch norm to its input, lest biases drown the image and any answer pass."""

    def scale(norm, inputs):
        # To a power of two, so that every process makes the same model however it rounds.
        norm.running_var *= 2 ** inputs[0].square().mean().log2().round()

    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    hooks = [norm.register_forward_pre_hook(scale) for norm in norms]
    if hooks:
        model(torch.rand(1, 3, 224, 224))
    for hook in hooks:
        hook.remove()


def export(name, example, folder, half=False):
    """Write the model into the folder unless it is there, and return its path.

    It goes from `x` to `y`, and takes batches of any size of inputs like the example.
    """
    path = Path(folder) / f"{name}-{'x'.join(map(str, example.shape[1:]))}{'-half' * half}.onnx"
    if not path.exists():
        torch.backends.mha.set_fastpath_enabled(False)  # Its fused operators cannot be exported.
        model, x = seeded_model(name), torch.from_numpy(example[:1])
        if half:  # Tracing runs the model, which in float16 takes minutes on a CPU.
            model, x = model.half().cuda(), x.cuda()
        torch.onnx.export(
            model,
            (x,),
            path,
            input_names=["x"],
            output_names=["y"],
            dynamic_axes={"x": {0: "batch"}, "y": {0: "batch"}},
            dynamo=False,
        )
    return path
