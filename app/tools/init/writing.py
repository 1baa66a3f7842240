"""The text of a proposed config, with comments."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from textwrap import indent
from typing import Any

import yaml

from mmproc.core.config import escaped
from mmproc.core.errors import ConfigError
from mmproc.core.iteration import leaves
from mmproc.core.remote.paths import RemotePath, is_url
from .proposal import Proposal

_MODELS = {"image-text": "google/siglip-base-patch16-224", "chat": "HuggingFaceTB/SmolVLM-256M-Instruct"}
_TEXT_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_NORMALIZE = "{type: Normalize, params: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}}"
_FIXED_STEPS = f"""\
image_processor:  # These steps are for evaluation. Training has its own, under `splits`.
  type: torchvision_transforms
  params:
    transforms:
      - {{type: Resize, params: {{size: 256}}}}
      - {{type: CenterCrop, params: {{size: 224}}}}
      - ToTensor
      - &normalize {_NORMALIZE}"""
_RANDOM_STEPS = """\
image_processor:
  params:
    transforms:
      - {type: RandomResizedCrop, params: {size: 224}}
      - RandomHorizontalFlip  # Remove this if left and right matter, as they do for writing.
      - ToTensor
      - *normalize"""
_VIEWS = f"""\
image_processor:  # Two views of each picture, as `views` of [batch, 2, 3, 224, 224].
  type: multi_view
  params:
    views:
      views:
        count: 2
        transforms:
          - {{type: RandomResizedCrop, params: {{size: 224}}}}
          - RandomHorizontalFlip
          - {{type: RandomApply, params: {{p: 0.8, transforms: [{{type: ColorJitter, params: [0.8, 0.8, 0.8, 0.2]}}]}}}}
          - {{type: RandomGrayscale, params: {{p: 0.2}}}}
          - ToTensor
          - {_NORMALIZE}"""
_DETECTION = """\
detection_processor:  # DETR's steps. Boxes become centre x, centre y, width and height, from 0 to 1.
  type: detr_image_and_target
  params:
    train_image_sizes: [480, 512, 544, 576, 608, 640, 672, 704, 736, 768, 800]
    train_resize_random_sizes: [400, 500, 600]
    train_crop_size: [384, 600]
    test_image_size: 800
    max_size: 1333"""
_BERT = """\
text_processor:  # It gives `input_ids`, `input_mask` and `segment_ids`.
  type: bert_tokenizer
  params: {tokenizer_config: {type: bert-base-uncased}, max_seq_length: 128}"""


def _flow(value: Any, is_text: bool = True) -> str:
    """A value on one line, quoted where YAML needs it. If it `is_text`, a `${` in it is not resolved."""
    return yaml.safe_dump(
        [escaped(value) if is_text else value],
        default_flow_style=True,
        sort_keys=False,
        allow_unicode=True,
        width=1 << 30,
    ).strip()[1:-1]


class ConfigText:
    """The config of a `proposal`, for the file `out`."""

    def __init__(self, proposal: Proposal, model: str | None, out: Path) -> None:
        if model and proposal.task in ("detection", "self-supervised"):
            raise ConfigError(f"cannot go with the task {proposal.task}, whose steps are written out", "--model")
        self._proposal, self._out = proposal, out.absolute()
        is_text_chat = proposal.task == "chat" and "image" not in proposal.roles
        self.model = model or (_TEXT_CHAT_MODEL if is_text_chat else _MODELS.get(proposal.task))
        # Hugging Face's models call the classes `labels`.
        self._keys = {
            "label": "labels" if self.model else "targets",
            "image": "images" if proposal.task == "chat" else "image",
        }
        train, label = proposal.columns["train"], proposal.roles.get("label")
        self._label_dtype = label and train.label_dtype(label)
        self._separator = label and train.separator(label)
        self._has_lists = bool(label and isinstance(train.values[label][0], list))
        is_named = self._label_dtype == "str" or self._has_lists
        self.label_file = self._out.with_name(f"{out.stem}_labels.txt") if is_named else None
        """The file of the classes' names, if the labels are texts."""

    def __str__(self) -> str:
        proposal, root = self._proposal, self._proposal.root
        folder = root.url.partition("?")[0] if isinstance(root, RemotePath) else _near(root, self._out.parent)
        lines = [f"data_dir: {_flow(folder)}  # This is relative to this file, and the other paths are relative to it."]
        if proposal.annotations:
            lines.append(f"annotations: {_flow(proposal.annotations)}")
        lists = {split: list(map(self._under_root, own.folders)) for split, own in proposal.images.items()}
        if lists.get("train"):
            folders = {split: own if len(own) > 1 else (own or ["."])[0] for split, own in lists.items()}
            is_shared = proposal.annotations and all(own == folders["train"] for own in folders.values())
            lines.append(f"images: {_flow(folders['train'] if is_shared else folders)}")
        lines += [f"{key}: {_flow(value, is_text=False)}" for key, value in self._proposal.entry.items()]
        lines += self._web_pictures()
        lines += _block("fields:  # The sample's key on the left, and the file's column on the right.", self._fields())
        lines += _block("processors:", self._processors())
        if proposal.task == "detection":
            lines.append("collate: {image: pad, target: list}  # Pictures differ in size, and targets in length.")
        lines += _block("splits:  # What differs in each split.", self._splits())
        head = [f"# A config for {proposal.task}, proposed by `mmproc init`. Edit it as you like.", "dataset_config:"]
        return "\n".join([*head, indent("\n".join(_block("data:", lines)), "  "), ""])

    def _under_root(self, path: str | Path) -> str:
        root = self._proposal.root
        return _near(Path(path), root) if os.path.isabs(path) and isinstance(root, Path) else str(path or ".")

    def _web_pictures(self) -> list[str]:
        values = self._proposal.columns["train"].values.get(self._proposal.roles.get("image", ""), [])
        hosts = sorted({"/".join(url.split("/")[:3]) for url in leaves(values) if is_url(url) and "@" not in url})
        if not hosts or "remote" in self._proposal.entry:
            return []
        # The data must not choose the hosts by itself.
        return [
            f"# remote: {_flow({'allow': hosts[:3]})}  # The records name URLs. Allow their hosts if you trust them."
        ]

    def _fields(self) -> Iterator[str]:
        proposal = self._proposal
        for role, column in proposal.roles.items():
            spec: dict[str, Any] = {"column": column}
            if role == "label" and not self._has_lists:
                spec["dtype"] = self._label_dtype
            elif role == "context":
                spec["default"] = ""
            elif role == "messages" and isinstance(proposal.columns["train"].values[column][0], str):
                spec["dtype"] = "json"
            elif role == "image":
                spec |= {"dtype": "images"} if proposal.task == "chat" else {}
                spec |= {"pattern": pattern} if (pattern := proposal.images["train"].pattern) else {}
            yield f"{self._keys.get(role, role)}: {_flow(spec if len(spec) > 1 else column)}"

    def _processors(self) -> Iterator[str]:
        task, roles, model = self._proposal.task, self._proposal.roles, self.model
        if "prompt" in roles:
            spec = {"type": "prompt_to_messages"} | ({"params": {"prefix": "<image>"}} if "image" in roles else {})
            yield f"prompt_processor: {_flow(spec)}"
        if model:
            params: dict[str, Any] = {
                "model": _near(Path(model).absolute(), self._proposal.root) if Path(model).is_dir() else model
            }
            if task == "chat":
                params["max_length"] = 4096
            elif "text" in roles:
                # SigLIP reads its last position, so its texts need the length that it was trained with.
                params |= (
                    {"max_length": 64, "padding": "max_length"} if "siglip" in model.lower() else {"truncation": True}
                )
            yield f"{'chat' if task == 'chat' else 'model_processor'}:  # It gives the model's own inputs."
            yield indent(f"type: {'chat' if task == 'chat' else 'hf_processor'}\nparams: {_flow(params)}", "  ")
        elif task == "classification":
            yield from [_FIXED_STEPS] * ("image" in roles) + [_BERT] * ("text" in roles)
        else:
            yield _DETECTION if task == "detection" else _VIEWS
        if self.label_file:
            key, params = self._keys["label"], {"vocab_file": self._under_root(self.label_file)}
            yield "label_processor:  # A class's number is its line in this file, from 0."
            is_multi = self._has_lists or self._separator
            kind, result = (
                ("multi_label_from_file", "label_scores") if is_multi else ("multi_class_from_file", "class_index")
            )
            lines = [
                f"type: {kind}",
                f"params: {_flow(params | ({'separator': self._separator} if self._separator else {}))}",
            ]
            yield indent("\n".join([*lines, f"inputs: {{label: {key}}}", f"outputs: {{{result}: {key}}}"]), "  ")

    def _splits(self) -> Iterator[str]:
        proposal = self._proposal
        if proposal.task == "classification" and "image" in proposal.roles and not self.model:
            yield from _block("train:", _block("processors:", [_RANDOM_STEPS]))
        for split, columns in proposal.columns.items():
            if "label" in proposal.roles and not columns.values.get(proposal.roles["label"]):
                lines = [
                    f"fields: {{{self._keys['label']}: null}}",
                    *["processors: {label_processor: null}"] * bool(self.label_file),
                ]
                yield from _block(f"{split}:  # No labels were found for it.", lines)


def _block(heading: str, lines: Iterable[str]) -> list[str]:
    """The lines, indented under their heading. Without lines there is no heading either."""
    inner = [indent(line, "  ") for line in lines]
    return [heading, *inner] if inner else []


def _near(path: Path, folder: Any) -> str:
    """The path from `folder`, unless they lie far apart."""
    relative = os.path.relpath(path.resolve(), folder.resolve()) if isinstance(folder, Path) else "../../../"
    return Path(path if relative.startswith("../../../") else relative).as_posix()
