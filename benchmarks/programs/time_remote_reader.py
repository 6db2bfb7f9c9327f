"""Reads one rank's micro-batches through S3's protocol, with a delay on each request, and prints one line of JSON.

    python benchmarks/programs/time_remote_reader.py FOLDER

The server is a child process on 127.0.0.1 that answers ranges of FOLDER's files after 30 ms.
"""

import asyncio
import json
import multiprocessing
import os
import socket
import sys
import time
from pathlib import Path

from aiohttp import web

DELAY = 0.03


def serve(listener, root, sent):
    async def answer(request):
        await asyncio.sleep(DELAY)
        path = root / request.match_info["key"]
        size = path.stat().st_size
        if request.method == "HEAD":
            return web.Response(headers={"Content-Length": str(size)})
        start, stop, _ = request.http_range.indices(size)
        with path.open("rb") as file:
            data = os.pread(file.fileno(), stop - start, start)
        sent.value += len(data)
        return web.Response(body=data, status=206 if "Range" in request.headers else 200)

    application = web.Application()
    application.router.add_get("/bucket/{key:.+}", answer)
    web.run_app(application, sock=listener, print=None, access_log=None)


def main():
    folder = Path(sys.argv[1]).resolve()
    listener, sent = socket.create_server(("127.0.0.1", 0), backlog=512), multiprocessing.Value("q", lock=False)
    multiprocessing.Process(target=serve, args=(listener, folder.parent, sent), daemon=True).start()
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{listener.getsockname()[1]}",
        AWS_ACCESS_KEY_ID="dummy",
        AWS_SECRET_ACCESS_KEY="dummy",
        AWS_EC2_METADATA_DISABLED="true",
        no_proxy="127.0.0.1",
    )
    import varprep

    reader, started = varprep.open(f"s3://bucket/{folder.name}"), time.perf_counter()
    tokens = sum(batch["input_ids"].size for batch in reader.batches())
    print(json.dumps({"tokens": tokens, "seconds": time.perf_counter() - started, "bytes": sent.value}))


if __name__ == "__main__":
    main()
