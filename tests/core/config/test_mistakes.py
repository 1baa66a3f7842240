"""All of a config's mistakes come at once, each with its file and line."""

import pickle
import random
import re

import pytest

from mmproc import ConfigError, build_dataset, load_config

SOUND = """\
dataset_config:
  d:
    annotations: train.jsonl
    on_error: raise
    fields:
      image: image
      text: text
      id: {column: id, dtype: int64}
    processors:
      words: {type: simple_sentence}
      picture:
        type: torchvision_transforms
        params:
          fuse: true
          transforms:
            - {type: Resize, params: {size: 8, interpolation: bicubic}}
            - {type: RandomHorizontalFlip, params: {p: 0.5}}
            - ToTensor
    collate: {text: list}
    seed: 0
"""
# What is mistyped: the line, and the end of its path with the mend.
SLIPS = {
    ("on_error: raise", "on_error: rase"): (4, "on_error: expected.*Did you mean 'raise'"),
    ("text: text", "text: txt"): (7, "fields.text: .*Did you mean 'text'"),
    ("int64", "int46"): (8, "fields.id.dtype: .*Did you mean 'int"),
    ("simple_sentence", "simple_sentense"): (10, "words.type: .*Did you mean 'simple_sentence'"),
    ("bicubic", "bicubik"): (16, "0.params.interpolation: .*Did you mean 'bicubic'"),
    ("p: 0.5", "p: 5"): (17, "1.params.p: .*from 0 to 1"),
    ("ToTensor", "ToTenser"): (18, "transforms.2: .*Did you mean 'ToTensor'"),
    ("text: list", "text: lists"): (19, "collate.text: .*Did you mean 'list'"),
    ("seed: 0", "sead: 0"): (20, "sead: .*Did you mean 'seed'"),
}


def error_of(folder, text, overrides=(), split="train"):
    (folder / "c.yaml").write_text(text)
    with pytest.raises(ConfigError) as caught:
        build_dataset(load_config(folder / "c.yaml", overrides), split=split)
    return caught.value


@pytest.mark.parametrize("seed", range(12))
def test_each_slip_is_reported_once_and_nothing_else(photos, seed):
    slips, text = random.Random(seed).sample(list(SLIPS), 1 + seed % len(SLIPS)), SOUND
    for slip in slips:
        text = text.replace(*slip)
    error = error_of(photos, text)
    assert len(error.mistakes) == len(slips)
    for line, rest in map(SLIPS.get, slips):
        assert re.search(rf"c\.yaml, line {line}: dataset_config\.d\.\S*{rest}", str(error))
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_a_mistyped_key_is_not_also_a_missing_one(photos):
    error = error_of(photos, SOUND.replace("size: 8", "sise: 8").replace("annotations", "anotations"))
    assert [mistake.path[-1] for mistake in error.mistakes] == ["anotations", "sise"]


def test_a_stage_that_lacks_its_input_is_found_beside_other_mistakes(photos):
    error = error_of(photos, SOUND.replace("text: text", "caption: text").replace("ToTensor", "Tensor"))
    assert [mistake.path[3] for mistake in error.mistakes] == ["picture", "words"]


def test_the_place_is_the_one_that_wins_the_merge(photos, monkeypatch):
    monkeypatch.chdir(photos)
    (photos / "base.yaml").write_text(SOUND.replace("seed: 0", "seed: none"))
    text = """\
includes: [base.yaml]
dataset_config:
  d:
    splits:
      val:
        processors: {picture: {params: {transforms: [{type: Resize}]}}}
"""
    error = error_of(photos, text, ["dataset_config.d.on_error=never"], "val")
    places = {mistake.path[-1]: str(mistake).partition(":")[0] for mistake in error.mistakes}
    assert places == {"seed": "base.yaml, line 20", "on_error": "in an override", "size": "c.yaml, line 6"}


def test_all_bad_overrides_are_listed(photos):
    assert len(error_of(photos, SOUND, ["sead=1", "dataset_config.e.seed=1"]).mistakes) == 2


@pytest.mark.parametrize("name", ["trian", "training", "Train"])
def test_a_mistyped_training_split(photos, name):
    text = SOUND.replace("train.jsonl", "{train: train.jsonl}") + f"    splits: {{{name}: {{seed: 1}}}}"
    assert "Did you mean 'train'?" in str(error_of(photos, text))


@pytest.mark.parametrize(
    ("steps", "mend"),
    [
        ("- {type: Normalize, params: [0.5, 0.5]}\n            - ToTensor", "after ToTensor"),
        ("- {type: Normalize, params: [[1, 1], [1, 1, 1]]}", "as many values"),
    ],
)
def test_a_normalize_that_cannot_work(photos, steps, mend):
    assert re.search(f"line 18: .*{mend}", str(error_of(photos, SOUND.replace("- ToTensor", steps))))
