"""vLLM's front end, from a request's JSON to the engine's message, with no server and no engine.

Arguments: the route, the checkpoint, the photos.
"""

import asyncio
import base64
import sys
from collections.abc import Iterator
from pathlib import Path

from made_pictures import encoded, screenshot
from PIL import ExifTags, Image
from probe import digests, record
from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.serve import create_error_response
from vllm.renderers import renderer_from_config
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.serial_utils import MsgpackEncoder

import hf_fastpatch


def odd_files(photo: Path) -> Iterator[bytes]:
    small = Image.open(photo).reduce(8)
    (turned := Image.Exif())[ExifTags.Base.Orientation] = 6
    (clear := small.copy()).putalpha(small.getchannel(0))
    for kind in ("JPEG", "PNG", "WEBP"):
        yield encoded(small, kind, exif=turned)
        yield encoded(small, kind)[:-500]
    for image in (clear, clear.convert("LA"), small.convert("L"), small.convert("P")):
        yield encoded(image, "PNG")
    yield encoded(small, "PNG", transparency=small.getpixel((9, 9)))
    yield encoded(small.convert("CMYK"), "JPEG")
    yield encoded(Image.new("1", (14000, 14000)), "PNG")
    yield b"no picture"


def body(file: bytes) -> str:
    url = f"data:image/png;base64,{base64.b64encode(file).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    return ChatCompletionRequest(messages=[{"role": "user", "content": parts}]).model_dump_json(
        exclude_unset=True
    )


class FrontEnd:
    def __init__(self, checkpoint: str, **options: object) -> None:
        self.config = EngineArgs(checkpoint, max_model_len=32768, **options).create_engine_config()
        self.renderer = renderer_from_config(self.config)
        self.processor = InputProcessor(self.config, self.renderer)
        self.encoder = MsgpackEncoder()

    async def send(self, file: bytes, is_valid: bool = False) -> None:
        request = ChatCompletionRequest.model_validate_json(body(file))
        try:
            _, (prompt,) = await self.renderer.render_chat_async(
                [request.messages],
                request.build_chat_params(),
                request.build_tok_params(self.config.model_config),
            )
        except Exception as error:
            record("refusals", [create_error_response(error).error.code, type(error).__name__])
            if is_valid:
                raise
            return
        message = self.processor.process_inputs("0", prompt, SamplingParams(), ("generate",))
        self.encoder.encode(message)
        (feature,) = message.mm_features
        record("hashes", feature.identifier)
        values = feature.data and feature.data.get_data()  # none after a hit in the cache
        record("inputs", dict(digests([str(message.prompt_token_ids), values])))


async def main(route: str, checkpoint: str, *names: str) -> None:
    photos, cached = [*map(Path, names)], FrontEnd(checkpoint)
    for photo in photos:
        screen = screenshot(photo)
        screens = encoded(screen, "PNG"), encoded(screen.convert("RGBA"), "PNG")
        for file in (photo.read_bytes(), *screens) * 2:  # the second time, it is in the cache
            await cached.send(file, is_valid=True)
    # Without the cache, pictures that were not decoded at first have to be after all.
    for front_end in (cached, FrontEnd(checkpoint, mm_processor_cache_gb=0)):
        for file in [*odd_files(photos[0]), photos[0].read_bytes()] * 2:
            await front_end.send(file)
    engines = {row.engine for row in hf_fastpatch.stats() if "Processor" in row.route}
    if route != "compare" and engines != (set() if route == "plain" else {"native"}):
        sys.exit(f"unexpected engines:\n{hf_fastpatch.stats()}")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
