from dataclasses import dataclass

import pytest
from omegaconf import OmegaConf

from mmproc import ConfigError, build_processor, registry
from mmproc.processors import BaseProcessor, BatchProcessor, VocabProcessor, param
from support import GOLDEN, spec, vocab_spec


@registry.register_processor("typed")
class Typed(BaseProcessor):
    @dataclass
    class Params:
        languages: list[str] = param("Which to keep.")
        size: tuple[int, int] = param("Height and width.", (1, 1), minimum=1)
        ratio: float = 0.5
        mode: str | None = None

    def __init__(self, *args, **kwargs):
        pass


def test_params_are_parsed_even_without_the_base_init():
    processor = build_processor(spec("typed", languages=["en"], size=[2, 3], ratio=1))
    assert processor.params == Typed.Params(languages=["en"], size=(2, 3), ratio=1.0)
    assert repr(processor) == "Typed(languages=['en'], size=[2, 3], ratio=1, mode=None)"


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ("{languages: [en, no]}", r"params\.languages\.1: expected a string, got False.*quotes"),
        ("languages: []\nsize: (224, 224)", r"params\.size: expected a list of 2.*write \[224, 224\]"),
        ("{languages: [], size: [0, 1]}", "must be at least 1"),
        ("{languages: [], ratio: true}", "expected a number"),
        ("{languages: [], raito: 1}", r"params\.raito: unknown key \(set to 1\)\. Did you mean 'ratio'"),
        ("{}", r"params\.languages: is required\. Which to keep"),
        ("languages: ???", r"params\.languages: needs a value"),
    ],
)
def test_mistakes_are_refused_with_their_path(params, message):
    with pytest.raises(ConfigError, match=message):
        build_processor({"type": "typed", "params": OmegaConf.create(params)})


def test_a_subclass_without_params_of_its_own_is_refused_only_near_misses():
    @registry.register_processor("extended")
    class Extended(VocabProcessor):
        pass

    assert build_processor(vocab_spec(min_length=2) | {"type": "extended"}).config.min_length == 2
    with pytest.raises(ConfigError, match="Did you mean 'max_length'"):
        build_processor(vocab_spec(max_lenght=2) | {"type": "extended"})
    with pytest.raises(ConfigError, match="min_length: unknown key"):
        build_processor(vocab_spec(min_length=2))


def test_keys_beside_params():
    with pytest.warns(UserWarning, match="preprocessor: has no effect"):
        build_processor({"type": "simple_word", "params": None, "preprocessor": {"type": "simple_word"}})
    with pytest.raises(ConfigError, match="Did you mean 'params'"):
        build_processor({"type": "simple_word", "param": {}})


class WithConfig(BaseProcessor):
    def __init__(self, config, *args, **kwargs):
        self.found = config.size, config.get("other", 1), "size" in config, kwargs["data_dir"]


class ConfigOnly(BaseProcessor):
    def __init__(self, config):
        self.found = config.size, 1, True, self.data_dir


class WithStars(BaseProcessor):
    def __init__(self, *args, **kwargs):
        self.found = kwargs["size"], 1, "size" in args[0], kwargs["data_dir"]


class WithKeywords:
    def __init__(self, size, other=1, data_dir=None):
        self.found = size, other, True, data_dir

    def __call__(self, item):
        return item


@pytest.mark.parametrize("cls", [WithConfig, ConfigOnly, WithStars, WithKeywords])
def test_each_style_of_init(cls):
    registry.register_processor("styled")(cls)
    assert build_processor(spec("styled", size=5), data_dir=GOLDEN).found == (5, 1, True, GOLDEN)


def test_an_error_in_a_users_init_keeps_its_type_and_gains_the_path():
    registry.register_processor("styled")(WithStars)
    with pytest.raises(KeyError, match="params: raised while building 'styled'"):
        build_processor("styled")


def test_a_batch_processor_builds_its_own():
    processor = BatchProcessor({"processors": {"words": {"type": "simple_sentence"}, "off": None}})
    assert list(processor.processors) == ["words"]
    assert processor.processors["words"]({"text": "A b"}) == {"text": ["a", "b"]}


def test_a_name_stands_for_the_params_only_where_mmf_allows_it():
    tokenizer = build_processor({"type": "vilt_text_tokenizer", "params": "bert-base-uncased"})
    assert tokenizer.params.from_pretrained == "bert-base-uncased"
    with pytest.raises(ConfigError, match="params: expected a mapping"):
        build_processor({"type": "simple_word", "params": "bert-base-uncased"})
