"""What the versions after a plugin's offer it, judging by what it uses already."""

from typing import Final

from attrs import evolve, frozen

from nnplug.plugins.discovery import GROUP_PREFIX
from nnplug.versioning.compat.findings import Finding, Severity
from nnplug.versioning.compat.inference import Inference


@frozen
class Offer:
    """Additions to the contract, which are of use to a plugin that uses any of `prompts`."""

    symbols: tuple[str, ...]
    prompts: tuple[str, ...]
    benefit: str


OFFERS: Final = (
    Offer(("Attention",), ("BatchMatMul", "Softmax"), "a decoder's attention as one layer"),
    Offer(
        ("RmsNormalization",),
        ("LayerNormalization", "Reduce"),
        "a decoder's normalization as one layer",
    ),
    Offer(("RotaryEmbedding",), ("StridedSlice",), "a decoder's rotation as one layer"),
    Offer(("CacheUpdate",), ("Concat",), "a decoder's cache, written in place"),
    Offer(
        ("BlockQuantizedFullyConnected",), ("FullyConnected",), "quantized weights that stay packed"
    ),
    Offer(("BlockQuantizedGather",), ("Gather",), "a quantized table that stays packed"),
    Offer(
        ("WorkloadInfo.packed",),
        ("WorkloadInfo.shared", "Supports.constant_inputs"),
        "one packed copy of the weights for all input sizes",
    ),
    Offer(
        ("ITensorHandleFactory.capacity_bytes", "ITensorHandleFactory.largest_block_bytes"),
        ("ITensorHandleFactory.allocator",),
        "plans that fit the device's memory",
    ),
    Offer(("DmaBuf",), ("MemorySource.DMA_BUF",), "a caller's buffer by file descriptor"),
    Offer(
        ("precompile", "BackendCapabilities.may_decline"),
        ("OptimizationViews.add_failed",),
        "giving back only the layers that an engine refuses",
    ),
    Offer(
        ("IDeviceResource", "IBackendInternal.weight_bytes"),
        ("OptimizationViews.add_precompiled",),
        "compiled programs that the host counts and releases",
    ),
)


def offers(inference: Inference) -> list[Finding]:
    """A note for each addition that bears on the plugin. Call it once the checkers have run."""
    symbols, declared = inference.snapshot.symbols, inference.program.plugin.source.api_version
    if declared is None or not declared.is_compatible_with(inference.snapshot.version):
        return []
    notes, latest = [], declared
    for offer in OFFERS:
        first = symbols.get(offer.symbols[0])
        prompt = next((path for path in offer.prompts if path in inference.used), None)
        if first and first.since > declared and prompt and inference.used.isdisjoint(offer.symbols):
            names = " and ".join(map(_short, offer.symbols))
            message = f"it uses {_short(prompt)}; API {first.since.dotted} adds {names}, for "
            message += offer.benefit
            notes.append(Finding(Severity.NOTE, "upgrade", message, symbol=offer.symbols[0]))
            latest = max(latest, first.since)
    fix = f'It runs as it is. To use these, declare "{GROUP_PREFIX}{latest.dotted}".'
    return [*notes[:-1], *(evolve(note, fix=fix) for note in notes[-1:])]


def _short(path: str) -> str:
    return path.rpartition(".")[2]
