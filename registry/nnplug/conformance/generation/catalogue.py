"""Forms of layers at the sizes that public models use. Only shapes and fields are kept.

A form pins some of a recipe's choices by name. The rest, such as the type, the layout, the function
and the scales, are drawn to suit the rule. Images are given as NHWC.
"""

from collections.abc import Mapping, Sequence
from typing import Final, TypeAlias

import nnplug_spec as spec
from nnplug_spec import Layer

Form: TypeAlias = Mapping[str, object]


def _form(*shape: int, **choices: object) -> Form:
    return {"input": shape, **{name.replace("__", " "): c for name, c in choices.items()}}


def _window(side: int, channels: int, kernel: int, stride: int = 1, /, **choices: object) -> Form:
    usual = {"dilation": (1, 1), "groups": 1, "multiplier": 1, "padding__style": "same"}
    usual |= {"kernel": (kernel, kernel), "stride": (stride, stride), "whole__image": False}
    return _form(1, side, side, channels, **usual | choices)


_FEATURES: Final = (
    _form(1, 56, 56, 96),  # MobileNetV2
    _form(1, 7, 7, 2048),  # ResNet-50
    _form(1, 128, 3072),  # BERT's feed-forward block
    _form(1, 1, 11008),  # Llama 2's, for one token
    _form(1, 224, 224, 3),  # An image on its way in
)
_LOGITS: Final = (
    _form(1, 1001, axis=1),  # ImageNet
    _form(1, 12, 128, 128, axis=3),  # BERT's attention
    _form(1, 3, 197, 197, axis=3),  # DeiT-Tiny's
    _form(1, 151936, axis=1),  # Qwen2's vocabulary
    _form(1, 21, 65, 65, axis=1),  # DeepLab's classes
    _form(1, 1917, 91, axis=2),  # SSD's
)
_TOKENS: Final = (
    _form(1, 128, 768),  # BERT
    _form(1, 1, 4096),  # Llama 2
    _form(1, 37, 576),  # SmolLM2
    _form(1, 56, 56, 96),  # ConvNeXt
)
_PROJECTIONS: Final = (
    _form(1, 1280, filters=1000),  # MobileNetV2's classifier
    _form(1, 64, 768, filters=768),  # BERT
    _form(1, 1, 576, filters=1536),  # SmolLM2, for one token
    _form(1, 37, 1536, filters=576),  # and for a prompt
    _form(1, 4096, filters=512),  # Mistral's keys, halved
    _form(1, 9216, filters=128),  # The usual MNIST network
)
_OPERANDS: Final = (
    _form(1, 128, 768, broadcast=(768,)),  # A bias
    _form(1, 56, 56, 96, broadcast=(1, 56, 56, 96)),  # A residual
    _form(1, 28, 28, 240, broadcast=(1, 1, 1, 240)),  # Squeeze and excitation
    _form(1, 64, 56, 56, broadcast=(64, 1, 1)),  # A folded batch normalization
    _form(1, 12, 128, 128, broadcast=(1, 1, 1, 128)),  # An attention mask
    _form(1, 128, 768, broadcast=(1, 128, 1)),  # A row's mean
)
_JOINED: Final = (
    _form(1, 28, 28, 128, axis=3),  # Inception
    _form(1, 64, 40, 40, axis=1),  # YOLOv8
    _form(1, 3, 511, 64, axis=2),  # A decoder's cache
    _form(1, 64, 2304, axis=2),  # GPT-2's queries, keys and values
)

