"""URLs, from a server of the test's own on loopback."""

import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO

import pytest
from support import Fast, Pil, Video2, assert_parity, ours, picture

import hf_fastpatch
from hf_fastpatch.processors.compat import download
from hf_fastpatch.sources import downloads

picture().save(_file := BytesIO(), "PNG")
PNG, finished = _file.getvalue(), threading.Event()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        what = self.path[1:].partition("?")[0]
        if what == "silent":
            return finished.wait(30)
        self.send_response(int(what) if what.isdecimal() else 200)
        self.send_header("Location", "/200")
        if what != "endless":
            self.send_header("Content-Length", str(10**12 if what == "huge" else len(PNG)))
        self.end_headers()
        with suppress(OSError):
            for _ in range(1000 if what == "endless" else 1):
                self.wfile.write(PNG)

    def log_message(self, *args):
        pass


@pytest.fixture(scope="module")
def address():
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        finished.set()
        server.shutdown()


def by_qwen_vl_utils(kind):
    return lambda url: hf_fastpatch.process_vision_info([{"content": [{kind: url}]}])


def by_upstreams_steps(url):
    processor = ours(Video2)
    processor.resize = processor.resize
    return processor(url)


ROUTES = {
    "images": lambda url: ours(Fast)(url),
    "pillow": lambda url: ours(Pil)(url),
    "video": lambda url: ours(Video2)(url),
    "overridden video": by_upstreams_steps,
    "qwen-vl-utils image": by_qwen_vl_utils("image"),
    "qwen-vl-utils video": by_qwen_vl_utils("video"),
}
every_route = pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)


@every_route
@pytest.mark.parametrize("status", ["403 Forbidden", "404 Not Found", "599;"])
def test_the_body_of_an_error_is_no_picture(address, route, status):
    with pytest.raises(OSError, match=f"answered {status}") as caught:
        route(f"{address}/{status[:3]}?signature=secret")
    assert "secret" not in str(caught.value)


def test_a_redirect_is_followed(address):
    assert_parity(f"{address}/302", clean=picture())


@every_route
def test_a_silent_server(address, route, monkeypatch):
    monkeypatch.setattr(downloads, "SECONDS_OF_SILENCE", 0.1)
    with pytest.raises(Exception, match=r"/silent: ReadTimeout.*within 0.1 seconds"):
        route(f"{address}/silent")


@every_route
def test_a_declared_size_over_the_limit(address, route):
    with pytest.raises(OSError, match=r"/huge.*over the limit.*pass its path"):
        route(f"{address}/huge")


def test_a_body_that_goes_on(address, monkeypatch):
    with pytest.raises(OSError, match="over the limit of 100,000 bytes"):
        download(f"{address}/endless", 100_000)
    monkeypatch.setattr(downloads, "SECONDS_IN_ALL", 0)
    with pytest.raises(OSError, match="in the limit of 0 seconds"):
        download(f"{address}/endless")
