"""Transformer tokenizers and encoders."""

from .bert import (
    BertTokenizer,
    MaskedRobertaTokenizer,
    MaskedTokenProcessor,
    MultiSentenceBertTokenizer,
    MultiSentenceRobertaTokenizer,
    RobertaTokenizer,
)
from .sentence_vector import TransformerSentenceVectorProcessor
from .targets import MaskedTokenTargets
from .vision_language import UNITERTextTokenizer, VILTTextTokenizer, VinVLTextTokenizer

__all__ = [
    "BertTokenizer",
    "MaskedRobertaTokenizer",
    "MaskedTokenProcessor",
    "MaskedTokenTargets",
    "MultiSentenceBertTokenizer",
    "MultiSentenceRobertaTokenizer",
    "RobertaTokenizer",
    "TransformerSentenceVectorProcessor",
    "UNITERTextTokenizer",
    "VILTTextTokenizer",
    "VinVLTextTokenizer",
]
