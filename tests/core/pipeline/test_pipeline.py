import pytest
import torch
from PIL import Image

from mmproc import ConfigError, DataError, ProcessorError, build_loader, registry
from mmproc.core.images.decoding import ImageFile
from mmproc.core.pipeline import stage
from mmproc.processors import KEEP, BaseProcessor, VocabProcessor
from support import GOLDEN, assert_same, chain, dataset_in, dataset_of, spec, vocab_spec

QUESTIONS = [{"question": "the bus", "answer": "one small dog"}]
RESIZE = chain(spec("Resize", size=[8, 8]), "ToTensor")


def register(call, **attributes):
    name = f"made_{len(registry.processors())}"
    registry.register_processor(name)(type(name, (BaseProcessor,), {"__call__": call, **attributes}))
    return {"type": name}


def test_results_merge_into_a_copy_and_none_drops():
    def in_place(self, item):
        item["text"] = item["text"].upper()
        return item

    source = [{"id": 0, "text": "a"}, {"id": 1, "text": "b"}]
    dataset = dataset_of(source, processors={"upper": register(in_place), "filter": spec("drop_ids", ids=[1])})
    assert dataset[:] == [{"id": 0, "text": "A"}, None]
    assert list(dataset) == [dataset[0]]
    assert source[0]["text"] == "a"


def test_inputs_and_outputs_point_a_stage_at_other_keys():
    question = vocab_spec(max_length=2) | {"inputs": {"text": "question"}, "outputs": {"text": "q"}}
    answer = vocab_spec(max_length=3) | {
        "inputs": {"text": "answer"},
        "outputs": {"text": "a", "tokens": None, "length": "a_length"},
    }
    seen = register(lambda self, item: {"seen": list(item)}) | {"inputs": {"x": "q"}}
    sample = dataset_of(QUESTIONS, processors={"one": question, "two": answer, "three": seen})[0]
    assert (sample.q.tolist(), sample.a.tolist()) == ([4, 6], [21, 22, 20])
    assert (sample.tokens, sample.length, sample.a_length, sample.seen) == (["the", "bus"], 2, 3, ["x"])


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"inputs": {"text": "answer"}}, r"processors\.two: would overwrite 'text', the result of 'one'"),
        ({"inputs": {"text": "answer"}, "outputs": {"text": "a"}}, "would overwrite 'tokens'"),
        ({}, "would overwrite 'text'"),
        ({"outputs": {"text": "a", "length": "n"}}, "would read 'tokens', which 'one' has padded"),
        ({"inputs": {"text": "anser"}}, r"two\.inputs\.text: .*Did you mean 'answer'"),
        ({"outputs": {"txt": "a"}}, r"two\.outputs\.txt: .*Did you mean 'text'"),
    ],
)
def test_key_mistakes_are_refused_when_built(second, message):
    processors = {"one": vocab_spec() | {"inputs": {"text": "question"}}, "two": vocab_spec() | second}
    with pytest.raises(ConfigError, match=message):
        dataset_of(QUESTIONS, processors=processors)


def test_a_missing_input_is_refused_when_built():
    with pytest.raises(ConfigError, match=r"processors\.words: the input has no 'text'.*`fields`"):
        dataset_of(QUESTIONS, processors={"words": {"type": "simple_sentence"}})


def test_pipeline_chooses_and_orders_the_stages():
    processors = {"split": {"type": "simple_processor"}, "lower": {"type": "simple_word"}, "never": vocab_spec()}
    assert dataset_of([{"text": "A B?"}], processors=processors, pipeline=["lower", "split"])[0].text == ["a", "b"]


@pytest.mark.parametrize(
    "read",
    [
        lambda item: item["image"],
        lambda item: item.get("image"),
        lambda item: item.pop("image"),
        lambda item: {**item}["image"],
        lambda item: dict(item.items())["image"],
        lambda item: list(item.values())[1],
        lambda item: item.copy()["image"],
        lambda item: (item | {})["image"],
    ],
)
def test_user_code_sees_a_pil_image(photos, read):
    peek = register(lambda self, item: {"is_pil": type(read(item)) is Image.Image})
    assert dataset_in(photos, processors={"peek": peek})[0].is_pil


@pytest.mark.parametrize("call", [lambda self, item: item, lambda self, item: {"wide": item["image"].width}])
def test_an_image_is_decoded_once(photos, monkeypatch, call):
    read, calls = ImageFile.read, []
    monkeypatch.setattr(ImageFile, "read", lambda self: calls.append(1) or read(self))
    dataset_in(photos, processors={"user": register(call), "image_processor": RESIZE})[0]
    assert len(calls) == 1


def test_large_images_go_through_in_parts_with_the_same_result(photos, monkeypatch):
    order = []
    first = register(
        lambda self, item: order.append("decode") or (None if item["id"] == 4 else {"w": item["image"].width})
    )
    last = register(lambda self, item: order.append("done") or {})
    loader = build_loader(dataset_in(photos, processors={"first": first, "resize": RESIZE, "last": last}), 12)
    whole = list(loader)
    order.clear()
    monkeypatch.setattr(stage, "MAX_DECODED_BYTES", 10_000)
    assert_same(list(loader), whole)
    assert order[:4] == ["decode", "decode", "done", "done"]
    assert loader.stats.dropped == {"first": 1}


