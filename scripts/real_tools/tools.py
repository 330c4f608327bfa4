"""How each tool is installed and run. A run returns the tool's own results, for comparison."""

import base64
import hashlib
import json
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, NamedTuple

import pandas


class Run(NamedTuple):
    checkpoint: Path
    samples: list[Path]  # photos, then videos
    folder: Path  # new, and the tool's working directory
    route: str  # by which we are attached, or "plain"
    start: Callable[..., "subprocess.Popen[bytes]"]

    def complete(self, *command: object) -> None:
        if self.start(*command).wait():
            raise RuntimeError(f"{command[0]} failed; see {self.folder / 'output.txt'}")


def _conversations(run: Run, medium: Callable[[str, Path], Any]) -> Iterator[dict[str, Any]]:
    for index, path in enumerate(run.samples):
        kind = "video" if path.suffix == ".mp4" else "image"
        messages = [
            {"role": "user", "content": f"<{kind}>What is this?"},
            {"role": "assistant", "content": f"Sample {index}."},
        ]
        yield {"messages": messages, "images": [], "videos": [], f"{kind}s": [medium(kind, path)]}


def _write_dataset(run: Run) -> None:
    rows = list(_conversations(run, lambda _, path: str(path)))
    (run.folder / "data.json").write_text(json.dumps(rows))


def _training_arguments(**options: object) -> list[object]:
    options |= {
        "output_dir": "tuned",
        "num_train_epochs": 1,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 1,
        "learning_rate": 1e-3,
        "logging_steps": 1,
        "dataloader_num_workers": 1,
        "use_cpu": True,
        "report_to": "none",
    }
    return [word for name, value in options.items() for word in (f"--{name}", value)]


def _train(run: Run, *command: object) -> dict[str, Any]:
    run.complete(*command)
    (saved,) = run.folder.glob("tuned/**/checkpoint-*")
    steps = json.loads((saved / "trainer_state.json").read_text())["log_history"]
    return {
        "losses": [step["loss"] for step in steps if "loss" in step],
        "weights": hashlib.sha256((saved / "model.safetensors").read_bytes()).hexdigest(),
    }


def _prepare_llama_factory(run: Run) -> list[object]:
    _write_dataset(run)
    columns = {name: name for name in ("messages", "images", "videos")}
    tags = {"role_tag": "role", "content_tag": "content"}
    tags |= {"user_tag": "user", "assistant_tag": "assistant"}
    info = {"file_name": "data.json", "formatting": "sharegpt", "columns": columns, "tags": tags}
    (run.folder / "dataset_info.json").write_text(json.dumps({"data": info}))
    return _training_arguments(
        model_name_or_path=run.checkpoint,
        stage="sft",
        do_train=True,
        finetuning_type="full",
        template="qwen3_vl_nothink",
        dataset="data",
        dataset_dir=".",
        cutoff_len=32768,
        disable_shuffling=True,
    )


def llama_factory(run: Run) -> dict[str, Any]:
    return _train(run, "llamafactory-cli", "train", *_prepare_llama_factory(run))


def _prepare_ms_swift(run: Run) -> list[object]:
    _write_dataset(run)
    # The template holds the published token ids, and the tiny vocabulary has others.
    config = json.loads((run.checkpoint / "config.json").read_text())
    (run.folder / "token_ids.py").write_text(
        "from swift.template.templates.qwen import Qwen2VLTemplate as template\n"
        + "".join(
            f"template.{key} = {config[key]}\n" for key in ("image_token_id", "video_token_id")
        )
    )
    return _training_arguments(
        model=run.checkpoint,
        model_type="qwen3_vl",
        template="qwen3_vl",
        external_plugins="token_ids.py",
        tuner_type="full",
        torch_dtype="float32",
        dataset="data.json",
        max_length=32768,
        dataset_shuffle=False,
        train_dataloader_shuffle=False,
        strict=True,
        check_model=False,  # which would contact ModelScope
    )


def ms_swift(run: Run) -> dict[str, Any]:
    return _train(run, "swift", "sft", *_prepare_ms_swift(run))


def _prepare_verl(run: Run) -> list[object]:
    def medium(kind: str, path: Path) -> dict[str, Any]:
        return {"bytes": path.read_bytes()} if kind == "image" else {"video": str(path)}

    pandas.DataFrame(_conversations(run, medium)).to_parquet(run.folder / "data.parquet")
    return [run.checkpoint, "data.parquet"]


def verl(run: Run) -> dict[str, Any]:
    run.complete("python", Path(__file__).with_name("verl_epoch.py"), *_prepare_verl(run))
    return {}


def _prepare_json(run: Run) -> list[object]:
    _write_dataset(run)
    return [run.checkpoint, "data.json"]


# For each loader: the tool whose environment it uses, and what prepares its data and arguments.
LOADERS = {
    "qwen": ("trl", _prepare_json),
    "trl": ("trl", _prepare_json),
    "llama-factory": ("llama-factory", _prepare_llama_factory),
    "ms-swift": ("ms-swift", _prepare_ms_swift),
    "verl": ("verl", _prepare_verl),
}


