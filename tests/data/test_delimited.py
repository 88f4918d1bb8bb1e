"""Which row of a table is its header."""

import pytest

from hybridrl.data import read_records


def records(write, text):
    return [record for _, record in read_records([write(text.encode(), "a.csv")], "key")]


@pytest.mark.parametrize("title", ["", "My table\n\n"])
@pytest.mark.parametrize(
    "lines",
    [
        ["q,kind", "cat,text", "dog,image"],
        ["q,kind", "cat,image", "Why?,Question", "dog,image"],
        ["q,kind,form", "cat,question,text", "dog,question,text"],
        ["id,kind,form", "1,question,text", "2,riddle,image"],
        ["q,kind", "a;text,b", "c,d"],
    ],
)
def test_a_value_that_is_a_known_name_does_not_make_a_header(write, title, lines):
    header, *rows = (line.split(",") for line in lines)
    assert records(write, title + "\n".join(lines)) == [dict(zip(header, row, strict=True)) for row in rows]


def test_nor_does_it_in_a_single_column(write):
    assert records(write, "word\ncat\ntext\ndog\n") == [{"word": word} for word in ("cat", "text", "dog")]


@pytest.mark.parametrize(
    ("note", "other"),
    [("Author,Al", "answer"), ("Made by Al, in May", "level"), ("Exported,2024-05-01", "level"), ("By:,Al", "level")],
)
def test_a_note_as_wide_as_the_table_is_skipped(write, note, other):
    assert records(write, f"{note}\nquestion,{other}\na,1\n") == [{"question": "a", other: "1"}]
