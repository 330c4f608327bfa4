"""What an export's model card tells its reader is true of that export."""

import re
from pathlib import Path

import pytest
from support import ROOT

from hf_fastpatch.attach import patches
from hf_fastpatch.attach.patching import REMOTE_CODE
from hf_fastpatch.bundle.packing import LOADER, code_files, platforms_in
from hf_fastpatch.hub.cards import card_for, inherited_metadata
from hf_fastpatch.hub.presets import PRESETS

CLIP = {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 224}}
SETTINGS = {"clip": CLIP} | {name: preset.image for name, preset in PRESETS.items()}


def card(model="clip", metadata=None, platforms=()):
    return card_for(SETTINGS[model], model, metadata or {}, None, True, list(platforms))


@pytest.mark.parametrize("model", SETTINGS)
def test_a_card_quotes_no_speed_up_and_names_no_other_model(model):
    text = card(model, platforms=["cp311-abi3-linux-x86_64"])
    assert not re.search(r"\d(x\b|%| ms\b)", text)
    assert "exec --compare" in text
    own = {"clip": set(), "alpamayo": {"alpamayo", "qwen3-vl"}}.get(model, {model})
    assert set(re.findall(r"qwen[\d.]*-vl|alpamayo", text.lower())) == own


def test_a_card_names_what_loading_and_calling_patch(monkeypatch):
    applied = []
    monkeypatch.setattr(patches, "switches_on", {})
    monkeypatch.setattr(patches, "apply", lambda patch: applied.append(patch) or (lambda: None))
    patches.switch_on([REMOTE_CODE])
    rows = re.findall(r"^\| On loading \|(.*?)\|", card(), re.M)
    assert applied and {p.targets[0] for p in applied} == set(re.findall("`(.*?)`", "".join(rows)))

    # These belong to no switch. A call sets them, whichever way the processor was loaded.
    by_calls = [patch for patch in patches.PATCHES if not (patch.wrapper or patch.install)]
    assert by_calls
    for patch in by_calls:
        assert re.search(rf"[`.]{patch.targets[0]}`", card()), patch.targets


def test_a_card_shows_how_to_unpack_the_source(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, content in (files := code_files()).items():
        Path(name).write_bytes(content)
    text = card(platforms=platforms_in(files))
    exec(text.split("## Reading the source")[1].split("```python")[1].split("```")[0], {})

    assert f'SHA256 = "{capsys.readouterr().out.strip()}"' in files[LOADER].decode()
    folders = re.findall(r"`(source/[\w/]+)`", text)
    assert len(folders) == 2 and all(any(Path(folder).iterdir()) for folder in folders)
    table = "hf_fastpatch/attach/patches.py"
    assert Path("source", table).read_text("utf-8") == (ROOT / table).read_text("utf-8")
    assert not list(Path("source").rglob("*.cpp")) and "C++ source is not in the zip" in text


@pytest.mark.parametrize("name", ["a/b` <b>bold</b>", "a/$version", "a/b\\n# Heading"])
def test_markup_in_the_sources_card_is_left_out(tmp_path, name):
    (source := tmp_path / "README.md").write_text(f'---\nlicense: mit\nbase_model: "{name}"\n---\n')
    assert card(metadata=inherited_metadata(source, None)) == card(metadata={"license": "mit"})
