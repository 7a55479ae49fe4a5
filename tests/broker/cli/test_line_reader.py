import codecs
import io
import os
import threading

import pytest

from queue_runtime_broker.cli.support.line_reader import BadLine, read_lines, read_some

TEXT = 'first\n{"city": "東京 🎉"}\n  kept \u2028 whole\x0c \n'
BODIES = [line.encode() for line in TEXT.split("\n")[:-1]]

SAVED = {
    "plain": TEXT.encode(),
    "no final newline": TEXT[:-1].encode(),
    "byte order mark": TEXT.encode("utf-8-sig"),
    "joined files": b"".join(line.encode("utf-8-sig") for line in TEXT.split("\n")).replace(
        codecs.BOM_UTF8, b"\n" + codecs.BOM_UTF8
    ),
    "CRLF": TEXT.replace("\n", "\r\n").encode(),
    "CR CR LF": TEXT.replace("\n", "\r\r\n").encode(),
    "CR": TEXT.replace("\n", "\r").encode(),
    "blank lines": ("\n" + TEXT.replace("\n", "\n\n \t\r\n")).encode(),
    "UTF-16": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big endian": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "UTF-16 unmarked": TEXT.encode("utf-16-le"),
    "UTF-32": TEXT.encode("utf-32"),
}


def lines(data, *, step=2**20, encoding=None, longest=100):
    file = io.BytesIO(data)
    return [line for line in read_lines(lambda _: file.read(step), encoding, longest) if line]


@pytest.mark.parametrize("step", [1, 7, 2**20])
@pytest.mark.parametrize("form", SAVED)
def test_a_file_reads_the_same_however_it_was_saved_or_arrives(form, step):
    assert [body for _, body in lines(SAVED[form], step=step)] == BODIES


def test_blank_lines_count_towards_line_numbers():
    assert lines(b"\r\na\r\n\r\nb") == [(2, b"a"), (4, b"b")]


def test_a_stray_carriage_return_does_not_split_a_line():
    assert lines(b"10%\r99%\nnext\n") == [(1, b"10%\r99%"), (2, b"next")]


@pytest.mark.parametrize("data", [b"", b"\n", codecs.BOM_UTF8, codecs.BOM_UTF16])
def test_an_empty_file_has_no_lines(data):
    assert lines(data) == []


def test_another_encoding_is_never_guessed():
    data = "fine\ncafé\n".encode("cp1252")
    with pytest.raises(BadLine, match=r"line 2: character 4 .* --encoding"):
        lines(data)
    assert lines(data, encoding="cp1252")[1] == (2, "café".encode())


def test_a_file_cut_off_within_a_character_is_refused():
    with pytest.raises(BadLine, match="line 2"):
        lines("a\n東".encode()[:-1])


def test_the_size_limit_is_exact_and_in_bytes():
    assert lines("é".encode() * 50 + b"\r\n", step=1) == [(1, "é".encode() * 50)]
    with pytest.raises(BadLine, match=r"line 2: .*100 bytes"):
        lines(b"a\n" + "é".encode() * 50 + b"x\n")


def test_an_endless_line_is_refused_without_reading_it_all():
    with pytest.raises(BadLine, match="line 1"):
        list(read_lines(lambda _: b"x" * 64, None, 1000))


def test_a_pause_in_a_non_blocking_pipe_is_not_its_end():
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    with open(reader, "rb", buffering=0) as source, open(writer, "wb", buffering=0) as sink:
        threading.Timer(0.05, sink.write, [b"late"]).start()
        assert read_some(source, 10) == b"late"