def _reply(port: int, model: Path, sample: Path) -> str:
    if sample.suffix == ".mp4":
        medium = {"type": "video_url", "video_url": {"url": str(sample)}}
    else:
        url = f"data:image/jpeg;base64,{base64.b64encode(sample.read_bytes()).decode()}"
        medium = {"type": "image_url", "image_url": {"url": url}}
    message = {"role": "user", "content": [medium, {"type": "text", "text": "What is this?"}]}
    body = {"model": str(model), "messages": [message], "max_tokens": 8, "temperature": 0}
    body["chat_template_kwargs"] = {"num_frames": None}  # the default clashes with the model's fps
    connection = HTTPConnection("127.0.0.1", port, timeout=600)
    headers = {"Content-Type": "application/json"}
    connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
    response = connection.getresponse()
    if response.status != 200:
        raise RuntimeError(f"the server answered {response.status}: {response.read().decode()}")
    return json.load(response)["choices"][0]["message"]["content"]


def serve(run: Run) -> dict[str, Any]:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    options = "--host", "127.0.0.1", "--port", port, "--device", "cpu"
    with run.start("transformers", "serve", run.checkpoint, *options) as server:
        try:
            while "Uvicorn running" not in (run.folder / "output.txt").read_text():
                if server.poll() is not None:
                    raise RuntimeError(f"the server stopped; see {run.folder / 'output.txt'}")
                time.sleep(0.5)
            return {"replies": [_reply(port, run.checkpoint, sample) for sample in run.samples]}
        finally:
            server.terminate()


def _script(name: str, run: Run) -> dict[str, Any]:
    photos = [sample for sample in run.samples if sample.suffix == ".jpg"]
    run.complete("python", Path(__file__).with_name(name), run.route, run.checkpoint, *photos)
    return {}


class Tool(NamedTuple):
    run: Callable[[Run], dict[str, Any]]
    model: str
    requirements: list[str]
    alone: str = ""  # installed without its own requirements, which bring another torch
    routes: tuple[str, ...] = ("exec",)  # whose whole run is compared with a plain one
    feeds_a_model: bool = True  # with every sample


_VLLM_NEEDS = """
    aiohttp anthropic blake3 cachetools cbor2 cloudpickle compressed-tensors==0.20.1
    depyf==0.20.0 einops fastapi[standard]<0.137 ijson jsonschema lark==1.2.2 llguidance<1.8
    mcp<3 meteorjson<4 mistral_common[image] model-hosting-container-standards<1 msgspec
    numba==0.65.0 openai opencv-python-headless opentelemetry-exporter-otlp opentelemetry-sdk
    opentelemetry-semantic-conventions-ai oss-harmony outlines_core==0.2.14 partial-json-parser
    prometheus-fastapi-instrumentator psutil py-cpuinfo pybase64 python-json-logger pyzmq
    requests sentencepiece setproctitle tiktoken transformers==5.27.1 watchfiles xgrammar==0.2.9
"""  # without the libraries for GPUs
TOOLS = {
    "llama-factory": Tool(llama_factory, "qwen3_vl", ["llamafactory==0.9.5"]),
    "ms-swift": Tool(ms_swift, "qwen3_vl", ["ms-swift==4.6.0", "qwen-vl-utils==0.0.14"]),
    # This dataset class cannot work out the positions of a Qwen3-VL video.
    "verl": Tool(verl, "qwen2_5_vl", ["verl==0.9.1", "qwen-vl-utils==0.0.14"]),
    "serve": Tool(serve, "qwen3_vl", ["transformers[serving]==5.27.1"]),
    "unsloth": Tool(
        partial(_script, "unsloth_batches.py"),
        "qwen3_vl",
        ["transformers==5.27.1", "datasets==5.2.0", "psutil", "requests"],
        alone="unsloth-zoo==2026.12.13",
        routes=(),
        feeds_a_model=False,
    ),
    "trl": Tool(
        partial(_script, "trl_batches.py"),
        "qwen3_vl",
        ["trl==1.21.0", "transformers==5.27.1", "datasets==5.2.0"],
        routes=(),
        feeds_a_model=False,
    ),
    "vllm": Tool(
        partial(_script, "vllm_requests.py"),
        "qwen3_vl",
        _VLLM_NEEDS.split(),
        alone="vllm==0.36.0",
        feeds_a_model=False,
    ),
    "sglang": Tool(
        partial(_script, "sglang_choices.py"),
        "qwen3_vl",
        [
            "transformers==5.19.0",
            "pillow<13",
            "aiohttp",
            "meteorjson<4",
            "msgspec",
            "psutil",
            "pybase64",
            "pydantic",
            "pyzmq",
            "requests",
        ],
        alone="sglang==1.0.1",
        routes=("exec", "enable", "swap_in", "plugin"),
        feeds_a_model=False,
    ),
}
