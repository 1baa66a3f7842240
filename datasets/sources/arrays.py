"""Arrays in .npy files, such as region features. Nothing is unpickled."""

import errno
from math import prod
from tokenize import TokenError
from typing import BinaryIO

import numpy as np
import torch
from numpy.lib import format as npy

from mmproc.core.deferred import Deferred, file_key
from mmproc.core.errors import BadSample, DataError
from mmproc.core.storage import storage
from mmproc.core.structured.tensors import from_array

_PICKLE_START = b"\x80"


class ArrayFile(Deferred):
    """A .npy file that has not been read. It becomes a tensor of the stored type and shape."""

    __slots__ = ("path",)

    def __init__(self, path: str) -> None:
        self.path = path

    def __str__(self) -> str:
        return self.path

    def content_key(self) -> bytes | None:
        return file_key(self.path)

    def resolve(self) -> torch.Tensor:
        try:
            with storage.open(self.path) as stream:
                array = self._read(stream)
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
                raise  # The process is out of resources, which is not the file's fault.
            raise BadSample(f"cannot read the array {self}: {error.strerror}", "missing array") from None
        except DataError:
            raise
        except (ValueError, SyntaxError, TypeError, TokenError) as error:  # NumPy parses the header as Python.
            raise BadSample(f"{self} is damaged or no .npy file of numbers: {error}", "damaged array") from None
        return from_array(array)

    def _read(self, stream: BinaryIO) -> np.ndarray:
        if stream.read(1) == _PICKLE_START:
            raise self._pickle_error()
        stream.seek(0)
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
        if dtype.hasobject:
            raise self._pickle_error()
        if dtype.kind not in "biuf":
            raise ValueError(f"its values are of type {dtype}")
        needed, held = prod(shape) * dtype.itemsize, storage.signature(self.path).size - stream.tell()
        if needed != held:
            raise ValueError(f"{dtype} of shape {list(shape)} takes {needed:,} bytes, and it has {held:,}")
        stream.seek(0)
        return npy.read_array(stream, allow_pickle=False)

    def _pickle_error(self) -> DataError:
        """The error for a pickle. It is no BadSample to be skipped, since the other files will be pickles too."""
        return DataError(
            f"{self} holds pickled Python objects, which can run code and are never loaded. If you trust the file, "
            "save each array in it by itself, such as the boxes of an MMF `_info.npy`: "
            "np.save(new_path, np.load(path, allow_pickle=True).item()['bbox'])"
        )
