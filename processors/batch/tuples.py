"""From a batch with named fields to a plain tuple."""

from typing import Any

from mmproc.core.errors import ConfigError
from mmproc.core.processor import BatchProcessor, missing_key, param, registry
from .fields import check_batch


@registry.register_processor("as_tuple")
class AsTupleProcessor(BatchProcessor):
    """Returns the batch's `fields` as a tuple, for a loop such as `for x, y in loader`. It must come last."""

    class Params:
        fields: list[str] = param("The fields, in order.")

        def __post_init__(self) -> None:
            if not self.fields:
                raise ConfigError("must name at least one field", "fields")

    deterministic = thread_safe = True

    def __call__(self, item: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        check_batch(item)
        try:
            return tuple(item[field] for field in self.params.fields)
        except KeyError as error:
            raise missing_key(error.args, item) from None
