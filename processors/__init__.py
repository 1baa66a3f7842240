"""The built-in processors, and the classes to derive your own from. Importing this package registers them."""

from mmproc.core.processor import KEEP, BaseProcessor, BatchProcessor, Columns, Padding, Traits, param
from .answers.labels import ArgMaxPredictionProcessor, MultiClassFromFile
from .answers.m4c import M4CAnswerProcessor, M4CCaptionProcessor
from .answers.vqa import (
    GraphVQAAnswerProcessor,
    MultiHotAnswerFromVocabProcessor,
    SoftCopyAnswerProcessor,
    VQAAnswerProcessor,
)
from .batch.masking import MaskTensorProcessor
from .batch.mixing import CutMixProcessor, MixUpProcessor
from .batch.tuples import AsTupleProcessor
from .detection.chains import DetectionCompose, DetectionRandomSelect, DETRImageAndTargetProcessor
from .detection.steps import (
    DetectionNormalize,
    DetectionRandomHorizontalFlip,
    DetectionRandomResize,
    DetectionRandomSizeCrop,
    DetectionToTensor,
)
from .image.chain.adapters import as_transform
from .image.channels import GrayScaleTo3Channels
from .image.frcnn import FRCNNPreprocess
from .image.presets import NormalizeBGR255, ResizeShortest, VILTImageProcessor
from .image.transforms import TorchvisionTransforms
from .parallel.affixes import PrefixProcessor, SuffixProcessor
from .parallel.bart import BartNoiseProcessor
from .parallel.clean import CleanProcessor
from .parallel.filters import FilterTooLongProcessor, FilterTooShortProcessor
from .parallel.huggingface import HuggingFaceTokenizeProcessor
from .parallel.noise import SwitchOutProcessor, TokenDropProcessor, TokenMaskProcessor, UpperCaseProcessor
from .parallel.sentencepiece import SentencePieceProcessor
from .regions.boxes import BBoxProcessor, TransformerBboxProcessor
from .regions.features import CopyProcessor, MaskedRegionProcessor
from .text.caption import CaptionProcessor
from .text.evalai import EvalAIAnswerProcessor
from .text.fasttext import FastTextProcessor, FastTextSentenceVectorProcessor
from .text.phoc import PhocProcessor
from .text.simple import SimpleProcessor, SimpleSentenceProcessor, SimpleWordProcessor
from .text.vocab import GloVeProcessor, VocabProcessor
from .text.vocabulary import Vocab
from .transformer.bert import (
    BertTokenizer,
    MaskedRobertaTokenizer,
    MaskedTokenProcessor,
    MultiSentenceBertTokenizer,
    MultiSentenceRobertaTokenizer,
    RobertaTokenizer,
)
from .transformer.sentence_vector import TransformerSentenceVectorProcessor
from .transformer.targets import MaskedTokenTargets
from .transformer.vision_language import UNITERTextTokenizer, VILTTextTokenizer, VinVLTextTokenizer
from .video.audio import TruncateOrPad
from .video.chain import VideoTransforms
from .video.clips import (
    VideoCenterCrop,
    VideoNormalize,
    VideoPad,
    VideoRandomCrop,
    VideoRandomHorizontalFlip,
    VideoResize,
    VideoToTensor,
)

__all__ = [
    "KEEP", "ArgMaxPredictionProcessor", "AsTupleProcessor", "BBoxProcessor", "BartNoiseProcessor", "BaseProcessor",
    "BatchProcessor", "BertTokenizer", "CaptionProcessor", "CleanProcessor", "Columns", "CopyProcessor",
    "CutMixProcessor", "DETRImageAndTargetProcessor", "DetectionCompose", "DetectionNormalize",
    "DetectionRandomHorizontalFlip", "DetectionRandomResize", "DetectionRandomSelect", "DetectionRandomSizeCrop",
    "DetectionToTensor", "EvalAIAnswerProcessor", "FRCNNPreprocess", "FastTextProcessor",
    "FastTextSentenceVectorProcessor", "FilterTooLongProcessor", "FilterTooShortProcessor", "GloVeProcessor",
    "GraphVQAAnswerProcessor", "GrayScaleTo3Channels", "HuggingFaceTokenizeProcessor", "M4CAnswerProcessor",
    "M4CCaptionProcessor", "MaskTensorProcessor", "MaskedRegionProcessor", "MaskedRobertaTokenizer",
    "MaskedTokenProcessor", "MaskedTokenTargets", "MixUpProcessor", "MultiClassFromFile",
    "MultiHotAnswerFromVocabProcessor", "MultiSentenceBertTokenizer", "MultiSentenceRobertaTokenizer",
    "NormalizeBGR255", "Padding", "PhocProcessor", "PrefixProcessor", "ResizeShortest", "RobertaTokenizer",
    "SentencePieceProcessor", "SimpleProcessor", "SimpleSentenceProcessor", "SimpleWordProcessor",
    "SoftCopyAnswerProcessor", "SuffixProcessor", "SwitchOutProcessor", "TokenDropProcessor", "TokenMaskProcessor",
    "TorchvisionTransforms", "Traits", "TransformerBboxProcessor", "TransformerSentenceVectorProcessor",
    "TruncateOrPad", "UNITERTextTokenizer", "UpperCaseProcessor", "VILTImageProcessor", "VILTTextTokenizer",
    "VQAAnswerProcessor", "VideoCenterCrop", "VideoNormalize", "VideoPad", "VideoRandomCrop",
    "VideoRandomHorizontalFlip", "VideoResize", "VideoToTensor", "VideoTransforms", "VinVLTextTokenizer", "Vocab",
    "VocabProcessor", "as_transform", "param",
]  # fmt: skip
