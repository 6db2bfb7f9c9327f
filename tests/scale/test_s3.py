"""Inputs and outputs on a real S3 server, moto's, behind a layer that can fail requests. boto3 is the witness."""

import gzip
import json
import logging
import os
import signal
import socket
import threading
import uuid
from pathlib import Path

import pyarrow as pa
import pytest

from tests.read.test_token_files import write_megatron
from tests.samples import WORDS, ids_of, snippets, table, texts, tiny_tokenizer, write_jsonl
from tests.scale.trial import Trial, contents, run
from varprep.base import files

pytest.importorskip("s3fs")
moto = pytest.importorskip("moto.server")

KILLED = -signal.SIGKILL
KEY_ID, SECRET, TOKEN = "DUMMYKEYID0123456789", "dummy-secret-0123456789", "dummy-token-0123456789"


RESET, CUT = "reset", "cut"
"""Faults of a connection: it closes before the answer, or halfway through it."""


def _cut_short(body, connection):
    yield body[: len(body) // 2]
    connection.shutdown(socket.SHUT_RDWR)


class Front:
    """Notes each request as "METHOD PATH?QUERY". `rule` sees it first, and may give an error's status and code."""

    def __init__(self):
        self.requests, self.rule = [], None
        self._app, self._turn = moto.create_backend_app("s3"), threading.Lock()

    def __call__(self, environ, respond):
        method = "COPY" if "HTTP_X_AMZ_COPY_SOURCE" in environ else environ["REQUEST_METHOD"]
        request = f"{method} {environ['PATH_INFO']}?{environ['QUERY_STRING']}"
        self.requests.append(request)
        if fault := self.rule and self.rule(request):
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            if fault == RESET:
                environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
                raise ConnectionResetError
            if fault == CUT:
                with self._turn:
                    body = b"".join(self._app(environ, respond))
                return _cut_short(body, environ["werkzeug.socket"])
            status, code = fault
            respond(f"{status} Failed", [("Content-Type", "application/xml")])
            quoted = f"{environ.get('HTTP_AUTHORIZATION')} {environ.get('HTTP_X_AMZ_SECURITY_TOKEN')}"
            return [f"<Error><Code>{code}</Code><Message>{code}: {quoted}</Message></Error>".encode()]
        with self._turn:  # moto checks a condition and stores the object in two steps
            return list(self._app(environ, respond))

    def at(self, start, text, action, nth=1):
        """Call `action` at the `nth` request that has this method and holds `text`. It may give a fault."""
        seen = []

        def rule(request):
            if request.startswith(start) and text in request:
                seen.append(request)
                return action() if len(seen) == nth else None
            return None

        self.rule = rule

    def interrupt(self, start, text, command, cwd, number=signal.SIGKILL):
        """Run `command`, and signal it at that request, which fails."""
        self.at(start, text, lambda: os.killpg(trial.process.pid, number) or (403, "AccessDenied"))
        trial = Trial(command, cwd)
        return trial.wait(KILLED if number == signal.SIGKILL else 128 + number)


class Bucket:
    def __init__(self, client):
        self.client, self.name = client, f"bucket-{uuid.uuid4().hex[:8]}"
        self.url = f"s3://{self.name}"
        client.create_bucket(Bucket=self.name)

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def keys(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return [entry["Key"][len(prefix) :] for page in pages for entry in page.get("Contents", [])]

    def contents(self, prefix):
        def get(key):
            return self.client.get_object(Bucket=self.name, Key=prefix + key)["Body"].read()

        return {key: get(key) for key in self.keys(prefix)}

    def shown(self, prefix):
        return [key for key in self.keys(prefix) if not key.startswith(".partial/")]

    def uploads(self):
        return self.client.list_multipart_uploads(Bucket=self.name).get("Uploads", [])


@pytest.fixture(scope="module")
def server():
    import boto3
    import s3fs
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    front = Front()
    listener = make_server("127.0.0.1", 0, front, threaded=True)
    threading.Thread(target=listener.serve_forever, daemon=True).start()
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{listener.port}",
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_SESSION_TOKEN": TOKEN,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in settings.items():
            patch.setenv(name, value)
        yield front, boto3.Session().client("s3", endpoint_url=settings["AWS_ENDPOINT_URL"])
    s3fs.S3FileSystem.clear_instance_cache()
    listener.shutdown()


@pytest.fixture
def front(server):
    server[0].requests.clear()
    yield server[0]
    server[0].rule = None


@pytest.fixture
def bucket(server, tmp_path, monkeypatch):
    (tmp_path / "temp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temp"))
    return Bucket(server[1])


@pytest.fixture
def pack(commands, bucket):
    return f"{commands['pack']} -o {bucket.url}/out"


@pytest.fixture
def packed(clean):
    return contents(clean["pack"][1])


def test_from_urls_to_a_url_through_scratch_at_a_url_gives_the_local_bytes(commands, shelf, clean, bucket, tmp_path):
    """The blocks are read and written by forked workers, after their parent has used its own connections."""
    import datasets

    bucket.put("text.jsonl", (shelf / "text.jsonl").read_bytes())
    tokenize = commands["tokenize"].replace(f"{shelf}/text.jsonl", f"{bucket.url}/text.jsonl")
    run(f"{tokenize} -o {bucket.url}/examples --temp-dir {bucket.url}/scratch", tmp_path)
    pack = commands["pack"].replace(f"{shelf}/examples", f"{bucket.url}/examples")
    run(f"{pack} -o out --temp-dir {bucket.url}/scratch", tmp_path)

    def shards(found):
        return {name: data for name, data in found.items() if name.endswith(".arrow")}

    assert shards(bucket.contents("examples/")) == shards(contents(clean["tokenize"][1]))
    assert shards(contents(tmp_path / "out")) == shards(contents(clean["pack"][1]))
    assert not bucket.keys("scratch")
    loaded = datasets.load_from_disk(f"{bucket.url}/examples")["train"]
    assert list(loaded["input_ids"]) == table(shelf / "examples")["input_ids"].to_pylist()


def test_the_files_that_open_a_dataset_are_written_last(pack, packed, bucket, front, tmp_path):
    run(pack, tmp_path)
    shown = [request for request in front.requests if request.startswith(("PUT", "COPY")) and "/out/" in request]
    assert [request.rpartition("/")[2] for request in shown[-2:]] == ["dataset_dict.json?", "varprep.json?"]
    assert bucket.contents("out/") == packed
    assert not os.listdir(tmp_path / "temp")
    assert "already holds a dataset" in run(pack, tmp_path, status=1).said
    assert "--overwrite can't replace" in run(f"{pack} --overwrite", tmp_path, status=2).said
    assert bucket.contents("out/") == packed


def test_a_prefix_with_foreign_objects_is_refused_and_its_neighbours_are_spared(pack, packed, bucket, tmp_path):
    bucket.put("out/train/notes.txt", b"mine")
    assert "holds train/notes.txt" in run(pack, tmp_path, status=1).said
    assert bucket.contents("") == {"out/train/notes.txt": b"mine"}
    bucket.put("ou/", b"")  # what a console makes for "create folder"
    run(pack.removesuffix("t"), tmp_path)
    assert bucket.contents("out/") == {"train/notes.txt": b"mine"}
    assert bucket.contents("ou/") == packed | {"": b""}


def test_listings_of_over_a_thousand_keys_are_read_and_cleared_to_their_end(shelf, bucket, tmp_path):
    from moto.core import DEFAULT_ACCOUNT_ID
    from moto.s3.models import s3_backends

    put, records = s3_backends[DEFAULT_ACCOUNT_ID]["aws"].put_object, texts(3)
    for number in range(1100):
        put(bucket.name, f"in/.hidden/{number:04d}", b"x")
        put(bucket.name, f"out/.partial/gone/train/data-{number:05d}-of-01100.arrow", b"x")
    for number, record in enumerate(records):
        put(bucket.name, f"in/part-{number}.jsonl.gz", gzip.compress(json.dumps(record).encode()))
    assert len(files.list_files(f"{bucket.url}/in")) == 1103
    command = f"tokenize {bucket.url}/in '{bucket.url}/in/**/*.gz' --tokenizer {shelf}/tokenizer --workers 1"
    run(f"{command} -o {bucket.url}/out", tmp_path)
    assert bucket.keys("out/") == bucket.shown("out/")
    (tmp_path / "train").mkdir()
    (tmp_path / "train/data.arrow").write_bytes(*bucket.contents("out/train/data-").values())
    assert table(tmp_path)["input_ids"].to_pylist() == 2 * [ids_of(record["text"]) for record in records]


@pytest.mark.parametrize(
    ("method", "text", "scratch"),
    [("PUT", "/train/data-00003", ""), ("COPY", "/out/train/data-00002", "URL"), ("PUT", "/out/dataset_dict", "")],
)
def test_a_killed_upload_opens_as_no_dataset_and_resumes(method, text, scratch, pack, packed, bucket, front, tmp_path):
    import datasets

    pack += f" --temp-dir {bucket.url}/scratch" if scratch else ""
    front.interrupt(method, text, pack, tmp_path)
    assert not {"varprep.json", "dataset_dict.json"} & set(bucket.keys("out/"))
    with pytest.raises(FileNotFoundError):
        datasets.load_from_disk(f"{bucket.url}/out")
    front.requests.clear()
    assert "finished by an earlier attempt" in run(pack, tmp_path).said
    assert not [request for request in front.requests if request.startswith("PUT") and "data-00000" in request]
    assert bucket.contents("") == {f"out/{name}": data for name, data in packed.items()}
    assert not os.listdir(tmp_path / "temp")


def test_shards_of_a_try_with_other_options_are_never_taken(pack, packed, bucket, front, tmp_path):
    """Those of another seed have the same names and sizes."""
    for options in ("", "--seed 1", "--shard-size 100KB"):
        front.interrupt("PUT", "/train/data-00003", f"{pack} {options}", tmp_path)
    run(pack, tmp_path)
    assert bucket.contents("out/") == packed


@pytest.mark.parametrize(
    ("method", "text", "winner"),
    [("PUT", "/train/data-00002", 1), ("PUT", "claim.json", 1), ("COPY", "/out/train/data-00002", 0)],
)
def test_two_runs_aimed_at_one_url_never_mix(method, text, winner, pack, packed, bucket, front, tmp_path):
    """The second run does all its work while a request of the first is held up. Each has a disk of its own."""
    held, released = threading.Event(), threading.Event()
    front.at(method, text, lambda: held.set() or (released.wait(60) and None))
    first = Trial(f"{pack} --temp-dir first" + " --seed 1" * winner, tmp_path)
    assert held.wait(60)
    second = run(f"{pack} --temp-dir second" + " --seed 1" * (1 - winner), tmp_path, status=1 - winner)
    released.set()
    first.wait(winner)
    assert "already holds a dataset" in first.said if winner else "another run is publishing" in second.said
    assert bucket.contents("out/") == packed


def test_an_object_that_is_replaced_while_it_is_read_fails_the_run(commands, shelf, bucket, front, tmp_path):
    text = (shelf / "text.jsonl").read_bytes()
    bucket.put("text.jsonl", text)
    front.at("GET", "text.jsonl", lambda: bucket.put("text.jsonl", text.replace(b" w17 ", b" w18 ")), nth=4)
    command = commands["tokenize"].replace(f"{shelf}/text.jsonl", f"{bucket.url}/text.jsonl")
    assert "changed while it was being read" in run(f"{command} --workers 1 -o out", tmp_path, status=1).said
    assert not (tmp_path / "out").exists()


def test_requests_that_fail_once_are_tried_again(pack, packed, bucket, front, tmp_path):
    faults = {"GET": (500, "InternalError"), "PUT": (503, "SlowDown"), "COPY": (500, "InternalError")}
    front.rule = lambda request: faults.pop(request.split()[0], None)
    run(pack, tmp_path)
    assert not faults
    assert bucket.contents("out/") == packed


def test_a_refused_request_is_one_line_without_credentials_and_the_work_is_kept(pack, packed, bucket, front, tmp_path):
    front.at("PUT", "/train/data-00003", lambda: (403, "AccessDenied"))
    failed = run(pack, tmp_path, status=1)
    (line,) = failed.said.splitlines()
    assert "data-00003" in line
    assert "AccessDenied" in line
    assert not bucket.shown("out/")
    again = run(pack, tmp_path)
    assert "finished by an earlier attempt" in again.said
    assert bucket.contents("out/") == packed
    assert not [secret for secret in (KEY_ID, SECRET, TOKEN) if secret in line + again.said]


def test_credentials_in_a_url_reach_no_message_manifest_or_card(commands, shelf, bucket, tmp_path):
    bucket.put("text.jsonl", (shelf / "text.jsonl").read_bytes())
    bucket.client.put_object_acl(Bucket=bucket.name, Key="text.jsonl", ACL="public-read")
    signed = bucket.client.generate_presigned_url("get_object", {"Bucket": bucket.name, "Key": "text.jsonl"})
    assert KEY_ID in signed
    tokenize = f"--tokenizer {shelf}/tokenizer --workers 1 -o out"
    trials = [
        run(f"{commands['pack']} -o s3://someone:typed-secret@{bucket.name}/out", tmp_path, status=1),
        run(f"tokenize s3://someone:typed-secret@{bucket.name}/text.jsonl {tokenize}", tmp_path, status=1),
        run(f"tokenize '{signed}' --validation-input '{signed}' {tokenize}", tmp_path),
    ]
    written = "".join(trial.said for trial in trials) + repr(contents(tmp_path / "out"))
    assert f"/{bucket.name}/text.jsonl" in Path(tmp_path, "out/varprep.json").read_text()
    assert not [secret for secret in (KEY_ID, SECRET, TOKEN, "typed-secret", "Signature") if secret in written]


@pytest.mark.parametrize("size", [1000, 17 << 20])
def test_a_writer_that_fails_publishes_no_object_and_aborts_its_upload(size, bucket, front):
    with pytest.raises(KeyboardInterrupt), files.atomic_writer(f"{bucket.url}/object") as stream:
        stream.write(bytes(size))
        raise KeyboardInterrupt
    del stream
    assert any("partNumber" in request for request in front.requests) == (size > 1000)
    assert not bucket.keys()
    assert not bucket.uploads()


def test_the_parts_of_an_interrupted_upload_are_not_left_to_be_paid_for(shelf, bucket, front, tmp_path):
    command = f"pad {shelf}/examples --seq-len 1280 -o {bucket.url}/out"
    front.interrupt("PUT", "partNumber=2", command, tmp_path, signal.SIGINT)
    assert not bucket.uploads()
    front.interrupt("PUT", "partNumber=2", command, tmp_path)
    assert bucket.uploads()
    assert not [key for key in bucket.keys("out/") if "/train/" in key and ".provenance" not in key]
    run(command, tmp_path)
    assert not bucket.uploads()
    run(f"verify {bucket.url}/out", tmp_path)


def test_a_missing_bucket_is_one_line_and_is_not_made(commands, bucket, tmp_path):
    (line,) = run(f"{commands['pack']} -o s3://no-such-bucket/out", tmp_path, status=1).said.splitlines()
    assert "s3://no-such-bucket/out" in line
    assert "no-such-bucket" not in [entry["Name"] for entry in bucket.client.list_buckets()["Buckets"]]


def test_the_commands_of_the_docs_run(bucket, shell):
    (code,) = [code for _, code in snippets("docs/guides/large-data.md") if "s3://corpus" in code]
    lines = "".join(json.dumps(record) + "\n" for record in texts(200)).encode()
    for part in (0, 1):
        bucket.put(f"corpus/part-{part}.jsonl.zst", pa.compress(lines, "zstd", asbytes=True))
    shell(
        "set -e; pip() { :; }\n"
        + code.replace("s3://", f"{bucket.url}/")
        + f"varprep verify {bucket.url}/prepared/rows"
    )
    assert json.loads(bucket.contents("prepared/rows/")["varprep.json"])["splits"]["train"]["ledger"]["records"] == 400


def test_near_copies_are_found_through_scratch_at_a_url(shelf, bucket, tmp_path):
    starts = [" ".join(WORDS[start : start + 60]) for start in (0, 100, 200)]
    write_jsonl(tmp_path / "a.jsonl", [{"text": f"{start} {end}"} for start in starts for end in ("w1", "w2")])
    run(f"tokenize a.jsonl --tokenizer {shelf}/tokenizer -o twice", tmp_path)
    for out, flag in (("local", ""), ("remote", f"--temp-dir {bucket.url}/scratch")):
        assert "kept 3 of 6" in run(f"dedup twice --near 0.8 -o {out} {flag}", tmp_path).said
    assert contents(tmp_path / "remote") == contents(tmp_path / "local") and not bucket.keys("scratch")


def test_a_megatron_dataset_is_read_by_its_prefix(bucket, tmp_path):
    documents = [ids_of(record["text"]) for record in texts(9000)]
    write_megatron(tmp_path / "a.bin", documents)
    for name in ("a.bin", "a.idx"):
        bucket.put(name, (tmp_path / name).read_bytes())
    run(f"tokenize {bucket.url}/a --tokenizer {tiny_tokenizer()} -o out", tmp_path)
    assert table(tmp_path / "out")["input_ids"].to_pylist() == documents
    run("verify out --source all", tmp_path)