CATALOGUE: Final[Mapping[type[Layer], Sequence[Form]]] = {
    spec.Convolution2d: (
        _window(224, 3, 3, 2, filters=32),  # MobileNet's first layer
        _window(128, 3, 7, 2, filters=64),  # ResNet's
        _window(224, 3, 16, 16, filters=192, padding__style="none"),  # DeiT-Tiny's patches
        _window(56, 96, 1, filters=24),  # MobileNetV2
        _window(7, 320, 1, filters=1280),
        _window(28, 64, 3, filters=64),  # ResNet-18
        _window(7, 256, 3, filters=256),
        _window(28, 128, 1, 2, filters=256),
        _window(28, 128, 3, groups=32, filters=4),  # ResNeXt
        _window(33, 64, 3, dilation=(6, 6), filters=64),  # DeepLab
        _window(17, 128, 1, kernel=(1, 7), filters=128),  # Inception v3
        {**_window(1, 80, 1, kernel=(1, 3), filters=384), "input": (1, 1, 500, 80)},  # Whisper
    ),
    spec.DepthwiseConvolution2d: (
        _window(112, 32, 3),  # MobileNet
        _window(56, 144, 3, 2),
        _window(7, 960, 3),
        _window(28, 240, 5, 2),  # EfficientNet
        _window(14, 384, 7),  # ConvNeXt
        _window(33, 192, 3, dilation=(2, 2)),  # DeepLab
        _window(96, 1, 3, 2, multiplier=8),  # Person detection on microcontrollers
    ),
    spec.TransposeConvolution2d: (
        _window(28, 128, 2, 2, filters=64, padding__style="none"),  # U-Net
        _window(16, 128, 4, 2, filters=64),  # DCGAN
        _window(128, 16, 2, 2, filters=1, padding__style="none"),  # Selfie segmentation
    ),
    spec.Pooling2d: (
        _window(112, 32, 3, 2),  # ResNet
        _window(56, 128, 2, 2, padding__style="none"),  # VGG
        _window(7, 1280, 7, padding__style="none"),  # MobileNetV2's head
        _window(65, 96, 65, padding__style="none"),  # DeepLab's image pooling
        _window(20, 128, 5),  # YOLOv8
    ),
    spec.Resize: (
        _form(1, 20, 20, 256, size=40),  # YOLOv8
        _form(1, 33, 33, 21, size=129),  # DeepLab
        _form(1, 1, 1, 256, size=33),
        _form(1, 480, 640, 3, size=224),  # A camera's frame
    ),
    spec.FullyConnected: _PROJECTIONS,
    spec.BlockQuantizedFullyConnected: _PROJECTIONS,
    spec.BlockQuantizedGather: ({"filters": 49152, "depth": 32}, {"filters": 1000, "depth": 576}),
    spec.BatchMatMul: (
        _form(1, 12, 128, 64, filters=128, broadcast=(1, 12)),  # BERT's scores
        _form(1, 3, 197, 197, filters=64, broadcast=(1, 3)),  # DeiT-Tiny's values
        _form(1, 9, 1, 64, filters=2047, broadcast=(1, 9)),  # One token's scores
        _form(1, 64, 768, filters=768, broadcast=()),
    ),
    spec.Attention: (
        _form(1, 9, 1, 64, groups=3, keys=2048, width=64),  # SmolLM2, for one token
        _form(1, 9, 100, 64, groups=3, keys=128, width=64),  # and for a prompt
        _form(1, 12, 128, 64, groups=12, keys=128, width=64),  # BERT
        _form(1, 32, 1, 128, groups=8, keys=513, width=128),  # Llama 3
        _form(1, 4, 5, 256, groups=1, keys=1024, width=256),  # Gemma 3
        _form(1, 6, 3, 64, groups=6, keys=1500, width=64),  # Whisper's cross-attention
    ),
    spec.RotaryEmbedding: (_form(1, 9, 128, 64), _form(1, 32, 1, 128), _form(1, 32, 17, 80)),
    spec.CacheUpdate: (_form(1, 3, 2048, 64, axis=2), _form(2, 512, 2, 128, axis=1)),
    spec.Gather: (
        _form(30522, 64, axis=0, indices=(1, 128)),  # BERT's vocabulary
        _form(151936, 8, axis=0, indices=(1, 37)),  # Qwen2's
        _form(1, 197, 768, axis=1, indices=()),  # A class token
    ),
    spec.Reduce: (
        _form(1, 7, 7, 1280, axes=(1, 2)),  # Global pooling
        _form(1, 32, 112, 112, axes=(2, 3)),  # Squeeze and excitation
        _form(1, 128, 768, axes=(2,)),  # A spelled-out normalization
    ),
    spec.Transpose: (
        _form(1, 128, 12, 64, permutation=(0, 2, 1, 3)),  # Splitting heads
        _form(1, 224, 224, 3, permutation=(0, 3, 1, 2)),
        _form(1, 2, 58, 28, 28, permutation=(0, 2, 1, 3, 4)),  # ShuffleNet
        _form(1, 8, 7, 8, 7, 96, permutation=(0, 1, 3, 2, 4, 5)),  # Swin's windows
    ),
    spec.Lstm: (_form(1, 4, 128, filters=128), _form(1, 1, 320, filters=320)),
    **dict.fromkeys((spec.ElementwiseBinary, spec.Comparison, spec.Select), _OPERANDS),
    **dict.fromkeys((spec.Softmax, spec.LogSoftmax, spec.ArgMinMax), _LOGITS),
    **dict.fromkeys((spec.LayerNormalization, spec.RmsNormalization), _TOKENS),
    **dict.fromkeys((spec.Concat, spec.Splitter), _JOINED),
    **dict.fromkeys((spec.Activation, spec.ElementwiseUnary, spec.Cast), _FEATURES),
    **dict.fromkeys((spec.Quantize, spec.Dequantize), _FEATURES),
    **dict.fromkeys((spec.Reshape, spec.Pad, spec.StridedSlice), _FEATURES),
}
