"""What kernel generators may know about a device. It is plain data, so they need no device."""

from typing import Final, Literal

from attrs import frozen

VECTOR_ALIGNMENT: Final = 16
"""The bytes of a GPU's widest load."""

USUAL_CACHE_BYTES: Final = 512 << 10


@frozen(kw_only=True)
class Target:
    """The kernel family to generate for, and the limits that decide tile sizes."""

    family: Literal["cpu", "gpu"]
    compute_units: int = 1
    max_work_group_size: int = 256
    local_memory_bytes: int = 32 * 1024
    max_buffer_bytes: int | None = None
    """The device's largest buffer, or None where kernels reach memory by address."""

    cache_bytes: int = USUAL_CACHE_BYTES
    """The second-level cache of one of a CPU's cores."""

    x86_features: frozenset[str] = frozenset()
    """The processor's vector extensions, by LLVM's names, where the compiler lets us use them."""

    compute_capability: tuple[int, int] | None = None
    """An NVIDIA device's generation, where inline PTX may be used."""

    is_portable: bool = False
    """Whether the user has ruled out all that is special to one compiler."""

    tf32: bool = False
    """Whether the user lets float32 products round their operands to TF32."""

    aligned: bool = False
    """Whether all the layer's tensors and its scratch start on a multiple of `VECTOR_ALIGNMENT`."""

    def fits_buffer(self, size: int) -> bool:
        """Whether one buffer can hold this many bytes."""
        return self.max_buffer_bytes is None or size <= self.max_buffer_bytes

    @property
    def is_batched(self) -> bool:
        """Whether kernels are functions of the host's processor, many of which share one launch."""
        return bool(self.x86_features)

    @property
    def is_chained(self) -> bool:
        """Whether a GPU's work groups can wait for each other, so kernels can share a launch."""
        return self.family == "gpu" and (self.compute_capability or (0, 0)) >= (7, 0)

    @property
    def group_size(self) -> int:
        """The work items in a GPU's ordinary work group: a power of two."""
        return 1 << (min(128, self.max_work_group_size).bit_length() - 1)

    @property
    def holds_warp(self) -> bool:
        """Whether a work group has the 32 work items that a GPU's merged layers count on."""
        return self.group_size >= 32

    @property
    def items_to_fill(self) -> int:
        """The work items below which a GPU waits on its memory with nothing else to do."""
        return 256 * self.compute_units

    @property
    def lanes(self) -> int:
        """The floats in one of a CPU's vector registers."""
        return 16 if "avx512f" in self.x86_features else 8

    @property
    def registers(self) -> int:
        """The number of a CPU's vector registers."""
        return 32 if "avx512f" in self.x86_features else 16
