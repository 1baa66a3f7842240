"""The files that `mmproc fetch` knows, and where their publishers keep them."""

_FASTTEXT = "https://dl.fbaipublicfiles.com/fasttext"
_GLOVE = "https://nlp.stanford.edu/data"

DOWNLOADS = {
    "wiki.en.bin": f"{_FASTTEXT}/vectors-wiki/wiki.en.zip",
    "wiki.en.vec": f"{_FASTTEXT}/vectors-wiki/wiki.en.vec",
    "wiki.simple.vec": f"{_FASTTEXT}/vectors-wiki/wiki.simple.vec",
    "lid.176.ftz": f"{_FASTTEXT}/supervised-models/lid.176.ftz",
    **{f"glove.6B.{width}d.txt": f"{_GLOVE}/glove.6B.zip" for width in (50, 100, 200, 300)},
    **{f"glove.twitter.27B.{width}d.txt": f"{_GLOVE}/glove.twitter.27B.zip" for width in (25, 50, 100, 200)},
    "glove.42B.300d.txt": f"{_GLOVE}/glove.42B.300d.zip",
    "glove.840B.300d.txt": f"{_GLOVE}/glove.840B.300d.zip",
}

ALIASES = {"fasttext.en.300d": "wiki.en.vec", "fasttext.simple.300d": "wiki.simple.vec"}
"""torchtext's names, where they are not simply the file's name without `.txt`."""
