"""Finding a model's files, in a folder or on the Hugging Face Hub, and reading its tokenizer."""

from pathlib import Path
from typing import TYPE_CHECKING

from ...core.errors import ConfigError, MissingFileError, nearest
from ...core.files import PathLike, asset_places

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# Only for suggestions: the Hub itself resolves short names.
_COMMON_NAMES = (
    "bert-base-cased",
    "bert-base-multilingual-cased",
    "bert-base-uncased",
    "bert-large-cased",
    "bert-large-uncased",
    "roberta-base",
    "roberta-large",
    "sentence-transformers/all-MiniLM-L6-v2",
    "xlm-roberta-base",
)


def load_tokenizer(name: PathLike, data_dir: PathLike | None = None, *keys: object) -> "Tokenizer":
    """The tokenizer of a Hub name, a folder or a tokenizer.json. Errors are about the config key `keys`."""
    return read_tokenizer(find_tokenizer(name, data_dir, *keys), *keys)


def find_tokenizer(name: PathLike, data_dir: PathLike | None = None, *keys: object) -> Path:
    """The tokenizer.json that `name` stands for. A pickle can hold this path, and then needs no network."""
    places = list(dict.fromkeys(asset_places(name, data_dir)))
    for place in places:
        if place.is_file():
            return place
        if place.is_dir():
            if not (place / "tokenizer.json").is_file():
                raise MissingFileError(f"{place} has no tokenizer.json.", *keys)
            return place / "tokenizer.json"
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(str(name), "tokenizer.json"))
    except Exception as error:  # The Hub's errors share no base class.
        match = nearest(name, _COMMON_NAMES, cutoff=0.8)
        hint = f" Did you mean {match!r}?" if match and match != name else ""
        raise MissingFileError(
            f"{str(name)!r} is not a file or folder (tried {', '.join(map(str, places))}), and the Hugging Face Hub "
            f"gave no tokenizer.json for it ({type(error).__name__}). Check the name and the connection.{hint}",
            *keys,
        ) from error


def read_tokenizer(file: Path, *keys: object) -> "Tokenizer":
    """The tokenizer in `file`, without the cutting and padding that some files turn on."""
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(str(file))
    except Exception as error:  # The library raises no narrower class.
        raise ConfigError(f"{file} is not a tokenizer.json: {error}", *keys) from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
