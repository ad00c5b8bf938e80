"""The back end for NVIDIA cards. Importing it needs the `cuda` extra."""

import numpy as np

if not hasattr(np, "row_stack"):  # NumPy 2.5 removed this alias, which numba-cuda names in every compilation
    vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