def test_a_bare_result_replaces_the_one_value_that_was_read():
    source = [{"a": 1, "b": 2}]
    assert dataset_of(source, processors={"p": register(lambda self, item: item["b"] * 5)})[0] == {"a": 1, "b": 10}
    with pytest.raises(ProcessorError, match="returned a bare int"):
        dataset_of(source, processors={"p": register(lambda self, item: item["a"] + item["b"])})[0]
    with pytest.raises(ProcessorError, match="None to drop"):
        dataset_of(source, processors={"p": register(lambda self, item: item["a"] > 1)})[0]


def test_a_batch_path_alone_serves_direct_calls_too():
    @registry.register_processor("halve_even")
    class HalveEven(BaseProcessor):
        def process_batch(self, columns):
            return {"n": [n // 2 for n in columns["n"]], KEEP: [n % 2 == 0 for n in columns["n"]]}

    dataset = dataset_of([{"n": n} for n in range(5)], processors={"halve": {"type": "halve_even"}})
    assert (dataset.halve({"n": 4}), dataset.halve({"n": 3})) == ({"n": 2}, None)
    assert [batch.n.tolist() for batch in build_loader(dataset, 5)] == [[0, 1, 2]]


def test_a_failure_in_a_batch_path_names_the_sample():
    dataset = dataset_of([{"text": "a"}, {"text": None}], processors={"words": vocab_spec()})
    with pytest.raises(DataError, match="stage 'words', sample 1: the text must be a string, not None"):
        list(build_loader(dataset, 2))


class OwnCall(VocabProcessor):
    def __call__(self, item):
        return super().__call__(item) | {"text": torch.tensor([7])}


class OwnHook(VocabProcessor):
    def _map_strings_to_indices(self, tokens):
        return torch.tensor([7])


@pytest.mark.parametrize("cls", [OwnCall, OwnHook])
def test_a_fast_path_never_bypasses_an_override(cls):
    registry.register_processor("own")(cls)
    dataset = dataset_of([{"text": "the bus"}], processors={"p": vocab_spec() | {"type": "own"}})
    assert next(iter(build_loader(dataset))).text.tolist() == [[7]]
    (only,) = dataset.pipeline.stages
    assert not (only.batched or only.deterministic or only.thread_safe)


def test_a_subclass_that_overrides_no_hook_keeps_the_fast_path():
    @registry.register_processor("own")
    class Shorter(VocabProcessor):
        def __init__(self, config, *args, **kwargs):
            super().__init__(config, *args, **kwargs)
            self.max_length = 1

    dataset = dataset_of([{"text": "the bus"}], processors={"p": vocab_spec() | {"type": "own"}})
    assert dataset.pipeline.stages[0].batched and dataset.pipeline.stages[0].thread_safe
    assert dataset[0].text.tolist() == [4]


def test_a_users_preprocessor_is_run_sample_by_sample():
    preprocessor = register(lambda self, item: None if item["text"] == "x" else {"text": [item["text"]]})
    dataset = dataset_of([{"text": "x"}, {"text": "bus"}], processors={"p": vocab_spec(preprocessor=preprocessor)})
    loader = build_loader(dataset, 2, num_workers=1)
    assert loader.workers.kind == "processes"
    assert [batch.text[:, 0].tolist() for batch in loader] == [[6]]


def test_a_stage_that_works_in_place_leaves_a_held_source_alone():
    def in_place(self, item):
        item["tokens"].append("</s>")
        item["inner"]["x"] /= 2
        return item

    source = [{"tokens": ["a"], "inner": {"x": torch.ones(1)}}]
    loader = build_loader(dataset_of(source, processors={"p": register(in_place)}))
    assert [(batch.tokens, batch.inner.x.item()) for _ in range(2) for batch in loader] == [([["a", "</s>"]], 0.5)] * 2


def test_a_field_that_a_stage_takes_as_its_image_is_an_image(photos):
    (photos / "names.txt").write_text("0.jpg\n")
    entry = {"annotations": "names.txt", "images": "img", "fields": {"photo": "text"}}
    dataset = dataset_in(
        photos, processors={"p": RESIZE | {"inputs": {"image": "photo"}, "outputs": {"image": "photo"}}}, **entry
    )
    assert dataset[0].photo.shape == (3, 8, 8)


@pytest.mark.parametrize(
    "encoder", [vocab_spec(), spec("bert_tokenizer", tokenizer_config={"type": "bert-base-uncased"}, max_seq_length=8)]
)
def test_the_questions_tokens_are_not_taken_for_the_words_in_the_image(encoder):
    answers = spec("soft_copy_answer", vocab_file=str(GOLDEN / "answers.txt"), preprocessor={"type": "simple_word"})
    with pytest.raises(ConfigError, match="would take the 'tokens' that 'question' returns"):
        dataset_of(
            [{"text": "what", "tokens": ["exit"], "answers": ["exit"]}],
            processors={"question": encoder, "answer": answers},
        )


def test_an_override_that_would_never_be_called_is_refused():
    registry.register_processor("own")(type("Own", (VocabProcessor,), {"_pad_tokens": lambda self, tokens: tokens}))
    with pytest.raises(ConfigError, match="overrides MMF's `_pad_tokens`, which would never be called"):
        dataset_of([{"text": "a"}], processors={"p": vocab_spec() | {"type": "own"}})
