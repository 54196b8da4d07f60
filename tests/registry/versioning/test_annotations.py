import pytest

from nnplug.versioning.annotations import is_within
from nnplug.versioning.catalogue import Catalogue


@pytest.mark.parametrize(
    ("narrow", "wide"),
    [
        ("int", "int | None"),
        ("bool", "float"),
        ("TensorHandle", "ITensorHandle"),
        ("tuple[int, int]", "tuple[int, ...]"),
        ("tuple[Softmax, ...]", "Sequence[Layer]"),
        ("dict[str, int]", "Mapping[str, Any]"),
        ("Callable[[Layer], int]", "Callable[[Softmax], float]"),
    ],
)
def test_a_narrower_type_is_within_a_wider_one_and_not_the_reverse(narrow, wide):
    snapshot = Catalogue.shipped().resolve("1.0")
    assert is_within(narrow, wide, snapshot)
    assert not is_within(wide, narrow, snapshot)
