"""The subclasses of upstream's processors, which turn a call into a plan."""

# First, so that an old transformers gets its message before any other import can fail.
from . import compat as compat
