"""Rewrite the table in docs/models.md from the table of families."""

from pages import DOCS, fill_in, table

from hf_fastpatch.processors.families import FAMILIES, QWEN2_VIDEO, QWEN3_VIDEO, QWEN_IMAGES


def models_table() -> str:
    rows = []
    for title in dict.fromkeys(family.title for family in FAMILIES):
        families = [family for family in FAMILIES if family.title == title]
        names = {family.is_video: f"`{family.name}`" for family in families}
        exported = families[0] in (QWEN_IMAGES, QWEN2_VIDEO, QWEN3_VIDEO)
        rows.append([title, names.get(False, ""), names.get(True, ""), "Yes" if exported else "No"])
    return table(["Models", "Image processor", "Video processor", "`export`"], rows)


if __name__ == "__main__":
    fill_in(DOCS / "models.md", {"models": models_table()})
