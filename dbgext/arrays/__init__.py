"""Names for numpy's arrays, and hashes of their items."""

from typing import TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.int64]
Bools: TypeAlias = NDArray[np.bool_]
Hashes: TypeAlias = NDArray[np.uint64]

_ODD = np.uint64(0x9E3779B97F4A7C15)


def mix(first: NDArray[np.integer], second: NDArray[np.integer] | Bools | int) -> Hashes:
    """A hash of each pair."""
    summed = (first.astype(np.uint64, copy=False) + np.uint64(1)) * _ODD + np.asarray(second).astype(np.uint64)
    return np.asarray(pd.util.hash_array(summed.ravel()), np.uint64).reshape(summed.shape)
