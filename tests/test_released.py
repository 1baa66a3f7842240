"""What version 0.1.0 gave and stored: its batches come again, and its files keep opening."""

import json
import shutil

import pytest

from mmproc import ConfigError, export_dataset, load_bundle
from support import assert_same, dataset_in
from support.released import RELEASED, digest_of, field_samples, loaders, text_dataset, write_data

RUNS = json.loads((RELEASED / "loaders.json").read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_data(made := tmp_path_factory.mktemp("released"))
    return made


@pytest.fixture(scope="module")
def built(folder):
    return loaders(folder)


@pytest.mark.parametrize("name", RUNS)
def test_a_seed_gives_the_same_batches(built, name):
    loader = built[name].with_options()
    assert digest_of([*loader, *loader]) == RUNS[name]["batches"]


@pytest.mark.parametrize("name", RUNS)
def test_a_state_of_format_1_resumes(built, name):
    loader = built[name].with_options()
    loader.load_state_dict(RUNS[name]["state"])
    assert RUNS[name]["state"]["version"] == 1 and digest_of(loader) == RUNS[name]["rest"]


def test_a_state_of_format_1_is_refused_for_another_word_list(built, tmp_path):
    write_data(tmp_path)
    (tmp_path / "words.txt").write_text("other")
    with pytest.raises(ConfigError, match=r"a file of '(words|lexicon)' in the dataset has changed"):
        built["buckets"].with_options(dataset=text_dataset(tmp_path)).load_state_dict(RUNS["buckets"]["state"])


def test_a_bundle_gives_the_samples_with_or_without_a_label(folder):
    bundle, dataset = load_bundle(RELEASED / "bundle"), text_dataset(folder, "val")
    record, expected = dataset.raw_sample(5), dataset[5]
    assert_same(bundle(record), expected)
    assert_same(bundle({"text": record.text}), {k: v for k, v in expected.items() if k not in ("id", "targets")})


def test_an_export_gives_back_its_field_types():
    stored = dataset_in(RELEASED, annotations="export_of_fields")
    assert [repr(dict(sample)) for sample in stored] == list(map(repr, field_samples()))


def test_an_unfinished_export_is_continued(folder, tmp_path):
    shutil.copytree(RELEASED / "unfinished_export", tmp_path / "out")
    first, dataset = tmp_path / "out/part-00000-00000.parquet", text_dataset(folder, users=False)
    written = first.stat().st_mtime_ns
    assert export_dataset(dataset, tmp_path / "out").kept == 24 and first.stat().st_mtime_ns == written
    assert_same(list(dataset_in(tmp_path, annotations="out")), list(dataset))
