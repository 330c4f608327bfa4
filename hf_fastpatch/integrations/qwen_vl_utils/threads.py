"""Carries the caller's context to the threads on which qwen-vl-utils fetches a video's frames."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from ...scope import carrying_scope

# A frame is counted as a part of its video, and not as an image too.
is_fetching_frame = ContextVar("is_fetching_frame", default=False)


class FrameExecutor(ThreadPoolExecutor):
    """Runs each task in a copy of the caller's context, so that a bypass holds there too."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        def fetch() -> Any:
            is_fetching_frame.set(True)
            return function(*args, **kwargs)

        return super().submit(carrying_scope(fetch))


def install_executor(module: ModuleType) -> Callable[[], None]:
    """Have qwen-vl-utils use our executor, and return the function that undoes that.

    This is not a wrapper, because it has to work while wrappers are bypassed.
    """

    def replace(before: type, after: type) -> None:
        if vars(module).get("ThreadPoolExecutor") is before:
            vars(module)["ThreadPoolExecutor"] = after

    replace(ThreadPoolExecutor, FrameExecutor)
    return lambda: replace(FrameExecutor, ThreadPoolExecutor)
