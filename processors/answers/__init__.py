"""Answers, labels and predictions."""

from .labels import ArgMaxPredictionProcessor, MultiClassFromFile
from .m4c import M4CAnswerProcessor, M4CCaptionProcessor
from .vocabulary import AnswerVocab
from .vqa import GraphVQAAnswerProcessor, MultiHotAnswerFromVocabProcessor, SoftCopyAnswerProcessor, VQAAnswerProcessor

__all__ = [
    "AnswerVocab",
    "ArgMaxPredictionProcessor",
    "GraphVQAAnswerProcessor",
    "M4CAnswerProcessor",
    "M4CCaptionProcessor",
    "MultiClassFromFile",
    "MultiHotAnswerFromVocabProcessor",
    "SoftCopyAnswerProcessor",
    "VQAAnswerProcessor",
]
