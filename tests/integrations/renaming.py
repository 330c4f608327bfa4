"""Renames one of transformers' names after another, as a later version might, and then uses us.

Each name is tried in a fork of its own, in which hf_fastpatch has not been imported yet.
"""

import gc
import os
import sys
import traceback
import warnings
from types import CodeType, FunctionType, ModuleType

import torch
import transformers
from transformers import AutoProcessor

checkpoint, image, video, *names = sys.argv[1:]
torch.set_num_threads(1)


def is_theirs(module):
    return isinstance(module, str) and module.partition(".")[0] == "transformers"


def recoded(code, old, new):
    consts = (recoded(c, old, new) if isinstance(c, CodeType) else c for c in code.co_consts)
    used = (new if name == old else name for name in code.co_names)
    return code.replace(co_names=tuple(used), co_consts=tuple(consts))


def rename(old, things):
    found = False
    for thing in things:
        if isinstance(thing, FunctionType):
            thing.__code__ = recoded(thing.__code__, old, f"{old}_later")
        elif old in vars(thing):
            setattr(thing, f"{old}_later", vars(thing)[old])
            delattr(thing, old)
            found = True
    return found


def call(processor):
    text = "<|image_pad|><|vision_start|><|video_pad|><|vision_end|>"
    return processor(text=[text], images=[image], videos=[video], return_tensors="pt")


def check(name, things):
    if not rename(name, things):
        return  # this version has no such name
    expected = call(AutoProcessor.from_pretrained(checkpoint))
    import hf_fastpatch
    from hf_fastpatch.attach.switching import attach_in_place

    def loaded_and_called(switch):
        with switch():
            return call(AutoProcessor.from_pretrained(checkpoint))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [loaded_and_called(switch) for switch in (attach_in_place, hf_fastpatch.enable)]
        results.append(call(hf_fastpatch.swap_in(AutoProcessor.from_pretrained(checkpoint))))
    for result in results:
        assert list(result) == list(expected)
        assert all(torch.equal(result[key], expected[key]) for key in expected)
    said = [str(w.message) for w in caught if "hf_fastpatch:" in str(w.message)]
    assert len(said) == len(set(said)), said
    assert said or {row.engine for row in hf_fastpatch.stats()} == {"native"}
    print(name, len(said), flush=True)


transformers.logging.set_verbosity_error()
call(AutoProcessor.from_pretrained(checkpoint))
for part in ("Qwen2VLImageProcessor", "Qwen2VLImageProcessorPil", "Qwen2VLVideoProcessor"):
    getattr(transformers, part, None)
functions = [t for t in gc.get_objects() if type(t) is FunctionType]
things = [f for f in functions if is_theirs(f.__globals__.get("__name__"))]
things += [t for t in gc.get_objects() if issubclass(type(t), type) and is_theirs(t.__module__)]
things += [m for name, m in sys.modules.items() if is_theirs(name) and type(m) is ModuleType]
gc.freeze()  # or each fork copies all the memory that the collector visits
broken = []
for name in names:
    if (child := os.fork()) == 0:
        try:
            check(name, things)
        except BaseException:
            traceback.print_exc(-4)
            os._exit(1)
        os._exit(0)
    if os.waitpid(child, 0)[1]:
        broken.append(name)
sys.exit(f"broken by renaming: {broken}" if broken else 0)
