"""Rewrite the manual's tables of models and of patches from the package's own."""

from collections.abc import Iterable

from pages import DOCS, fill_in, table

from hf_fastpatch.attach.patches import PATCHES
from hf_fastpatch.attach.patching import COMPARE_PILLOW, PILLOW, PROCESSORS, VLLM
from hf_fastpatch.processors.families import FAMILIES, Family


def _titles(families: Iterable[Family]) -> str:
    return ", ".join(dict.fromkeys(family.title for family in families))


def models_table() -> str:
    patches = [family for family in FAMILIES if not family.planar]
    planes = _titles(family for family in FAMILIES if family.planar and not family.tiled)
    tiled = [family for family in FAMILIES if family.tiled]
    videos = _titles(family for family in patches if family.is_video)
    rows = [
        ["Patches, from images", _titles(family for family in patches if not family.is_video)],
        ["Patches, from video", videos],
        ["Whole images or frames", f"{planes}, and every model with the standard preprocessing"],
        ["Tiles", _titles(family for family in tiled if family.positional != "annotations")],
        ["Whole images, with boxes", _titles(f for f in tiled if f.positional == "annotations")],
    ]
    return table(["The processor returns", "Models"], rows)


def patches_table() -> str:
    switches = {
        PROCESSORS: "`exec`, `enable()`",
        PILLOW: "`exec`, `enable(pillow=True)`",
        VLLM: "`exec`",
        COMPARE_PILLOW: "`exec --compare`",
    }
    names: dict[tuple[str, str], dict[str, dict[str, None]]] = {}
    for patch in PATCHES:
        library, target = patch.module.partition(".")[0], patch.targets[0]
        name = target
        row = names.setdefault((patch.why, switches.get(patch.switch, patch.switch)), {})
        row.setdefault(library, {})[f"`{name}`"] = None
    rows = [
        ["; ".join(f"{library}: {', '.join(its)}" for library, its in libraries.items()), *row]
        for row, libraries in names.items()
    ]
    return table(["What is replaced", "What the replacement does", "Applied by"], rows)


TABLES = {"models": ("models.md", models_table), "patches": ("architecture.md", patches_table)}

if __name__ == "__main__":
    for name, (page, make) in TABLES.items():
        fill_in(DOCS / page, {name: make()})
