"""Tables and JSON in the shapes that datasets ship in, under any name."""

import json

import pandas as pd
import pytest

import datasets
from mmproc import ConfigError, DataError
from support import dataset_in

RECORDS = [{"file": f"{i}.jpg", "text": f'a "dog", {i}\nruns'} for i in range(3)]


def read(folder, name, content=None, **entry):
    if content is not None:
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return [dict(sample) for sample in dataset_in(folder, annotations=name, **entry)]


@pytest.mark.parametrize("orient", ["records", "columns", "index", "split", "table", "values"])
@pytest.mark.parametrize("index", [None, [7, 3, 9], ["a.png", "b.png", "c.png"]])
def test_every_layout_of_pandas(tmp_path, orient, index):
    pd.DataFrame(RECORDS, index=index).to_json(tmp_path / "a.json", orient=orient)
    got = read(tmp_path, "a.json", column_names=["file", "text"] if orient == "values" else None)
    assert [{key: record[key] for key in ("file", "text")} for record in got] == RECORDS


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.csv.bz2", "a.tsv.xz"])
def test_tables_that_pandas_writes(tmp_path, name):
    pd.DataFrame(RECORDS).to_csv(tmp_path / name, sep="\t" if "tsv" in name else ",")
    assert read(tmp_path, name) == read(tmp_path, name, stream=True) == RECORDS


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.data"])
def test_what_hugging_face_writes(tmp_path, name, count):
    rows = datasets.Dataset.from_list(RECORDS[:count])
    rows.to_json(tmp_path / name)
    assert read(tmp_path, name) == RECORDS[:count]
    rows.to_json(tmp_path / name, lines=False, indent=count - 1)
    assert read(tmp_path, name) == RECORDS[:count]
    assert read(tmp_path, "b.json", rows.to_dict()) == RECORDS[:count]
    rows.to_parquet(tmp_path / "part-0")
    assert read(tmp_path, "part-0") == RECORDS[:count]


def test_records_under_their_ids(tmp_path):
    gqa = {
        "02930152": {"question": "Who?", "semantic": [{"operation": "select"}]},
        "7": {"question": "Where?", "semantic": []},
    }
    assert read(tmp_path, "a.json", gqa) == [{"__key__": key, **record} for key, record in gqa.items()]
    fields = {"file": "__key__", "texts": "value"}
    assert read(tmp_path, "a.json", {"a.jpg": ["x", "y"], "b.jpg": ["z", "w"]}, fields=fields)[1]["texts"] == ["z", "w"]


def test_an_object_that_could_be_either_is_refused_until_something_tells(tmp_path):
    content = {"cat": {"sound": "meow", "home": "house"}, "cow": {"sound": "moo", "home": "barn"}}
    with pytest.raises(DataError, match="json_by_id or json_by_column"):
        read(tmp_path, "a.json", content)
    assert read(tmp_path, "a.json", fields={"text": "sound"}) == [{"text": "meow"}, {"text": "moo"}]
    assert read(tmp_path, "a.json", format="json_by_id")[1] == {"__key__": "cow", **content["cow"]}
    assert read(tmp_path, "a.json", format="json_by_column")[0] == {"__key__": "sound", "cat": "meow", "cow": "moo"}


@pytest.mark.parametrize("name", ["tokens.txt", "results.token"])
@pytest.mark.parametrize("told", [{}, {"format": "TSV"}, {"delimiter": "\t", "stream": True}])
def test_a_table_under_another_name_with_quotes_as_text(tmp_path, name, told):
    texts = ['" Fifth Ave " , says a sign', "a dog , running", '"Stop"']
    content = "".join(f"1.jpg#{i}\t{text}\n" for i, text in enumerate(texts))
    assert [r["text"] for r in read(tmp_path, name, content, column_names=["id", "text"], **told)] == texts


def test_the_format_key(tmp_path):
    with pytest.raises(ConfigError, match="Set `format`"):
        read(tmp_path, "train.en", "[Music] one\ntwo\n")
    assert read(tmp_path, "train.en", format="txt") == [{"text": "[Music] one"}, {"text": "two"}]
    assert read(tmp_path, "a.txt", '{"id": 1}\n', format="jsonl") == [{"id": 1}]
    with pytest.raises(ConfigError, match="Did you mean 'jsonl'"):
        read(tmp_path, "a.txt", format="jsonlines")


@pytest.mark.parametrize("delimiter", ["\t", ",", ";"])
@pytest.mark.parametrize("names", [["1.jpg", "2.jpg", "3.jpg", "4.jpg"], ["sign", "dog", "pizza", "cat"]])
@pytest.mark.parametrize("order", [1, -1])
def test_stray_quotes_never_merge_rows(tmp_path, delimiter, names, order):
    rows = [("file", "text"), *zip(names, ['"Open all night', "a dog", 'a pizza of 12"', "a cat"], strict=True)]
    content = "".join(delimiter.join(row[::order]) + "\n" for row in rows)
    with pytest.raises(DataError, match=r"line 2: a quote joins .*`quotes: false`"):
        read(tmp_path, "a.csv", content, on_error="skip")
    assert [record["file"] for record in read(tmp_path, "a.csv", quotes=False)] == names
    assert len(read(tmp_path, "a.csv", quotes=True)) == 2


def test_a_quoted_cell_of_several_lines_is_no_stray_quote(tmp_path):
    assert read(tmp_path, "a.csv", 'id,text\n1,"Well\nyes, it is"\n') == [{"id": "1", "text": "Well\nyes, it is"}]


@pytest.mark.parametrize(
    "content",
    [
        'id,text\n1,"a, he said\n2,b 5"\n4,d\n',
        'id\ttext\tlabel\n1\t"a\t0\n2\tb\n3\tc"\t1\n',
        'name,text\na,"Hello\nb,one\nc,one, two\nd,twelve"\n',
    ],
)
def test_stray_quotes_around_rows_that_are_uneven(tmp_path, content):
    with pytest.raises(DataError, match="line 2: a quote joins"):
        read(tmp_path, "a.csv", content)


def test_no_column_or_index_is_lost(tmp_path):
    squad = {"id": ["1", "2"], "answers": [{"text": ["a"]}, {"text": ["b"]}]}
    assert read(tmp_path, "a.json", squad)[1] == {"id": "2", "answers": {"text": ["b"]}}
    frame = pd.DataFrame({"text": ["a", "b"]}, index=["a.jpg", "b.jpg"])
    for name, content in (("a.json", frame.to_json(orient="split")), ("a.csv", frame.to_csv())):
        assert read(tmp_path, name, content)[1] == {"__key__": "b.jpg", "text": "b"}


def test_a_file_with_several_sets_of_records(tmp_path):
    content = {
        "version": 1,
        "taxonomy": [{"name": "dance"}],
        "database": {"0aB7x": {"length": 3}, "9Zz3k": {"length": 4}},
    }
    with pytest.raises(DataError, match="`records_key`"):
        read(tmp_path, "a.json", content)
    assert read(tmp_path, "a.json", records_key="database")[1] == {"__key__": "9Zz3k", "length": 4}
    with pytest.raises(ConfigError, match="Did you mean 'database'"):
        read(tmp_path, "a.json", records_key="databse")
