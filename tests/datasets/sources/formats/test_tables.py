import csv
import gzip
import io
import random

import pytest
import torch

from mmproc import ConfigError, DataError, build_loader
from support import dataset_in, noise

CLEAN = 'id,text,note\n007,"café, at night",NA\n8,"she said ""hi""; left",null\n'
RECORDS = [
    {"id": "007", "text": "café, at night", "note": "NA"},
    {"id": "8", "text": 'she said "hi"; left', "note": "null"},
]


def table(folder, content, name="a.csv", **entry):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return dataset_in(folder, annotations=name, **entry)


def rows(dataset):
    return [dict(sample) for sample in dataset]


def separated(delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(csv.reader(io.StringIO(CLEAN)))
    return text.getvalue()


WAYS = {
    "clean": (CLEAN, {}),
    "byte-order mark": ("\ufeff" + CLEAN.replace("id", '"id"', 1), {}),
    "crlf": (CLEAN.replace("\n", "\r\n"), {}),
    "cr": (CLEAN.replace("\n", "\r"), {}),
    "no last newline": (CLEAN.strip(), {}),
    "blank rows": ("\n,,\n" + CLEAN.replace("\n", "\n\n , ,\n"), {}),
    "semicolons": (separated(";"), {}),
    "tabs named csv": (separated("\t"), {}),
    "bars": (separated("|"), {}),
    "tsv": (separated("\t"), {"name": "a.tsv"}),
    "excel's sep line": ("sep=;\n" + separated(";"), {}),
    "header case and spaces": (CLEAN.replace("id,text,note", " ID ,Text,  NOTE"), {}),
    "spaces around cells": (CLEAN.replace(',"', ', "').replace("NA", " NA "), {}),
    "trailing separators": (CLEAN.replace("\n", ",\n"), {}),
    "pandas' row numbers": ("".join(map("{},{}\n".format, ["", 0, 1], CLEAN.splitlines())), {}),
    "files joined with cat": ("\ufeff" + CLEAN.replace("\n8", "\n\ufeffid,text,note\n8"), {}),
    "upper-case extension": (CLEAN, {"name": "A.CSV"}),
    "gzip": (gzip.compress(CLEAN.encode()), {"name": "a.csv.GZ"}),
    "title": ('The "final set\n\n' + CLEAN, {"skip_rows": 2}),
    "cp1252": (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
    "excel's unicode text": (separated("\t").encode("utf-16"), {"name": "a.tsv", "encoding": "utf-16"}),
    "no header": (CLEAN.partition("\n")[2], {"column_names": ["id", "text", "note"]}),
    "own delimiter": (separated("^"), {"delimiter": "^"}),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_every_way_of_saving_gives_the_same_samples(tmp_path, way, stream):
    content, options = WAYS[way]
    assert rows(table(tmp_path, content, stream=stream, **options)) == RECORDS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("My captions\n" + CLEAN, r"a\.csv, line 2: the row has 3 cells.*`skip_rows`"),
        ("My captions,,\n" + CLEAN, r"a\.csv, line 2: cell 2 holds 'text'.*`skip_rows`"),
        ("# made in May\n# second try\n" + CLEAN, r"a\.csv, line 3.*`skip_rows`"),
        (CLEAN + '9,"two\nlines",x\n10,a,b,c\n', r"a\.csv, line 6: the row has 4 cells.*has 3"),
        (CLEAN + "9,a\n", r"a\.csv, line 4: the row has 2 cells"),
        (CLEAN + '9,"open,x\n10,a,b\n', r"a\.csv, line 4: a quote is misplaced"),
        ("text,Text\na,b\n", r"a\.csv, line 1.*2 columns named 'text'"),
        (CLEAN.encode("cp1252"), r"a\.csv, line 2.*not UTF-8.*`encoding`"),
        (CLEAN.encode("utf-16"), r"a\.csv is not UTF-8.*`encoding`"),
        (CLEAN.encode("utf-16-le"), r"a\.csv is not UTF-8.*`encoding`"),
        ("id,text\n", "there are no records"),
        ("", "there are no records"),
    ],
)
def test_a_bad_table_is_refused_when_built(tmp_path, content, message):
    with pytest.raises((DataError, ConfigError), match=message):
        table(tmp_path, content)


def test_a_title_as_wide_as_the_table_shows_as_a_missing_column(tmp_path):
    with pytest.raises(ConfigError, match=r"no column 'text'.*`skip_rows`"):
        table(tmp_path, "Captions,May,final\n" + CLEAN, fields={"text": "text"})


@pytest.mark.parametrize("stream", [False, True])
def test_a_ragged_row_can_be_skipped_but_a_title_cannot(tmp_path, stream, caplog):
    loader = build_loader(table(tmp_path, CLEAN + "9,a\n10,b,c\n", on_error="skip", stream=stream), 8)
    assert [batch.id for batch in loader] == [["007", "8", "10"]]
    assert "a.csv, line 4" in caplog.text
    with pytest.raises(DataError, match="`skip_rows`"):
        table(tmp_path, "Title\n" + CLEAN, on_error="skip", stream=stream)


def test_quotes_as_plain_text(tmp_path):
    content, options = '"Stop" says a sign\t1.jpg\n', {"name": "a.tsv", "column_names": ["text", "url"]}
    with pytest.raises(DataError, match="`quotes: false`"):
        table(tmp_path, content, quotes=True, **options)
    assert table(tmp_path, content, **options)[0].text == '"Stop" says a sign'


def test_one_column(tmp_path):
    assert [s.text for s in table(tmp_path, 'text\na; b\n"c, d"\ntext\n')] == ["a; b", "c, d", "text"]


def test_what_the_csv_module_writes_is_read_back(tmp_path):
    draw = random.Random(0)
    for _ in range(40):
        cells = [["x" + "".join(draw.choices(',;|\t"\n é', k=4)) + "x" for _ in "abc"] for _ in range(4)]
        text = io.StringIO()
        quoting = draw.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
        csv.writer(text, delimiter=draw.choice(",;|\t"), quoting=quoting).writerows([["a", "b c", "d"], *cells])
        assert [list(sample.values()) for sample in table(tmp_path, text.getvalue())] == cells


def test_image_names_stay_text_and_may_have_backslashes(tmp_path):
    (tmp_path / "img").mkdir()
    noise(5, 7).save(tmp_path / "img" / "0012", "PNG")
    noise(6, 7).save(tmp_path / "img" / "B.JPG")
    dataset = table(tmp_path, "File Name\n0012\n..\\img\\B.JPG\n", images="img", fields={"image": "File Name"})
    assert [sample.image.height for sample in dataset] == [5, 6]


def typed(folder, cells, dtype, **spec):
    content = "n;other\n" + "".join(f"{cell};x\n" for cell in cells)
    return next(iter(build_loader(table(folder, content, fields={"n": {"dtype": dtype, **spec}}), 8))).n


def test_declared_types(tmp_path):
    large = 2**62 + 1
    assert typed(tmp_path, ["007", "1.0", large, "2.000e+00", "TRUE"], "int64").tolist() == [7, 1, large, 2, 1]
    assert torch.equal(typed(tmp_path, ["1e-3", 2**70], "float32"), torch.tensor([1e-3, 2.0**70]))
    assert typed(tmp_path, ['["a", 1]'], "json") == [["a", 1]]
    assert typed(tmp_path, ["12"], "str", pattern="COCO_{:06d}.jpg") == ["COCO_000012.jpg"]


@pytest.mark.parametrize(
    ("cell", "dtype"),
    [
        *[(cell, "int64") for cell in ("", "NA", "1.5", "1_2", 2**63, 2**70, "1.23457E+11", "9007199254740993.0")],
        *[(cell, "float32") for cell in ("12,5", "1,234.5", "1 234", "1e60")],
        ("['a']", "json"),
    ],
)
def test_a_value_that_would_change_names_its_line(tmp_path, cell, dtype):
    with pytest.raises(DataError, match=rf"a\.csv, line 3.*cannot be read as {dtype}"):
        typed(tmp_path, ["1", cell], dtype)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoding": "ansii"}, r"made\.encoding: unknown encoding"),
        ({"delimiter": "\\t"}, r"made\.delimiter: must be one character"),
        ({"fields": {"id": {"pattern": "{id}.jpg"}}}, r"fields\.id\.pattern: needs one"),
        ({"name": "a.json", "skip_rows": 1}, r"`skip_rows` is set, but has no meaning for .*a\.json"),
        ({"name": "a.xlsx"}, "cannot tell the format"),
    ],
)
def test_mistaken_options(tmp_path, options, message):
    with pytest.raises(ConfigError, match=message):
        table(tmp_path, CLEAN, **options)
