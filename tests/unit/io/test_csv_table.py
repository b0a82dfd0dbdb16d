from pathlib import Path

import pytest

from rocmtune.core.errors import InputError
from rocmtune.core.io.csv_table import CsvReader, commonest_delimiter, lines_in


def reader_of(text, **options):
    def header_delimiter(line):
        return commonest_delimiter(line) if "name" in line else None

    return CsvReader(Path("t.csv"), lines_in(text), header_delimiter, **options)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_rows_keep_their_line_numbers_under_a_title(delimiter, ending):
    text = 'Times, by kernel\n\nname|us\na|1\n"b\nc"| 2\n'
    reader = reader_of(text.replace("|", delimiter).replace("\n", ending))
    assert list(reader.rows(with_header=True)) == [
        (3, ["name", "us"]),
        (4, ["a", "1"]),
        (6, ["b\nc", "2"]),
    ]


def test_a_table_whose_header_comes_too_late_has_no_rows():
    reader = reader_of("title\nnote\nname,us\na,1\n", within=2)
    assert reader.header_line is None
    assert list(reader.rows()) == []


def test_a_stray_quote_is_reported_with_its_file_and_line():
    with pytest.raises(InputError, match=r"^t\.csv, line 4: ',' expected after"):
        list(reader_of('title\nname,us\na,1\n"b"c,2\n').rows())
