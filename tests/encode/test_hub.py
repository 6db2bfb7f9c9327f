import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from varprep.encode.tokenizer.finding import find_template, find_tokenizer
from varprep.errors import VarprepError


class Hub(BaseHTTPRequestHandler):
    """One model, org/model, with the files of `server.files` on its only branch."""

    def do_GET(self):
        files = self.server.files
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.server.asked.append(self.path)
        status, body, code = 404, b"", "RepoNotFound"
        if self.server.is_down:
            status = 503
        elif self.path.startswith(f"/api/models/org/model/tree/{commit}"):
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in files.items()
            ]
            status, body = 200, json.dumps(tree).encode()
        elif self.path.removesuffix(f"/revision/{commit}").removesuffix("/revision/main") == "/api/models/org/model":
            listing = {"id": "org/model", "sha": commit, "siblings": [{"rfilename": one} for one in files]}
            status, body = 200, json.dumps(listing).encode()
        elif self.path.startswith(("/org/model/resolve/main/", f"/org/model/resolve/{commit}/")):
            name, code = self.path.split("/", 5)[5], "EntryNotFound"
            status, body = (200, files[name]) if name in files else (404, b"")
        elif "org/model/" in self.path:
            code = "RevisionNotFound"
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Repo-Commit", commit)
        self.send_header(*(("ETag", hashlib.sha1(body).hexdigest()) if status == 200 else ("X-Error-Code", code)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.files = {"tokenizer.json": b"one", "additional_chat_templates/rag.jinja": b"rag", "model.bin": b"large"}
    server.asked, server.is_down = [], False
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the library's retries
    for name, value in {  # the library reads its variables once, on import
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }.items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setattr(f"huggingface_hub.file_download.{name}", value, raising=False)  # 0.x keeps a copy
    yield server
    server.shutdown()
    server.server_close()


def test_a_cached_model_costs_one_request(hub):
    first = find_tokenizer("org/model")
    assert first == {"tokenizer.json": b"one", "additional_chat_templates/rag.jinja": b"rag"}
    hub.asked.clear()
    assert find_tokenizer("org/model") == first
    assert len(hub.asked) == 1


def test_a_new_commit_replaces_the_cached_copy(hub):
    find_tokenizer("org/model")
    hub.files["tokenizer.json"] = b"two"
    assert find_tokenizer("org/model")["tokenizer.json"] == b"two"


def test_an_older_vocabulary_is_fetched_only_where_there_is_no_tokenizer_json(hub):
    hub.files["tokenizer.model"] = b"pieces"
    assert "tokenizer.model" not in find_tokenizer("org/model")
    del hub.files["tokenizer.json"]
    assert set(find_tokenizer("org/model")) == {"tokenizer.model", "additional_chat_templates/rag.jinja"}


def test_a_partly_cached_model_is_completed(hub):
    assert list(find_template("org/model")) == ["additional_chat_templates/rag.jinja"]
    assert find_tokenizer("org/model")["tokenizer.json"] == b"one"


def test_without_the_hub_a_cached_copy_is_used(hub):
    find_tokenizer("org/model")
    hub.is_down = True
    assert find_tokenizer("org/model")["tokenizer.json"] == b"one"


def test_a_hub_that_never_answers_is_given_up_for_the_cached_copy_or_one_line(hub, monkeypatch):
    find_tokenizer("org/model")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 0.02)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert find_tokenizer("org/model")["tokenizer.json"] == b"one"
        with pytest.raises(VarprepError, match=r"timed out.* no copy is cached"):
            find_tokenizer("org/other")


def test_without_the_hub_or_a_copy_there_is_one_line(hub):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(VarprepError, match=r"download failed .* no copy is cached"):
        find_tokenizer("org/model")


def test_a_commit_that_was_first_fetched_by_its_hash_is_later_found_offline(hub, monkeypatch):
    find_tokenizer("org/model", hashlib.sha1(repr(hub.files).encode()).hexdigest())
    find_tokenizer("org/model")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert find_tokenizer("org/model")["tokenizer.json"] == b"one"


def test_offline_mode_asks_nothing(hub, monkeypatch):
    find_tokenizer("org/model")
    hub.asked.clear()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert find_tokenizer("org/model")["tokenizer.json"] == b"one"
    with pytest.raises(VarprepError, match="HF_HUB_OFFLINE"):
        find_tokenizer("org/other")
    assert hub.asked == []


@pytest.mark.parametrize(("name", "revision", "cause"), [("org/other", None, "no such"), ("org/model", "v9", "'v9'")])
def test_an_unknown_model_or_revision_is_named(hub, name, revision, cause):
    with pytest.raises(VarprepError, match=cause):
        find_tokenizer(name, revision)
