import io
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from mmproc import build_processor
from support import GOLDEN, TINY_MODEL, spec


def zipped(name, data):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("other.txt", "other")
        archive.writestr(name, data)
    return stream.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path not in self.server.files:
            self.send_error(404)
            return
        body, headers = self.server.files[self.path]
        self.send_response(200)
        for key, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("MMPROC_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as running:
        running.files, running.url = {}, f"http://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


def test_the_error_names_the_command_and_the_command_mends_it(mmproc, server, tmp_path):
    config = spec("fasttext_sentence_vector", model_file="wiki.en.bin")
    with pytest.raises(FileNotFoundError, match=r"run: mmproc fetch wiki\.en\.bin"):
        build_processor(config)
    server.files["/wiki.en.zip"] = zipped("wiki.en.bin", TINY_MODEL.read_bytes()), {}
    assert mmproc("fetch", "wiki.en.bin", "--mirror", server.url)[0] == 0
    assert build_processor(config)({"text": "dog"})["text"].shape == (8,)
    assert [path.name for path in tmp_path.iterdir()] == ["wiki.en.bin"]
    server.files.clear()
    assert "is there already" in mmproc("fetch", "wiki.en.bin", "--mirror", server.url)[1]


@pytest.mark.parametrize("name", ["glove.6B.300d", "fasttext.en.300d"])
def test_embeddings_go_by_their_alias(mmproc, server, name):
    vectors = (GOLDEN / "glove.6B.50d.txt").read_bytes()
    server.files |= {"/glove.6B.zip": (zipped("glove.6B.300d.txt", vectors), {}), "/wiki.en.vec": (vectors, {})}
    assert mmproc("fetch", name, "--mirror", server.url)[0] == 0
    assert build_processor(spec("glove", vocab={"embedding_name": name})).get_vocab_size() == 20


@pytest.mark.parametrize(
    ("name", "files", "cause"),
    [
        ("wiki.en.vec", {}, "404"),
        ("wiki.en.vec", {"/wiki.en.vec": (b"half", {"Content-Length": 8})}, "ended after 4 of 8 bytes"),
        ("wiki.en.vec", {"/wiki.en.vec": (b"<p>Log in", {"Content-Type": "text/html"})}, "a web page"),
        ("wiki.en.bin", {"/wiki.en.zip": (zipped("wiki.en.bin", "model").replace(b"model", b"mudel"), {})}, "CRC"),
        ("wiki.en.bin", {"/wiki.en.zip": (zipped("else.bin", "model"), {})}, "no item named"),
        ("wiki.eng.bin", {}, "Did you mean 'wiki.en.bin'"),
    ],
)
def test_a_failed_download_leaves_nothing(mmproc, server, tmp_path, name, files, cause):
    server.files |= files
    status, output = mmproc("fetch", name, "--mirror", server.url)
    assert status == 1 and cause in output and list(tmp_path.iterdir()) == []
