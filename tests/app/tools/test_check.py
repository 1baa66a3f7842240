import json
from typing import NamedTuple

import pytest
import yaml

from mmproc import registry
from mmproc.processors import VocabProcessor
from support import chain, spec, vocab_spec, write_jsonl


@pytest.fixture
def config(photos):
    processors = {
        "filter": spec("drop_ids", ids=[9, 10]),
        "words": vocab_spec(max_length=3),
        "resize": chain(spec("Resize", size=[4, 4]), "ToTensor"),
    }
    entry = {"annotations": "train.jsonl", "processors": processors, "cache": {"dir": "cache"}, "max_errors": 1}
    (photos / "c.yaml").write_text(yaml.safe_dump({"dataset_config": {"d": entry}}, sort_keys=False))
    return photos / "c.yaml"


def report_of(output):
    return json.JSONDecoder().raw_decode(output)[0]


def test_a_sound_dataset_passes_with_its_token_shares(mmproc, config):
    texts = ["the bus", "the unheard bus stops here"]
    write_jsonl(
        config.parent / "train.jsonl", [{"id": i, "image": "img/0.jpg", "text": t} for i, t in enumerate(texts)]
    )
    status, output = mmproc("check", config)
    assert status == 0 and "words: 7 tokens, 28.6% unknown, 28.6% cut off" in output and "No faults." in output
    assert not (config.parent / "cache").exists()


@pytest.mark.parametrize("workers", [0, 2])
def test_every_fault_is_listed(mmproc, config, workers):
    folder = config.parent
    (folder / "img" / "1.jpg").unlink()
    (folder / "img" / "2.jpg").write_bytes((folder / "img" / "2.jpg").read_bytes()[:900])
    lines = (folder / "train.jsonl").read_text().splitlines()
    lines[3], lines[5] = "[not json", lines[5].replace('"id": 5', '"id": "five"')
    (folder / "train.jsonl").write_text("\n".join(lines))

    status, output = mmproc("check", config, "--json", "--batch-size", 4, "--workers", workers)
    report = report_of(output)
    assert (status, report["ok"], report["read"], report["dropped"]) == (1, False, 12, {"filter": 2})
    assert report["faults_by_cause"] == {"missing image": 1, "damaged image": 1, "bad record": 1}
    signs = ["line 4", "1.jpg: No such file", "2.jpg: it is truncated", "cannot collate field 'id'"]
    assert all(sign in fault for sign, fault in zip(signs, report["faults"], strict=True))
    status, output = mmproc("check", config, "--batch-size", 4)
    assert status == 1 and "4 faults." in output and all(sign in output for sign in signs)


def test_long_advice_is_given_once(mmproc, config):
    unlike = "dataset_config.d.processors.resize.params.transforms=[ToTensor]"
    status, output = mmproc("check", config, unlike, "--batch-size", 4)
    assert status == 1 and output.count("field 'image'") == 3 and output.count("Give pictures one size") == 1


def test_keeping_nothing_is_a_fault(mmproc, config):
    status, output = mmproc("check", config, "dataset_config.d.processors.filter.params.every=1")
    assert status == 1 and "no sample was kept" in output and "dropped by filter: 12" in output


def test_a_transformer_tokenizers_shares(mmproc, config):
    write_jsonl(config.parent / "train.jsonl", [{"text": "two \U0001f436 dogs run", "text_b": "far"}, {"text": "a"}])
    tokenizer = spec("bert_tokenizer", tokenizer_config={"type": "bert-base-uncased"}, max_seq_length=6)
    config.write_text(
        yaml.safe_dump({"dataset_config": {"d": {"annotations": "train.jsonl", "processors": {"t": tokenizer}}}})
    )
    counts = report_of(mmproc("check", config, "--json", "--batch-size", 1)[1])["tokens"]["t"]
    assert (counts["total"], counts["unknown"], counts["cut_off"]) == (6, 1, 2)


def test_a_tokenizers_own_statistics_stay_apart_from_its_token_counts(mmproc, config):
    @registry.register_processor("vocab", replace=True)
    class Reporting(VocabProcessor):
        def __call__(self, item):
            self.report(Calls(1))
            return super().__call__(item)

    status, output = mmproc("check", config, "--workers", 0)
    assert status == 0 and "words: Calls(count=10)" in output and "% unknown" in output


class Calls(NamedTuple):
    count: int

    def merge(self, other):
        return Calls(self.count + other.count)


def test_a_batch_that_cannot_be_collated_is_a_fault_by_itself(mmproc, tmp_path):
    write_jsonl(tmp_path / "train.jsonl", [{"label": 1}, {"label": None}])
    (tmp_path / "c.yaml").write_text("dataset_config: {d: {annotations: train.jsonl}}")
    status, output = mmproc("check", tmp_path / "c.yaml")
    assert status == 1 and "cannot collate field 'label'" in output
