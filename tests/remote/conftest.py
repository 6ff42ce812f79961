import json
import os
import subprocess
import sys
import uuid
from pathlib import Path

import fsspec
import pytest

from tvlt_fast.remote import store

KEYS = {
    "AWS_ACCESS_KEY_ID": "DUMMYACCESSKEYID",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret-access-key",
    "AWS_SESSION_TOKEN": "dummy-session-token",
}


class Bucket:
    def __init__(self, folder, client):
        self.secrets = list(KEYS.values())
        self.client = client
        self.url = f"s3://b{uuid.uuid4().hex}"
        self._folder = folder
        self.fail()
        client.mkdir(self.url)
        self.requests()

    def upload(self, folder, name="data"):
        for path in filter(Path.is_file, folder.rglob("[!.]*")):
            self.client.pipe_file(f"{self.url}/{name}/{path.relative_to(folder)}", path.read_bytes())
        return f"{self.url}/{name}"

    def contents(self, name):
        return {path.rpartition("/")[2]: self.client.cat_file(path) for path in self.client.find(f"{self.url}/{name}")}

    def fail(self, *cycle, method="GET", path=r"\.(tar|mp4|mkv)$"):
        """Let these faults befall the matching requests in turn. With none, the server is well again."""
        rules = [{"method": method, "path": path, "cycle": cycle, "bucket": self.url}] if cycle else []
        (self._folder / "new.json").write_text(json.dumps(rules))
        (self._folder / "new.json").replace(self._folder / "faults.json")

    def requests(self):
        """Those that have been answered since the last call."""
        log = self._folder / "requests.jsonl"
        lines = log.read_text().splitlines()
        log.write_text("")
        return list(map(json.loads, lines))


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s3")
    command = [sys.executable, Path(__file__).with_name("s3_server.py"), folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        yield folder, f"http://127.0.0.1:{int(server.stdout.readline())}"
        server.kill()


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """An empty bucket. The endpoint and dummy keys are set, so that no client looks beyond loopback."""
    folder, endpoint = s3_server
    for name in list(os.environ):
        if name.upper().startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    variables = KEYS | {"AWS_ENDPOINT_URL": endpoint, "AWS_EC2_METADATA_DISABLED": "true", "AWS_MAX_ATTEMPTS": "1"}
    variables |= dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(fsspec.config.conf, "s3", {})
    monkeypatch.setattr(store, "FIRST_PAUSE", 0.01)
    return Bucket(folder, fsspec.filesystem("s3", use_listings_cache=False))
