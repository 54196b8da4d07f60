import numpy as np
import pytest

from nnplug import InputError
from nnplug.cli.feeds.labels import best_classes, read_labels, score_rows

NAMES = {0: "tench, Tinca", 1: "café", 2: "10 speed"}
PLAIN = "tench, Tinca\ncafé\n10 speed\n"


@pytest.fixture
def labels(tmp_path):
    def read(data):
        (tmp_path / "labels").write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_labels(tmp_path / "labels")

    return read


@pytest.mark.parametrize(
    "data",
    [
        PLAIN,
        PLAIN.strip(),
        PLAIN.replace("\n", " \r\n") + "\r\n\r\n",
        PLAIN.replace("\n", "\r"),
        *(PLAIN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")),
        *(PLAIN.encode(name) for name in ("utf-32", "cp1252")),
        *(
            "\n".join(f"{index}{separator}{name}" for index, name in NAMES.items())
            for separator in (" ", "  ", "\t", ":", ": ", ",", ";", ". ")
        ),
        'index,label\n2,10 speed\n0,"tench, Tinca"\n1,café\n',
        '0,"tench, Tinca",\n1,café,\n2,10 speed,\n',
        "Label;Index;Checked\n;;\ntench, Tinca;0;y\ncafé;1;n\n10 speed;2;y\n",
        'index,mid,display_name\n0,/m/a,"tench, Tinca"\n1,/m/b,café\n2,/m/c,10 speed\n',
        "{0: 'tench, Tinca',\n 1: 'café',\n 2: '10 speed',}",
        '{"café": 1, "tench, Tinca": 0, "10 speed": 2}',
        '["tench, Tinca", "caf\\u00e9", "10 speed"]',
        '{"id2label": {"1": "café", "0": "tench, Tinca", "2": "10 speed"}}',
    ],
)
def test_every_spelling_gives_the_same_labels(labels, data):
    assert labels(data).for_classes(3) == (NAMES, None)


@pytest.mark.parametrize("names", [["0", "1", "2"], ["20 km/h", "30 km/h"], ["0.5", "1.5"]])
def test_labels_that_begin_with_numbers_are_not_an_index(labels, names):
    assert labels("\n".join(names)).for_classes(len(names)) == (dict(enumerate(names)), None)


def test_labels_in_brackets_are_not_a_document(labels):
    assert labels("[PAD]\n[UNK]").for_classes(2) == ({0: "[PAD]", 1: "[UNK]"}, None)


def test_a_json_label_may_be_empty_null_or_a_list(labels):
    text = '{"0": "", "1": null, "2": ["n01440764", "tench"]}'
    assert labels(text).for_classes(3) == ({0: "", 1: "", 2: "n01440764 tench"}, None)


@pytest.mark.parametrize("text", ['{"architectures": ["ResNet"]}', '[\n"cat",\n"dog"'])
def test_other_json_is_not_taken_for_lines(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(InputError, match="not a JSON list of labels"):
        read_labels(tmp_path / "config.json")


def test_an_index_may_leave_gaps(labels):
    assert labels("0 person\n3 car").for_classes(4) == ({0: "person", 3: "car"}, None)


def test_a_blank_line_is_a_class_with_no_name_where_the_count_says_so(labels):
    assert labels("a\n\nb\n").for_classes(3) == ({0: "a", 1: "", 2: "b"}, None)
    assert labels("a\n\nb\n").for_classes(2) == ({0: "a", 1: "b"}, None)


@pytest.mark.parametrize("text", ["background\ncat\ndog", "1 cat\n2 dog", "0 ???\n1 cat\n2 dog"])
def test_a_shift_by_one_is_reported(labels, text):
    names, assumption = labels(text).for_classes(2)
    assert names == {0: "cat", 1: "dog"}
    assert assumption


@pytest.mark.parametrize("text", ["cat", "Animals\ncat\ndog", "0 cat\n5 dog"])
def test_another_count_does_not_fit(labels, text):
    assert labels(text).for_classes(2) is None


@pytest.mark.parametrize("data", [b"", b"\n \n", b"\x89PNG\0\0\x81"])
def test_a_file_with_no_labels_is_refused(labels, data):
    with pytest.raises(InputError, match="holds no labels"):
        labels(data)


def test_scores_are_found_along_the_one_long_axis():
    assert score_rows(np.zeros((2, 10, 1, 1))).shape == (2, 10)
    assert score_rows(np.zeros(10)).shape == (1, 10)
    assert score_rows(np.zeros((1, 10, 4))) is None


def test_ties_keep_their_order_and_nan_comes_last():
    assert best_classes(np.array([np.nan, 1, 3, 3]), 4) == [2, 3, 1, 0]
