"""D4RL by name, against a server on the loopback interface."""

import hashlib
import http.server
import subprocess
import sys
import threading
import time
import types
from pathlib import Path

import pytest
from helpers import make_linear_data, save_dataset

from edge_of_reach.envs import d4rl, datasets
from edge_of_reach.errors import UserError

FILE = "halfcheetah_medium_replay-v2.hdf5"


@pytest.fixture
def server(monkeypatch, tmp_path):
    """The first part of a path picks how the server behaves."""
    body = Path(save_dataset("source.hdf5", make_linear_data(obs_size=17, action_size=6))).read_bytes()
    served = types.SimpleNamespace(requests=[], target=tmp_path / "d4rl" / FILE, body=body)
    served.checksums = {"halfcheetah-medium-replay": (len(body), hashlib.sha256(body).hexdigest())}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            _, mode, name = self.path.split("/")
            served.requests.append(mode)
            if mode == "missing" or name != FILE:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            time.sleep(2 * (mode == "slow"))
            self.wfile.write({"truncated": body[:1000], "wrong": body[::-1]}.get(mode, body))

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        root = f"http://127.0.0.1:{http_server.server_port}"
        served.set_mirrors = lambda *paths: monkeypatch.setenv(
            "EDGE_OF_REACH_MIRRORS", " ".join(f"{root}/{path}" for path in paths)
        )
        monkeypatch.setenv("D4RL_DATASET_DIR", str(served.target.parent))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.delenv("EDGE_OF_REACH_OFFLINE")
        monkeypatch.setattr(d4rl, "checksums", lambda: served.checksums)
        yield served
        http_server.shutdown()


def test_a_good_download_is_kept_and_reused(server, capsys):
    server.set_mirrors("good")
    for _ in range(2):
        _, data = datasets.load_dataset("halfcheetah-mixed-v2")
    assert (data.kind, data.name, server.requests) == ("d4rl", "halfcheetah-medium-replay", ["good"])
    assert server.target.read_bytes() == server.body and data.path == server.target
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize(("mode", "cause"), [("truncated", "Incomplete"), ("wrong", "SHA256"), ("missing", "404")])
def test_a_bad_download_leaves_nothing_and_says_what_to_do(server, mode, cause):
    server.set_mirrors(mode)
    with pytest.raises(UserError, match=f"/{mode}/{FILE}: .*{cause}.*\nPut the file at .*{FILE}"):
        datasets.load_dataset("halfcheetah-medium-replay")
    assert [path for path in server.target.parent.iterdir() if path.suffix != ".lock"] == []


def test_a_failed_first_source_falls_back_to_the_mirror(server):
    server.set_mirrors("missing", "truncated", "good")
    assert d4rl.fetch("halfcheetah-medium-replay").read_bytes() == server.body
    assert server.requests == ["missing", "truncated", "good"]


def test_two_runs_that_start_at_once_download_once(server):
    server.set_mirrors("slow")
    code = f"from edge_of_reach.envs import d4rl; d4rl.checksums = lambda: {server.checksums}; "
    code += "d4rl.fetch('halfcheetah-medium-replay')"
    runs = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(2)]
    assert [run.wait() for run in runs] == [0, 0]
    assert server.requests == ["slow"] and server.target.read_bytes() == server.body


def test_downloads_can_be_forbidden(server, monkeypatch):
    server.set_mirrors("good")
    monkeypatch.setenv("EDGE_OF_REACH_OFFLINE", "1")
    with pytest.raises(UserError, match="forbids downloads. Put the file at"):
        datasets.load_dataset("halfcheetah-medium-replay")
    assert not server.requests


def test_another_file_under_the_name_is_neither_used_nor_replaced(server):
    server.set_mirrors("good")
    server.target.parent.mkdir()
    original = Path(save_dataset(server.target, make_linear_data(obs_size=17, action_size=6, seed=1))).read_bytes()
    with pytest.raises(UserError, match="does not match the checksum"):
        datasets.load_dataset("halfcheetah-medium-replay")
    assert server.target.read_bytes() == original
    assert datasets.load_dataset("halfcheetah-medium-replay", server.target)[1].kind == "file"
    assert datasets.load_dataset("halfcheetah-medium-replay", "source.hdf5")[1].kind == "d4rl"


def test_every_name_has_a_checksum():
    assert len({sha256 for _, sha256 in d4rl.checksums().values()}) == len(d4rl.NAMES) == 18
