"""Arrays with gaps, of torch or NumPy: a copy to read, or the box of a dense array to write."""

import itertools
import math
import sys
from collections.abc import Sequence
from typing import Any

from ._errors import LayoutError

# The shape of a whole tensor, or of a box, and the box's offset.
Place = tuple[Sequence[int], Sequence[int]]


def is_torchs(array: object) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def _is_numpys(array: object) -> bool:
    return isinstance(array, getattr(sys.modules.get("numpy"), "ndarray", ()))


def _has_gaps(array: Any) -> bool:
    if is_torchs(array):
        return array.layout == sys.modules["torch"].strided and not array.is_contiguous()
    return _is_numpys(array) and not array.flags.c_contiguous


def as_dense(array: Any, copies: dict[object, Any]) -> Any:
    """Views of the same elements share one of the `copies`, and so stay tied."""
    if not _has_gaps(array):
        return array
    is_tensor = is_torchs(array)
    start, strides = (array.data_ptr(), array.stride()) if is_tensor else (array.ctypes.data, array.strides)
    key = (is_tensor, start, strides, array.shape, str(array.dtype))
    if key not in copies:
        copies[key] = array.detach().contiguous() if is_tensor else array.copy()
    return copies[key]


def as_box(name: str, array: Any) -> tuple[Any, Place | None]:
    """A dense array, and the box of it that `array` is, unless that is all of it.

    The dense one has the whole rows that `array` lies in, so slices of the same rows come to the same one.
    """
    if not _has_gaps(array):
        return array, None
    found = _in_storage(array) if is_torchs(array) else _in_base(array)
    if found is not None:
        elements, start, strides = found
        if rows := _rows_around(array.shape, strides, start):
            shape, offset = rows
            first = start - start % strides[0]
            if len(rows_elements := elements[first : first + math.prod(shape)]) == math.prod(shape):
                return rows_elements.reshape(shape), (array.shape, offset)
    raise LayoutError(f"the target of {name!r} has gaps, and is no slice of a row-major array")


# The elements of the dense array that a view is of, in one dimension, and the view's start and strides in them.
_Found = tuple[Any, int, Sequence[int]] | None


def _in_storage(tensor: Any) -> _Found:
    base = tensor._base
    # A parameter may itself lie anywhere in a flat buffer.
    origin = base.storage_offset() if base is not None and base.dtype == tensor.dtype else 0
    count = tensor.untyped_storage().nbytes() // tensor.element_size() - origin
    if tensor.storage_offset() < origin:
        return None
    return tensor.detach().as_strided([count], [1], origin), tensor.storage_offset() - origin, tensor.stride()


def _in_base(array: Any) -> _Found:
    base, size = array.base, array.itemsize
    if not (_is_numpys(base) and base.flags.c_contiguous and base.dtype == array.dtype):
        return None
    start, *strides = in_bytes = [array.ctypes.data - base.ctypes.data, *array.strides]
    if any(it % size for it in in_bytes):
        return None
    elements = base.reshape(-1)
    elements.flags.writeable = array.flags.writeable
    return elements, start // size, [it // size for it in strides]


def _rows_around(shape: Sequence[int], strides: Sequence[int], start: int) -> Place | None:
    """The shape of the rows that a view lies in, and its offset there."""
    pairs = list(itertools.pairwise(strides))
    if strides[-1] != 1 or min(strides) < 1 or any(outer % inner for outer, inner in pairs):
        return None
    rows = [shape[0], *(outer // inner for outer, inner in pairs)]
    offset = [0, *(start % outer // inner for outer, inner in pairs)]
    fits = all(at + length <= limit for at, length, limit in zip(offset, shape, rows, strict=True))
    return (rows, offset) if fits else None
