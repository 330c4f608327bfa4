"""Runs at the start of every Python process under `hf-fastpatch exec`.

That may be an older Python, or one without hf_fastpatch, so this file stands alone, and imports
nothing that Python has not loaded already. Its folder goes on the path, so it holds nothing else.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec


class _Trigger:
    """An import hook that switches hf_fastpatch on just before a library that it patches loads."""

    def __init__(self) -> None:
        self.awaited = {"PIL", "qwen_vl_utils", "transformers"}

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> "ModuleSpec | None":
        if name not in self.awaited:
            return None
        self.switch_on(name)
        from importlib.util import find_spec

        return find_spec(name)  # afresh, as the search in progress does not see the new hooks

    def switch_on(self, name: str) -> None:
        others, self.awaited = self.awaited - {name}, set()
        try:
            from hf_fastpatch.attach.launcher import switch_on

            switch_on()
        except Exception as error:
            if name == "PIL":  # too many programs use Pillow for this to be news
                self.awaited = others
            else:
                print(f"hf_fastpatch: off in {sys.executable}: {error}", file=sys.stderr)


_trigger = _Trigger()
sys.meta_path.insert(0, _trigger)
for _name in sorted(_trigger.awaited & set(sys.modules))[-1:]:  # a .pth file has loaded it
    _trigger.switch_on(_name)

# Hand over to the sitecustomize that this one hides. Python ignores the error if there is none.
sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
del sys.modules["sitecustomize"]
__import__("sitecustomize")
