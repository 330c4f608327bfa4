"""What both ways of attaching share. A *step* of ours is given the function that it stands before.

Its arguments are that function, and then the call's own, with any `self` first.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

Step: TypeAlias = Callable[..., Any]
# Each function that a patch has put in place, and the one that it stands before.
ORIGINALS: dict[Step, Step] = {}


def unpatched(function: Any) -> Any:
    """Unlike `inspect.unwrap`, this looks behind our patches alone."""
    return ORIGINALS.get(function, function) if type(function) is type(unpatched) else function
