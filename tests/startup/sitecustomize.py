"""Runs first in the processes that tests start, and takes about a quarter off the time of a short one.

Importing PyTorch and transformers makes a million objects that live to the end. Without this, the garbage
collector walks them again and again, and once more at exit.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
