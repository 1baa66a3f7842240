import pytest

from mmproc import ConfigError, build_dataset, build_processor, load_config
from mmproc.core.config.values import to_plain

BASE = """
size: 8
dataset_config:
  memes:
    data_dir: data
    processors:
      text_processor: {type: vocab, params: {max_length: "${size}", other: 1}}
      image_processor: {type: torchvision_transforms, params: {transforms: [{type: Resize, params: {size: 4}}]}}
"""
TEXT = "dataset_config.memes.processors.text_processor"


@pytest.fixture
def base(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base" / "base.yaml").write_text(BASE)
    return tmp_path / "base" / "base.yaml"


def text_entry(config):
    return to_plain(config.dataset_config.memes.processors.text_processor)


def test_includes_merge_and_paths_stay_relative_to_the_file_that_states_them(base, tmp_path):
    (tmp_path / "top.yaml").write_text(
        "includes: [base/base.yaml]\nsize: 3\n"
        "dataset_config: {memes: {processors: {text_processor: {params: {other: 2}}}}}"
    )
    config = load_config(tmp_path / "top.yaml")
    assert text_entry(config) == {"type": "vocab", "params": {"max_length": 3, "other": 2}}
    assert config.dataset_config.memes.data_dir == str(tmp_path / "base" / "data")


def test_an_overridden_path_is_relative_to_the_working_directory(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("elsewhere", "data", "2017", "007"):
        config = load_config(base, [f"dataset_config.memes.data_dir={folder}"])
        assert config.dataset_config.memes.data_dir == str(tmp_path / folder)


def test_data_dir_defaults_to_the_configs_folder(tmp_path):
    (tmp_path / "c.yaml").write_text("dataset_config: {d: {annotations: a.jsonl}}")
    assert load_config(tmp_path / "c.yaml").dataset_config.d.data_dir == str(tmp_path)


def test_without_data_dir_paths_go_by_the_file_that_names_the_data(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "d.yaml").write_text("dataset_config: {d: {annotations: a.jsonl}}")
    (tmp_path / "top.yaml").write_text("includes: [data/d.yaml]\ndataset_config: {d: {seed: 1}}")
    assert load_config(tmp_path / "top.yaml").dataset_config.d.data_dir == str(tmp_path / "data")


def test_a_folder_that_is_overridden_through_a_reference(base, tmp_path, monkeypatch):
    base.write_text("env: {data_dir: a}\ndataset_config: {d: {data_dir: '${env.data_dir}/sets'}}")
    monkeypatch.chdir(tmp_path)
    assert load_config(base).dataset_config.d.data_dir == str(tmp_path / "base/a/sets")
    assert load_config(base, ["env.data_dir=b"]).dataset_config.d.data_dir == str(tmp_path / "b/sets")


def test_overrides_are_typed_and_reach_into_lists(base):
    steps = "dataset_config.memes.processors.image_processor.params.transforms"
    config = load_config(base, [f"{TEXT}.params.other=null", f"{steps}[0].params.size=[5, 6]", "size=2"])
    assert text_entry(config)["params"] == {"max_length": 2, "other": None}
    assert config.dataset_config.memes.processors.image_processor.params.transforms[0].params.size == [5, 6]


@pytest.mark.parametrize("order", [1, -1])
def test_a_new_type_drops_the_old_params(base, order):
    config = load_config(base, [f"{TEXT}.type=fasttext", f"{TEXT}.params.model_file=m.bin"][::order])
    assert text_entry(config) == {"type": "fasttext", "params": {"model_file": "m.bin"}}
    assert text_entry(load_config(base, [f"{TEXT}.type=vocab"]))["params"]["other"] == 1


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("dataset_config.meme.data_dir=x", "no dataset 'meme'. Did you mean 'memes'"),
        ("dataset_confg.memes.data_dir=x", "Did you mean 'dataset_config'"),
        ("size", "should look like key.path=value"),
        ("size=[1,", "size: cannot be set"),
        ("dataset_config.memes.processors.image_processor.params.transforms.5.type=X", "cannot be set"),
    ],
)
def test_bad_overrides(base, override, message):
    with pytest.raises(ConfigError, match=message):
        load_config(base, [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: [1,\nb: 2", r"c\.yaml.*\n.*line"),
        ("a: 1\na: 2", "duplicate key"),
        ("- 1", "must hold a mapping"),
        ("includes: [c.yaml]", "include each other"),
        ("includes: [d.yaml]", "'d.yaml' was not found"),
        ("a: !!python/object/apply:os.getcwd []", "not a valid config"),
    ],
)
def test_bad_files(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        load_config(tmp_path / "c.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(base, encoding):
    expected = load_config(base)
    base.write_bytes(BASE.replace("\n", "\r\n").encode(encoding))
    assert load_config(base) == expected


def test_a_missing_value_says_how_to_set_it():
    with pytest.raises(ConfigError, match=r"needs a value.*dataset_config\.coco_captions\.data_dir=\.\.\."):
        build_dataset(load_config("coco_captions"))


def test_a_broken_reference_names_its_key():
    with pytest.raises(ConfigError, match=r"dataset_config\.d\.data_dir: .*nowhere"):
        build_dataset({"dataset_config": {"d": {"data_dir": "${nowhere}"}}})


@pytest.mark.parametrize("text", ["cost ${a}", r"back\${slash}", "${", "plain\\"])
def test_a_resolved_param_is_not_resolved_again(text):
    assert build_processor({"type": "drop_ids", "params": {"note": text}}).config.note == text


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("splits", {"val": {"processors": {}}}),
        ("processors", {"p": "simple_word"}),
        ("on_error", "skip"),
        ("cache", {"dir": "c"}),
    ],
)
def test_a_key_of_an_entry_is_refused_above_it(key, value):
    for config in ({"dataset_config": {"d": {}}, key: value}, {"dataset_config": {"d": {}, key: value}}):
        with pytest.raises(ConfigError, match=f"{key}: has no effect here. Move it into dataset_config.d"):
            build_dataset(config, "d", source=[{"text": "a"}])


def test_such_a_key_may_stand_there_if_it_is_used_or_means_something_else():
    block = {"p": "simple_sentence"}
    for entry, top in (({"processors": "${processors}"}, {}), ({"processors": block}, {"splits": [8, 2], "seed": 3})):
        config = {"dataset_config": {"d": entry}, "processors": block, **top}
        assert build_dataset(config, source=[{"text": "a b"}])[0].text == ["a", "b"]


def test_a_forgotten_split_name_is_refused():
    with pytest.raises(ConfigError, match=r"splits\.processors: stands where a split's name belongs"):
        build_dataset({"dataset_config": {"d": {"splits": {"processors": {"p": None}}}}}, source=[{"text": "a"}])
