import pickle

import numpy as np
import pytest
import torch

from mmproc import ConfigError, DataError, build_processor
from mmproc.processors.text import vector_files
from support import GOLDEN, TINY_MODEL, make, public, spec, vocab_spec


def vocab_of(folder, **params):
    return build_processor(spec("vocab", vocab=params), data_dir=folder).vocab


@pytest.mark.parametrize(
    "saved", [b"a\n\nb\n a \n<unk>\n", b"\xef\xbb\xbfa\r\n\r\nb\r\na\r\n<unk>", b"a\r\rb\ra\r<unk>"]
)
def test_every_line_counts_and_look_ups_change_nothing(tmp_path, saved):
    (tmp_path / "words").write_bytes(saved)
    vocab = vocab_of(tmp_path, type="random", vocab_file="words")
    assert [vocab.stoi[word] for word in ("a", "b", "<unk>", "new")] == [7, 6, 3, 3]
    assert (vocab.get_size(), vocab.itos[4], "new" in vocab.stoi) == (9, "a", False)


def test_the_accessors_of_mmf(tmp_path):
    (tmp_path / "words").write_text("bus\n")
    processor = build_processor(spec("vocab", vocab={"type": "random", "vocab_file": "words"}), data_dir=tmp_path)
    vocab, words = processor.vocab, ["<pad>", "<s>", "</s>", "<unk>", "bus"]
    assert [vocab.get_pad_token(), vocab.get_start_token(), vocab.get_end_token(), vocab.get_unk_token()] == words[:4]
    indices = [vocab.get_pad_index(), vocab.get_start_index(), vocab.get_end_index(), vocab.get_unk_index()]
    assert indices == [0, 1, 2, 3] and processor.get_pad_index() == 0
    assert vocab.get_itos() == dict(enumerate(words))
    assert vocab.get_stoi() == {word: index for index, word in enumerate(words)}


def test_random_vectors_follow_the_seed_and_survive_pickling():
    def vocab(seed):
        torch.manual_seed(seed)
        return vocab_of(GOLDEN, type="random", vocab_file="words.txt", embedding_dim=200)

    assert torch.equal(vocab(1).vectors, pickle.loads(pickle.dumps(vocab(1))).vectors)
    assert not torch.equal(vocab(1).vectors, vocab(2).vectors)
    assert vocab(1).vectors.std().item() == pytest.approx(1, abs=0.05)


def test_custom_vectors(tmp_path):
    (tmp_path / "words").write_text("a\nb\n")
    np.save(tmp_path / "rows.npy", [[1.0, 2], [3, 4]])
    vectors = vocab_of(tmp_path, type="custom", vocab_file="words", embedding_file="rows.npy").vectors
    assert torch.equal(vectors, torch.tensor([[0, 0], [0.1, 0.1], [0.2, 0.2], [0.3, 0.3], [1, 2], [3, 4]]))
    for rows, message in ((np.ones((3, 2)), "a row for each of the 2 words"), (np.array([{}, {}]), "not a .npy array")):
        np.save(tmp_path / "rows.npy", rows)
        with pytest.raises(ConfigError, match=message):
            vocab_of(tmp_path, type="custom", vocab_file="words", embedding_file="rows.npy")


def test_intersected_needs_its_embedding_only_for_vectors():
    vocab = vocab_of(GOLDEN, type="intersected", vocab_file="words.txt", embedding_name="glove.6B.300d")
    assert vocab.stoi["bus"] == 6
    with pytest.raises(FileNotFoundError, match=r"glove\.6B\.300d\.txt.*run: mmproc fetch glove\.6B\.300d$"):
        vocab.get_vectors()


def test_glove_without_a_word_list_and_its_pickle():
    processor = make("glove", max_length=2, vocab={"embedding_name": "glove.6B.50d"})
    data = pickle.dumps(processor)
    assert processor.get_vocab_size() == 20 and b"harbour" not in data
    rows = pickle.loads(data)({"tokens": ["the", "unheard"]})["text"]
    assert rows[:, 0].tolist() == pytest.approx([1.749, 0.3])


def test_model_and_extracted_vocabularies():
    import fasttext

    vocab = vocab_of(GOLDEN, type="model", name="fasttext", model_file=TINY_MODEL.name)
    np.testing.assert_allclose(vocab.stoi["dog"], fasttext.load_model(str(TINY_MODEL))["dog"], atol=1e-6)
    assert (vocab.get_size(), vocab.get_embedding_dim()) == (4, 8)
    assert vocab_of(GOLDEN, type="extracted", base_path="x", embedding_dim=7).get_dim() == 7


def test_get_embedding():
    class Encoder(torch.nn.Module):
        def __init__(self, vocab_size, embedding_dim):
            super().__init__()
            self.embedding = torch.nn.Embedding(vocab_size, embedding_dim)

    vocab = vocab_of(GOLDEN, embedding_name="glove.6B.50d")
    table = vocab.get_embedding(torch.nn.Embedding, embedding_dim=50)
    assert torch.equal(table.weight, vocab.vectors) and table.weight.requires_grad
    assert table.weight.data_ptr() != vocab.vectors.data_ptr()
    assert vocab.get_embedding(torch.nn.Embedding, embedding_dim=6)(torch.tensor([5])).shape == (1, 6)
    assert torch.equal(vocab.get_embedding(Encoder, embedding_dim=50).embedding.weight, vocab.vectors)


