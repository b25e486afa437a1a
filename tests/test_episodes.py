"""Directories of image episodes as users save them, and V-D4RL by name against a loopback server."""

import hashlib
import http.server
import json
import os
import sys
import threading
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest
from helpers import require_success, run_command, run_python

from edge_of_reach.algorithms import ravl_pixels
from edge_of_reach.envs import episodes, pixel_tasks
from edge_of_reach.errors import UserError


def make_episode(seed=0, frame_count=20):
    rng = np.random.default_rng(seed)
    return {
        "image": rng.integers(256, size=(frame_count, 64, 64, 3), dtype=np.uint8),
        "action": np.vstack([[0, 0], rng.integers(1, 9, (frame_count - 1, 2)) / 8]),
        "reward": np.arange(frame_count) / 4,
    }


def write_directory(*contents, name="data"):
    Path(name).mkdir(parents=True)
    for number, arrays in enumerate(contents):
        np.savez_compressed(f"{name}/{number}.npz", **arrays)
    return name


def get_error_message(**settings):
    with pytest.raises(UserError) as caught:
        ravl_pixels.train(ravl_pixels.Config(**settings))
    assert not Path("runs").exists()
    return str(caught.value)


@pytest.mark.parametrize(
    "change",
    [
        lambda e: e | {"action": np.float16(e["action"]), "reward": np.float16(e["reward"])},
        lambda e: e | {"reward": e["reward"][:, None], "height": np.ones(3)},
        lambda e: e | {"image": np.moveaxis(e["image"], -1, 1)},
        lambda e: e | {"discount": np.ones(20), "is_first": np.arange(20) == 0, "is_terminal": np.zeros(20)},
    ],
)
def test_storage_variations_give_the_same_data(change):
    clean = [make_episode(0), make_episode(1)]
    write_directory(*map(change, clean), name="my data [1]/64px")
    Path("my data [1]/64px/._0.npz").write_text("Finder")
    Path("my data [1]/64px/notes.txt").write_text("mine")
    data = episodes.load_episodes("none", "my data [1]")
    assert (
        data.sha256
        == episodes.load_episodes("none", clean).sha256
        != episodes.load_episodes("none", clean[::-1]).sha256
    )
    for key in clean[0]:
        np.testing.assert_array_equal(getattr(data, key), np.concatenate([one[key] for one in clean]))


def test_the_summary_counts_transitions_and_the_path_is_the_directory():
    data = episodes.load_episodes("walker-walk", write_directory(make_episode(0), make_episode(1)))
    assert data.path == Path("data").absolute()
    assert data.summarize() == (
        "data: 38 transitions, 2 episodes, 0 terminals, 2 timeouts, mean return 47.5 (score 4.8)"
    )
    with pytest.raises(UserError, match="from this dict"):
        episodes.load_episodes("none", make_episode())


def test_sequences_stay_within_an_episode():
    assert episodes.load_episodes(
        "none", [make_episode(frame_count=5), make_episode(frame_count=4)]
    ).get_sequence_starts(3).tolist() == [0, 1, 2, 5, 6]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda e: e | {"image": np.zeros((20, 84, 84, 3), np.uint8)}, "(84, 84, 3). Resize them to 64 × 64"),
        (lambda e: e | {"image": e["image"] / 255}, "float64 images"),
        (lambda e: e | {"image": e["image"][:15]}, "15 images and 20 actions"),
        (lambda e: e | {"reward": e["reward"][1:]}, "If the episode is truncated, remove it"),
        (lambda e: make_episode(frame_count=4), "lower --model.sequence-length"),
        (lambda e: e | {"action": np.roll(e["action"], -1, 0)}, "shift both forward by one step"),
        (lambda e: e | {"action": 2 * e["action"]}, "scaled into ±1"),
        (lambda e: e | {"action": e["action"][:, 0]}, "actions of different sizes"),
        (lambda e: e | {"reward": e["reward"] * np.nan}, "finite rewards"),
        (lambda e: e | {"is_terminal": np.arange(20) == 19}, "terminal step"),
        (lambda e: e | {"discount": np.arange(20) < 19}, "terminal step"),
        (lambda e: e | {"is_first": np.arange(20) % 10 == 0}, "several episodes"),
        (lambda e: e | {"action": np.array([None])}, "plain arrays"),
        (lambda e: {"observations": e["image"]}, "needs the arrays"),
    ],
)
def test_a_bad_episode_is_named(change, expected):
    message = get_error_message(dataset=write_directory(make_episode(), change(make_episode(1))))
    assert "1.npz" in message and expected in message


def test_a_truncated_file_an_empty_directory_and_hdf5_are_refused():
    file = Path(write_directory(make_episode()), "0.npz")
    file.write_bytes(file.read_bytes()[:5000])
    assert "0.npz is truncated" in get_error_message(dataset="data")
    assert "holds no .npz episodes" in get_error_message(dataset=write_directory(name="empty"))
    assert "There is no directory" in get_error_message(dataset="absent")
    Path("empty/shard_1_reward_1.hdf5").touch()
    assert "84px" in get_error_message(dataset="empty")


