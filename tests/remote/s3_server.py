"""moto's S3 server on loopback, with faults. It prints its port, and keeps two files in the folder that it is given.

`faults.json` lists rules: a `method`, a pattern for the `path`, and a `cycle` of what befalls the matching requests.
`requests.jsonl` gets the method, path and size of each reply.
"""

import collections
import json
import logging
import re
import sys
import time
from pathlib import Path

from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

FOLDER = Path(sys.argv[1])
moto = DomainDispatcherApplication(create_backend_app)
counts = collections.Counter()


def fault_of(request):
    for rule in json.loads((FOLDER / "faults.json").read_text()):
        if request.method == rule["method"] and re.search(rule["path"], request.path):
            counts[str(rule)] += 1
            return rule["cycle"][(counts[str(rule)] - 1) % len(rule["cycle"])]
    return "nothing"


def error(status, code, message=""):
    return Response(f"<Error><Code>{code}</Code><Message>{message}</Message></Error>", status)


@Request.application
def serve(request):
    fault = fault_of(request)
    if fault == "busy":
        return error(503, "SlowDown")
    if fault == "failure":  # which the client library does not repeat by itself
        return error(400, "Hiccup")
    if fault == "denied":  # as S3 does, it quotes what it was sent
        sent = request.headers["Authorization"], request.headers["X-Amz-Security-Token"]
        return error(403, "AccessDenied", " ".join(sent))
    if isinstance(fault, int | float):
        time.sleep(fault)
    reply = Response.from_app(moto, request.environ, buffered=True)
    body = reply.get_data()
    if fault in ("cut", "short"):  # a short reply's header agrees with it, so only the reader can tell
        reply.set_data(body[: len(body) // 2])
    if fault == "cut":
        reply.headers["Content-Length"] = len(body)
    with (FOLDER / "requests.jsonl").open("a") as file:
        file.write(
            json.dumps({"method": request.method, "path": request.path, "size": len(body), "fault": fault}) + "\n"
        )
    return reply


logging.getLogger("werkzeug").setLevel(logging.ERROR)
server = make_server("127.0.0.1", 0, serve, threaded=True)
print(server.port, flush=True)
server.serve_forever()