def test_no_max_length_neither_cuts_nor_pads():
    processor = build_processor(vocab_spec(max_length=None))
    assert processor({"text": "bus " * 70})["text"].tolist() == [6] * 70
    empty = processor({"text": ""})
    assert (empty["text"].shape, empty["text"].dtype, empty["tokens"]) == ((0,), torch.int64, [])


@pytest.mark.parametrize(
    ("params", "item", "message"),
    [
        ({}, {"tokens": "bus"}, "`tokens` must be a list of strings"),
        ({}, {"tokens": [4, 5]}, "`tokens` must be a list of strings"),
        ({"preprocessor": None}, {"text": "bus"}, "needs a `preprocessor`"),
        ({"preprocessor": {"type": "simple_word"}}, {"text": "bus"}, "preprocessor's `text` must be a list"),
    ],
)
def test_bad_input(params, item, message):
    with pytest.raises(DataError, match=message):
        build_processor(vocab_spec(**params))(item)


def test_a_missing_word_list_names_its_path_and_the_nearest_file():
    with pytest.raises(ConfigError, match=r"params\.vocab\.vocab_file: .*Did you mean 'words\.txt'"):
        vocab_of(GOLDEN, type="random", vocab_file="word.txt")


@pytest.mark.parametrize("header", ["", "4 2\n", "\ufeff4 2\r\n"])
def test_the_last_fields_of_a_line_are_its_numbers(tmp_path, header):
    (tmp_path / "v.txt").write_text(f"{header}. . . 0.1 0.2\n7 1 2 \r\r# 3e0 4\nno\xa0break 5 6\r\n")
    words, matrix = vector_files.load_vectors(tmp_path / "v.txt")
    assert words == [". . .", "7", "#", "no\xa0break"]
    np.testing.assert_allclose(matrix[4:], [[0.1, 0.2], [1, 2], [3, 4], [5, 6]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a 1 2\nb 1 2\nc 1", "line 3: expected a word and 2"),
        ("3 2\na 1 2\n", "declares 3"),
        ("a\nb\n", "not a vector file"),
    ],
)
def test_damaged_vector_files(tmp_path, text, message):
    (tmp_path / "v.txt").write_text(text)
    with pytest.raises(DataError, match=message):
        vector_files.load_vectors(tmp_path / "v.txt")


def test_a_vector_file_is_parsed_once_until_it_changes(tmp_path, monkeypatch):
    path, parse, calls = tmp_path / "v.txt", vector_files._parse, []
    monkeypatch.setattr(vector_files, "_parse", lambda path: calls.append(1) or parse(path))
    path.write_text("a 1 2\n")
    assert [vector_files.load_vectors(path)[1][4, 0] for _ in range(2)] == [1, 1] and len(calls) == 1
    path.write_text("a 33 2\n")
    assert vector_files.load_vectors(path)[1][4, 0] == 33


@pytest.mark.parametrize(
    "name",
    ["test_glove.txt", "word2vec_pre_kv_c", "toy-model.vec", "lee_fasttext.vec", "pang_lee_polarity_fasttext.vec"],
)
def test_public_vector_files(name):
    path = public(f"vectors/{name}")
    rows = [line.split() for line in path.read_bytes().splitlines() if len(line.split()) > 2]
    vocab = vocab_of(path.parent, embedding_name=name)
    np.testing.assert_array_equal(
        vocab.vectors[4:], np.array([[float(x) for x in row[1:]] for row in rows], np.float32)
    )
    assert [word.encode(errors="surrogateescape") for word in list(vocab.itos.values())[4:]] == [row[0] for row in rows]


@pytest.mark.parametrize("newline", [b"", b"\n"])
def test_word2vecs_binary_form(tmp_path, newline):
    rows = np.random.default_rng(0).standard_normal((40, 7), np.float32)
    data = b"40 7\n" + b"".join(f"wörd{i} ".encode() + row.tobytes() + newline for i, row in enumerate(rows))
    (tmp_path / "v.bin").write_bytes(data)
    words, matrix = vector_files.load_vectors(tmp_path / "v.bin")
    assert words == [f"wörd{i}" for i in range(40)]
    np.testing.assert_array_equal(matrix[4:], rows)
    (tmp_path / "v.bin").write_bytes(data[:-9])
    with pytest.raises(DataError, match="declares 40 vectors but has 39"):
        vector_files.load_vectors(tmp_path / "v.bin")


def test_every_other_public_file_is_read_or_refused_with_the_cause():
    folder = public("vectors")
    assert vocab_of(folder, embedding_name="euclidean_vectors.bin").vectors.shape == (4 + 2747, 10)
    assert vocab_of(folder, embedding_name="crime-and-punishment.vec").vectors.shape == (4 + 291, 5)
    for name, cause in {
        "toy-model.bin": "is a fastText model.*`model_file`",
        "lid.176.ftz": "is a fastText model",
        "lee_fasttext.bin": "not a vector file",
        "non_ascii_fasttext.bin": "not a vector file",
    }.items():
        with pytest.raises(DataError, match=cause):
            vocab_of(folder, embedding_name=name)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_word_list_in_another_encoding_is_refused(tmp_path, encoding):
    (tmp_path / "words").write_text("café\n", encoding=encoding)
    with pytest.raises(DataError, match="words is not UTF-8"):
        vocab_of(tmp_path, type="random", vocab_file="words")
