"""A server on loopback that takes uploads as the Hugging Face hub does: small files inline, weights through LFS."""

import base64
import http.server
import json

TOKEN = "hf_dummy"
COMMIT = "c0ffee" + "0" * 34


class LocalHub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.created = []  # the requests for new repositories
        self.large_files = {}  # by checksum
        self.files = {}  # of the commits, by name


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_arguments):
        pass

    def reply(self, content, status=200):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def do_PUT(self):
        self.server.large_files[self.path.rpartition("/")[2]] = self.body()
        self.reply({})

    def do_POST(self):
        hub = self.server
        body = self.body()
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.reply({"error": "Invalid credentials"}, 401)
        elif self.path == "/api/repos/create":
            hub.created.append(request := json.loads(body))
            self.reply({"url": f"{hub.url}/{request['organization']}/{request['name']}"})
        elif self.path == "/api/validate-yaml":
            self.reply({})
        elif "/preupload/" in self.path:
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
            self.reply({"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]})
        elif self.path.endswith("/info/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            for each in objects:
                each["actions"] = {"upload": {"href": f"{hub.url}/lfs/{each['oid']}"}}
            self.reply({"transfer": "basic", "objects": objects})
        elif "/commit/" in self.path:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    hub.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "lfsFile":
                    hub.files[line["value"]["path"]] = hub.large_files[line["value"]["oid"]]
            repository = self.path.removeprefix("/api/models/").partition("/commit/")[0]
            self.reply({"commitUrl": f"{hub.url}/{repository}/commit/{COMMIT}", "commitOid": COMMIT})
        else:
            self.reply({"error": "Not found"}, 404)
