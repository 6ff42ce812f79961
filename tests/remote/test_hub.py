"""hf://, through huggingface_hub's own file system, against a stand-in for the few requests that it makes."""

import json
import threading
import zlib

import fsspec
import pytest
from werkzeug.serving import make_server
from werkzeug.utils import send_file
from werkzeug.wrappers import Request, Response

from tests.data.support import SETTINGS, batches, contents
from tests.media.support import write_video
from tvlt_fast.data.shards.prepare import prepare
from tvlt_fast.data.sources.source import open_source
from tvlt_fast.errors import DataError
from tvlt_fast.remote import store

REPOSITORY = "datasets/team/clips"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serve `tmp_path` as the repository."""

    def entry(path):
        found = {"path": str(path.relative_to(tmp_path)), "type": "directory", "oid": "0"}
        if path.is_file():
            found |= {"type": "file", "size": path.stat().st_size, "oid": str(zlib.crc32(path.read_bytes()))}
        return found

    @Request.application
    def serve(request):
        action, _, name = request.path.partition(REPOSITORY)[2].strip("/").partition("/main")
        path = tmp_path / name.strip("/")
        if not path.exists():
            return Response(status=404, headers={"X-Error-Code": "EntryNotFound"})
        if action == "resolve":
            return send_file(path, request.environ)
        answer = {"id": "team/clips"}
        if action == "tree":
            answer = list(map(entry, path.glob("**/*" if request.args["recursive"].lower() == "true" else "*")))
        elif action == "paths-info":
            answer = [entry(tmp_path / name) for name in request.form.getlist("paths") if (tmp_path / name).exists()]
        return Response(json.dumps(answer))

    server = make_server("127.0.0.1", 0, serve, threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": f"http://127.0.0.1:{server.port}", "token": "dummy"})
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(store, "_clients", {})
    monkeypatch.setattr(store, "PATIENCE", 0)
    yield f"hf://{REPOSITORY}"
    server.shutdown()


def test_a_dataset_on_the_hub_gives_the_local_clips(hub, tmp_path):
    (tmp_path / "videos").mkdir()
    for number in range(2):
        write_video(tmp_path / f"videos/{number}.mp4", 2)
    (tmp_path / "rows.csv").write_text("video\nvideos/1.mp4\n")
    prepare(open_source(tmp_path / "videos"), tmp_path / "shards", SETTINGS, 0)
    for source in "", "/rows.csv", "/shards", "@main/videos":
        local = tmp_path / source.removeprefix("@main").strip("/")
        assert contents(batches(hub + source, 2)) == contents(batches(local, 2)), source
    with pytest.raises(DataError, match="nothing does not exist"):
        open_source(f"{hub}/nothing")
