"""The classes of size that layers are drawn in."""

from typing import Final

from attrs import evolve, frozen

SMALL_OPERATIONS: Final = 600_000
"""What a kernel that is written as Python loops gets through in good time."""


@frozen(kw_only=True)
class Sizing:
    """Where a layer's lengths are drawn from."""

    channels: tuple[int, ...] = (1, 2, 3, 4, 5, 8, 12, 16, 17, 24, 32, 33)
    """For the axes that kernels vectorise over."""
    lengths: tuple[int, ...] = (1, 2, 3, 3, 4, 5, 6, 7, 9)
    """For the other axes."""
    long: tuple[int, ...] = ()
    """For one axis of either kind, if any."""
    least_bytes: int = 0
    """The size that the input is stretched to."""
    most_elements: int = 12_000
    """The bound on each tensor. The usual one keeps a case within a small device's memory."""
    usual_share: float | None = None
    """How often a choice is the usual one, if that is not left to chance."""

    @property
    def following(self) -> "Sizing":
        """The sizing of a layer that follows one of this, and so is given its input."""
        return evolve(self, long=())

    @property
    def most_operations(self) -> int:
        """The bound on a layer's arithmetic."""
        return SMALL_OPERATIONS * self.most_elements // ORDINARY.most_elements


ORDINARY: Final = Sizing()
CUBE: Final = Sizing(channels=(4,), lengths=(4,))
"""All lengths are equal, so that a layer which uses the wrong axis still has the right shapes."""
_THIN: Final = Sizing(channels=(1, 2, 3, 4), lengths=(1, 1, 2, 3))

IN_CHAINS: Final = (
    *(ORDINARY, ORDINARY, ORDINARY),
    Sizing(channels=(1, 3, 8, 16, 32, 64, 128), lengths=(1, 2, 4, 8, 16)),
    # Mostly just past a power of two, where tiles, vectors and work-groups leave a remainder.
    Sizing(long=(18, 35, 67, 128, 131, 261)),
)
SMALL: Final = (
    *IN_CHAINS,
    CUBE,
    Sizing(long=(18, 35, 67, 256, 261, 515), lengths=_THIN.lengths),
    evolve(_THIN, long=(1031, 1031, 2048, 4099), most_elements=20_000),
    evolve(_THIN, long=(1031, 4099), most_elements=20_000),
)
FAST_PATHS: Final = (
    Sizing(channels=(32, 32, 64), lengths=(4, 8, 8, 16), most_elements=40_000, usual_share=0.7),
    Sizing(channels=(16, 17, 19, 35), lengths=(9, 11, 13), most_elements=20_000, usual_share=0.7),
)
"""Tiles leave no remainder in the first, and leave one in the second."""
HUGE_AXIS: Final = evolve(_THIN, long=(100_003,), most_elements=400_012)
"""Past what a 16-bit index or a launch grid's side can hold."""
LARGE: Final = Sizing(
    channels=(3, 8, 19, 32, 64), least_bytes=280_000, most_elements=600_000, usual_share=0.4
)
"""Past the on-chip memory and the caches that kernels tile for."""
REAL: Final = Sizing(most_elements=2_500_000, usual_share=0.5)
"""For the catalogue's forms, which give their own lengths."""