def test_invalid_configs_are_refused(monkeypatch):
    assert "Did you mean walker-walk-medium?" in get_error_message(env="walker-walk-medum")
    assert "--rollout-length must be an integer that is at least 2" in get_error_message(rollout_length=1)
    assert "Pass --dataset" in get_error_message(env="none")
    wide = make_episode() | {"action": np.zeros((20, 3))}
    assert "has 3 actions, and point2d-pixels has 2" in get_error_message(dataset=write_directory(wide))
    monkeypatch.setenv("MUJOCO_GL", "off")
    monkeypatch.setitem(sys.modules, "dm_control", None)
    assert 'pip install ".[pixels]"' in get_error_message(env="walker-walk-medium")


def test_a_missing_renderer_is_reported():
    pytest.importorskip("dm_control")
    process = run_command("ravl_pixels", "--env", "cartpole-balance", env=os.environ | {"MUJOCO_GL": "off"})
    assert process.returncode == 1 and "MUJOCO_GL=osmesa" in process.stderr and "Traceback" not in process.stderr


def test_the_real_episodes_load(real_data):
    data = episodes.load_episodes("walker-walk", real_data / "pixels")
    assert data.image.shape == (1503, 64, 64, 3) and data.action.shape == (1503, 6)
    assert data.reward.sum() == pytest.approx(58.49 + 32.18 + 47.77, abs=0.02)


def test_a_recorded_frame_holds_the_action_that_led_to_its_image():
    episode = pixel_tasks.run_episode(pixel_tasks.POINT, pixel_tasks.make_random_policy(2, 0), seed=0)
    brightness, axis = np.maximum(episode["image"][..., 0] - 200.0, 0), np.linspace(-10, 10, 64)
    position = (
        np.stack([brightness.sum(axis=1) @ axis, brightness.sum(axis=2) @ -axis], axis=1)
        / brightness.sum((1, 2))[:, None]
    )
    assert abs(position).max() < 7 and not episode["action"][0].any()
    np.testing.assert_allclose(np.diff(position, axis=0), episode["action"][1:], atol=0.03)
    np.testing.assert_allclose(np.exp(-np.linalg.norm(position - 5, axis=1) / 3)[1:], episode["reward"][1:], atol=0.01)


def test_vd4rl_is_downloaded_whole_and_only_for_its_name(monkeypatch):
    # The client reads timeouts, tokens and cache paths from the environment. HF_HOME is the tests' own.
    for name in [name for name in os.environ if name.startswith("HF_") and name != "HF_HOME"]:
        monkeypatch.delenv(name)
    write_directory(make_episode(0), make_episode(1))
    root, commit, requested, forbidden = "vd4rl/main/walker_walk/medium_expert", "a" * 40, [], {"1.npz"}
    files = {f"{root}/64px/{name}": Path("data", name).read_bytes() for name in ("0.npz", "1.npz")}
    files |= {f"{root}/84px/shard.hdf5": b"other", "vd4rl/main/walker_walk/medium/64px/0.npz": b"other"}
    hashes = {name: hashlib.sha1(body).hexdigest() for name, body in files.items()}

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            name = unquote(self.path).partition(f"/resolve/{commit}/")[2]
            tree = [dict(type="file", path=path, size=len(files[path]), oid=hashes[path]) for path in files]
            listing = tree if "/tree/" in self.path else {"id": "conglu/vd4rl", "sha": commit}
            body = files[name] if name else json.dumps(listing).encode()
            requested.append(name)
            self.send_response(403 if Path(name).name in forbidden else 200)
            for header in {"Content-Length": len(body), "ETag": hashes.get(name), "X-Repo-Commit": commit}.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

    def load_in_subprocess(offline, episode_count=2):
        monkeypatch.setenv("EDGE_OF_REACH_OFFLINE", offline)
        program = "from edge_of_reach.envs import episodes as e; "
        program += f"e.VD4RL_EPISODE_COUNTS['walker-walk-medium-expert'] = {episode_count}; "
        program += "print(e.load_episodes('walker-walk-medium-expert').describe())"
        return run_python("-c", program)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert "the same command resumes" in load_in_subprocess("0").stderr
        assert "forbids downloads" in load_in_subprocess("1").stderr  # half a dataset is never used
        forbidden.clear()
        description = require_success(load_in_subprocess("0"))
        server.shutdown()
    subset_error = load_in_subprocess("1", episode_count=400).stderr
    assert "has 2 of its 400 episodes" in subset_error and "--env walker-walk --dataset" in subset_error
    assert episodes.load_episodes("none", "data").sha256 in description and "'vd4rl'" in description
    assert require_success(load_in_subprocess("1")) == description
    assert {*requested} == {"", f"{root}/64px/0.npz", f"{root}/64px/1.npz"}
