import torch

from support import spec
from support.cases import Case
from support.cases.basics import TEXTS, TOKENS
from support.tiny_models import tiny_bert, tiny_encoder

PAIRS = [
    {"text_a": "the old harbour and the bus", "text_b": "which bus stops near", "is_correct": 0},
    {"text_a": "one small boat"},
    {"text_a": "", "text_b": None},
]
SENTENCES = [{"text": ["the bus", "", "one small boat"]}, {"text": "the old harbour"}]
POOLED = [item | {"text_b": "bus", "random_captions": ["a b", "c"], "random_labels": ["d", "e f"]} for item in TEXTS]
ANSWERS = [
    {"answers": answers, "tokens": ["Yes", "old", "bus", "bus"]}
    for answers in (["Yes", "no?", "bus"], ["old bus", "Blue", "blue"], ["?", "寿司", "nowhere"])
]
BATCHES = [{"input_ids": torch.arange(40).view(4, 10), "length": torch.tensor([10, 3, 0, 7])}]
VQA = {"vocab_file": "answers.txt", "preprocessor": {"type": "simple_word"}}
M4C = VQA | {"vocab_file": "m4c_words.txt", "num_answers": 3, "max_length": 4, "max_copy_steps": 3}


def configured(name, inputs, **params):
    def build(folder):
        return spec(name, tokenizer_config={"type": tiny_bert(folder)}, max_seq_length=8, **params)

    return Case(build, inputs, name)


def pretrained(name, inputs, **params):
    return Case(lambda folder: spec(name, from_pretrained=tiny_bert(folder), **params), inputs, name)


CASES = [
    configured("bert_tokenizer", TEXTS),
    configured("bert_tokenizer", PAIRS, mask_probability=0.5),
    configured("roberta_tokenizer", TOKENS),
    configured("masked_token", PAIRS, mask_probability=0.5),
    configured("masked_roberta_tokenizer", PAIRS),
    configured("multi_sentence_bert_tokenizer", SENTENCES, mask_probability=0.5),
    configured("multi_sentence_roberta_tokenizer", TEXTS, fusion="stack"),
    pretrained("vilt_text_tokenizer", TEXTS),
    pretrained("uniter_text_tokenizer", PAIRS, mask_probability=0.5),
    pretrained("vinvl_text_tokenizer", TEXTS),
    pretrained("vinvl_text_tokenizer", POOLED, corrupt_probability=0.8, corrupt_caption_probability=0.5),
    Case(spec("masked_token_targets", vocab_size=40, mask_index=3), BATCHES, on_batches=True),
    Case(
        lambda folder: spec("transformer_sentence_vector", model=tiny_encoder(folder)),
        TEXTS,
        "transformer_sentence_vector",
    ),
    Case(spec("evalai_answer"), TEXTS),
    *(Case(spec("phoc", max_length=length), TOKENS) for length in (4, None)),
    Case(spec("caption", vocab={"type": "random", "vocab_file": "words.txt"}), [[1, 5, 2], torch.tensor([6, 3])]),
    Case(spec("vqa_answer", **VQA), [*ANSWERS, {"answers": []}, {"answer_tokens": ["no"] * 12}]),
    Case(spec("multi_hot_answer_from_vocab", **VQA), ANSWERS),
    Case(spec("soft_copy_answer", max_length=3, context_preprocessor={"type": "simple_word"}, **VQA), ANSWERS),
    Case(spec("graph_vqa_answer", graph_vocab_file="graph_vocab.pth", concat_scores=True, **VQA), ANSWERS),
    *(Case(spec(name, **M4C), [*ANSWERS, {"answers": [], "tokens": []}]) for name in ("m4c_answer", "m4c_caption")),
    Case(spec("multi_class_from_file", vocab_file="labels.txt"), [{"label": "blue"}, {"label": "stop"}]),
    Case(
        spec("multi_label_from_file", vocab_file="labels.txt", separator="|"), [{"label": "blue|stop"}, {"label": []}]
    ),
    Case(spec("prediction.argmax"), [{"id": ["a", "b"], "scores": torch.eye(2)}]),
]
