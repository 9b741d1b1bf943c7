import pytest

from sparkdl_sync.errors import UsageError
from sparkdl_sync.text import decode_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("label", ["dog", "café", "€", "°", "œuf ™"])
def test_a_list_is_read_in_each_encoding_that_editors_save(label, encoding):
    text = f"img/0.jpg,{label}\nimg/1.jpg,{label}\n"
    assert decode_text(text.encode(encoding), "list.csv") == text


@pytest.mark.parametrize("label", ["猫", "قط", "кошка", "🐱"])
def test_utf_8_is_not_taken_for_cp1252_however_little_it_looks_like_prose(label):
    text = "".join(f"img/{number}.jpg,{label}\n" for number in range(5))
    assert decode_text(text.encode(), "list.csv") == text


def test_bytes_that_are_valid_in_no_such_encoding_are_refused_by_name():
    with pytest.raises(UsageError, match=r"list\.csv is not text.*Save it as UTF-8"):
        decode_text("1.jpg,犬、猫\n".encode("shift_jis"), "list.csv")
