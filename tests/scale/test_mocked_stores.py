"""gs:// and hf://, through the real client libraries, against small stand-ins for the two services on loopback."""

import base64
import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest

from tests.scale.trial import contents, run

HUB_TOKEN = "hf_dummy0123456789"


@contextlib.contextmanager
def serving(answer, protocol="HTTP/1.0"):
    """`answer` takes the method, path, query, headers and body, and gives a status, a body and maybe headers."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = protocol

        def handle_any(self):
            url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
            query = dict(parse_qsl(url.query))
            status, data, *headers = answer(self.command, unquote(url.path), query, self.headers, body)
            is_json = not isinstance(data, bytes)
            if is_json:
                data = json.dumps(data).encode()
            elif span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
                status, data = 206, data[int(span[1]) : int(span[2] or len(data)) + 1]
            self.send_response(status)
            kind = "application/json" if is_json else "application/octet-stream"
            for name, value in [("Content-Length", len(data)), ("Content-Type", kind), *headers]:
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data * (self.command != "HEAD"))

        do_GET = do_HEAD = do_POST = do_DELETE = handle_any

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


class Hub:
    """One dataset repository, `someone/data`."""

    def __init__(self):
        self.files, self.commits, self.before_commit = {".gitattributes": b""}, 0, lambda: None
        self.sent = 0
        """The bytes of files that were downloaded."""

    @property
    def head(self):
        return f"{self.commits:040x}"

    def entries(self, names):
        digests = {name: hashlib.sha1(self.files[name]).hexdigest() for name in names if name in self.files}
        return [{"type": "file", "path": n, "size": len(self.files[n]), "oid": oid} for n, oid in digests.items()]

    def __call__(self, method, path, query, headers, body):
        missing = 404, {}, ("X-Error-Code", "EntryNotFound")
        if path == "/api/validate-yaml":
            return 200, {}
        if not (found := re.fullmatch(r"(?:/api)?/datasets/someone/data(?:/([\w-]+)/main/?(.*))?", path)):
            return 404, {}, ("X-Error-Code", "RepoNotFound")
        action, name = found.groups()
        if action == "tree":
            below = self.entries(key for key in self.files if not name or key.startswith(name + "/"))
            return (200, below) if below else missing
        if action == "paths-info":
            return 200, self.entries(value for key, value in parse_qsl(body.decode()) if key == "paths")
        if action == "resolve":
            if name not in self.files:
                return missing
            first, last = re.findall(r"\d+", headers.get("Range", "")) or (0, len(self.files[name]))
            self.sent += len(self.files[name][int(first) : int(last) + 1])
            return 200, self.files[name]
        if action == "preupload":
            asked = json.loads(body)["files"]
            return 200, {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in asked]}
        if action == "commit":
            header, *added = (json.loads(line)["value"] for line in body.splitlines())
            self.before_commit()
            if header["parentCommit"] != self.head:
                return 412, {"error": f"A commit has happened since. You sent {headers['Authorization']}"}
            self.files |= {file["path"]: base64.b64decode(file["content"]) for file in added}
            self.commits += 1
            url = f"http://{headers['Host']}/datasets/someone/data/commit/{self.head}"
            return 200, {"commitUrl": url, "commitOid": self.head}
        return 200, {"id": "someone/data", "sha": self.head}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(hub := Hub()) as address:
        settings = {"HF_ENDPOINT": address, "HF_HOME": tmp_path / "hf", "HF_TOKEN": HUB_TOKEN, "TMPDIR": tmp_path}
        for name, value in (settings | {"HF_HUB_OFFLINE": 0, "no_proxy": "127.0.0.1"}).items():
            monkeypatch.setenv(name, str(value))
        yield hub


def test_a_dataset_reaches_the_hub_in_one_commit_and_is_read_back(hub, commands, shelf, clean, tmp_path):
    url = "hf://datasets/someone/data"
    run(f"{commands['tokenize']} -o {url}", tmp_path)
    assert hub.commits == 1
    assert hub.files == contents(clean["tokenize"][1]) | {".gitattributes": b""}
    assert not list(tmp_path.glob("varprep-*"))
    assert "already holds a dataset" in run(f"{commands['pack']} -o {url}", tmp_path, status=1).said
    run(f"{commands['pack'].replace(f'{shelf}/examples', url)} -o out", tmp_path)
    assert contents(tmp_path / "out/train") == contents(clean["pack"][1] / "train")


def test_a_commit_that_another_has_overtaken_publishes_nothing_and_resumes(hub, commands, clean, tmp_path):
    command = f"{commands['pack']} -o hf://datasets/someone/data/packed"
    hub.before_commit = lambda: setattr(hub, "commits", 1)
    (line,) = run(command, tmp_path, status=1).said.splitlines()
    assert "A commit has happened" in line
    assert HUB_TOKEN not in line
    assert list(hub.files) == [".gitattributes"]
    assert not run(command, tmp_path).tasks
    del hub.files[".gitattributes"]
    assert hub.files == {f"packed/{name}": data for name, data in contents(clean["pack"][1]).items()}


def test_a_repository_that_is_missing_or_in_use_is_refused(hub, commands, tmp_path):
    hub.files["README.md"] = b"mine"
    assert "holds README.md" in run(f"{commands['pack']} -o hf://datasets/someone/data", tmp_path, status=1).said
    assert "Create it first" in run(f"{commands['pack']} -o hf://datasets/someone/other", tmp_path, status=1).said
    assert not hub.commits


class CloudStorage:
    """The JSON API of one bucket."""

    def __init__(self):
        self.objects = {}

    def entry(self, name):
        checksum = base64.b64encode(hashlib.md5(self.objects[name]).digest()).decode()
        return {"name": name, "bucket": "bucket", "size": str(len(self.objects[name])), "md5Hash": checksum}

    def __call__(self, method, path, query, headers, body):
        name = path.partition("/b/bucket/o")[2].lstrip("/")
        if path == "/session":
            self.objects[query["name"]] = body
            return 200, self.entry(query["name"])
        if query.get("uploadType") == "resumable":
            return 200, {}, ("Location", f"http://{headers['Host']}/session?name={json.loads(body)['name']}")
        if query.get("uploadType") == "multipart":
            about, data = re.findall(rb"\n\n(.*?)\n" + re.escape(body.split()[0]), body, re.DOTALL)
            if (name := json.loads(about)["name"]) in self.objects and query.get("ifGenerationMatch") == "0":
                return 412, {"error": {"code": 412, "message": "Precondition failed"}}
            self.objects[name] = data
            return 200, self.entry(name)
        if not name:
            prefix = query.get("prefix", "")
            names = [key for key in sorted(self.objects) if key.startswith(prefix)]
            deep = [key for key in names if "delimiter" in query and "/" in key[len(prefix) :]]
            prefixes = sorted({key[: key.index("/", len(prefix)) + 1] for key in deep})
            return 200, {"items": [self.entry(key) for key in names if key not in deep], "prefixes": prefixes}
        name, _, target = name.partition("/rewriteTo/b/bucket/o/")
        if name not in self.objects:
            return 404, {"error": {"code": 404, "message": "No such object"}}
        if target:
            self.objects[target] = self.objects[name]
            return 200, {"done": True, "resource": self.entry(target)}
        if method == "DELETE":
            del self.objects[name]
            return 204, b""
        return 200, self.objects[name] if query.get("alt") == "media" else self.entry(name)


@pytest.mark.skipif(not find_spec("gcsfs"), reason="gcsfs is not installed")
def test_a_dataset_is_written_to_cloud_storage_and_read_back(commands, shelf, clean, tmp_path, monkeypatch):
    with serving(storage := CloudStorage()) as address:
        # Without these, gcsfs would ask Google for credentials, and for the kind of machine and of bucket.
        settings = {"FSSPEC_GS_TOKEN": "anon", "NO_GCE_CHECK": "true", "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false"}
        for name, value in (settings | {"STORAGE_EMULATOR_HOST": address, "no_proxy": "127.0.0.1"}).items():
            monkeypatch.setenv(name, value)
        run(f"{commands['tokenize']} -o gs://bucket/out --temp-dir scratch", tmp_path)
        run(f"{commands['pack'].replace(f'{shelf}/examples', 'gs://bucket/out')} -o out", tmp_path)
    assert storage.objects == {f"out/{name}": data for name, data in contents(clean["tokenize"][1]).items()}
    assert contents(tmp_path / "out/train") == contents(clean["pack"][1] / "train")
