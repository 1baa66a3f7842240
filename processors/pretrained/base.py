"""What `hf_processor` and `chat` share: loading, choosing the encoder, and turning its results into columns."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

import torch

from mmproc.core.errors import BadSample, DataError
from mmproc.core.layout import BatchLayout
from mmproc.core.processor import BaseProcessor, Columns, param
from mmproc.processors.image.values import pictures_in, rgb_picture
from mmproc.processors.transformer.loading import read_settings
from .library import Library, load
from .packable import grid_merge_size, packing_refusal

if TYPE_CHECKING:
    from .planning import Planned


class Pretrained(BaseProcessor):
    """The base of the processors that stand for a Hugging Face model's own.

    Attributes:
        processor: The library's object: a whole processor, a tokenizer, an image processor or a feature extractor.
    """

    class Params:
        model: str = param("A Hugging Face name or a folder.")
        padding_side: Literal["left", "right"] | None = param("Default: the tokenizer's own.", None)
        options: dict[str, Any] = param("Keywords for the library's `from_pretrained`, such as `size`.", {})
        fuse: bool = param("Use our decoder and kernels where they match. False runs the library's own code.", True)
        trust_remote_code: bool = param("Let the library run Python files that come with the model.", False)
        packable: bool | None = param("Whether the model keeps packed samples apart. Default: by its type.", None)

    takes_files = defers_results = True
    bare_param = "model"

    def __init__(self, config: Any = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        params = self.params
        self.processor, folder = load(params.model, self.data_dir, params.trust_remote_code, params.options)
        self._model_config = read_settings(folder / "config.json")
        self._plan: tuple[Any, Planned] | None = None
        if params.padding_side and self.tokenizer is not None:
            self.tokenizer.padding_side = params.padding_side

    @property
    def tokenizer(self) -> Any:
        """The model's tokenizer, or None if it has none."""
        return Library(self.processor, {}).tokenizer

    def _library(self) -> Library:
        """The processor, with the options of its calls."""
        raise NotImplementedError

    def _kinds(self, library: Library) -> list[str]:
        return list(library.parts)

    @property
    def plan(self) -> "Planned":
        """Which code does the work, and why. It is chosen again if a user has changed the library's settings."""
        from .planning import plan  # Numba takes a second to load.

        if self._plan is None or self._plan[0] != self._settings(self._plan[1].encoder.library):
            library = self._library()
            planned = plan(library, self._kinds(library), self.params.fuse)
            self._plan = self._settings(library), planned
        return self._plan[1]

    def _settings(self, library: Library) -> Any:
        images, tokenizer = getattr(self.processor, "image_processor", library.parts.get("images")), library.tokenizer
        tokens = None if tokenizer is None else (tokenizer.padding_side, tokenizer.pad_token)
        return library.loaded is self.processor, type(images), repr(getattr(images, "__dict__", None)), tokens

    @property
    def deterministic(self) -> bool:  # type: ignore[override]
        """A processor that draws random numbers fails the trial, and so gets whole batches."""
        return not self.plan.encoder.needs_whole_batch

    @property
    def batch_layout(self) -> BatchLayout:  # type: ignore[override]
        """The joins that its trial has shown, and whether the model takes packed rows."""
        planned = self.plan
        library = planned.encoder.library
        refusal = "" if self.params.packable else packing_refusal(self._model_config, library)
        if self.params.packable is False:
            refusal = "its processor has `packable: false`"
        return BatchLayout(planned.joins, {}, refusal, grid_merge_size(library))

    def _pictures(self, columns: Columns) -> list[list[Any]] | None:
        """Each sample's pictures, or None if the samples have neither `image` nor `images`."""
        if "image" in columns and "images" in columns:
            raise DataError("the samples have both `image` and `images`. Choose one with `inputs`, or in `fields`.")
        if (column := columns.get("image", columns.get("images"))) is None:
            return None
        return [list(map(self._picture, pictures_in(value))) for value in column]

    def _picture(self, value: Any) -> Any:
        if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
            return rgb_picture(value)
        if getattr(self.plan.encoder.library.parts["images"], "do_rescale", True):
            raise DataError(
                "the picture is a float tensor, which the model's processor would scale a second time. Leave ToTensor "
                "and Normalize out of the steps before it."
            )
        return value

    def _columns(self, results: list[dict[str, Any]], columns: Columns) -> dict[str, Any]:
        """The results of the samples as columns, without the axis that the library adds for its batch."""
        from .planning import without_batch_axis

        planned = self.plan
        empty = planned.empty if "image" in columns or "images" in columns else {}
        found: dict[str, Any] = {}
        for key in dict.fromkeys([*(key for result in results for key in result), *empty]):
            join = planned.joins.get(key)
            has_axis = not (join and join.kind == "concatenated")
            has_axis |= "image" in columns and key in planned.one_per_picture
            if key not in empty and not all(key in result for result in results):
                raise BadSample(
                    f"the model's processor gives {key!r} for some samples only", "refused by the processor"
                )
            found[key] = [
                empty[key]
                if value is None
                else without_batch_axis(value)
                if has_axis and _has_one_entry(value)
                else value
                for value in (result.get(key) for result in results)
            ]
        return found

    def __call__(self, item: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        result = super().__call__(item)
        return result and {key: value for key, value in result.items() if 0 not in getattr(value, "shape", ())}


def _has_one_entry(value: Any) -> bool:
    return (value.shape[0] if hasattr(value, "shape") else len(value)) == 1
