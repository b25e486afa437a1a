"""Datasets of image episodes: V-D4RL by name, a directory of .npz files, or arrays."""

import concurrent.futures
import dataclasses
import hashlib
import mmap
import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from edge_of_reach.envs import d4rl, pixel_tasks
from edge_of_reach.envs.control_suite import IMAGE_SHAPE
from edge_of_reach.envs.pixel_tasks import POINT, VD4RL, Episode
from edge_of_reach.errors import UserError
from edge_of_reach.system import require_memory

Source = str | os.PathLike | Sequence[Episode]
REPOSITORY = "conglu/vd4rl"
POINT_EPISODES = 200  # of uniform actions, when the 2-D task is given no data
# The fewest episodes that a complete V-D4RL dataset has. The Hugging Face copy is reported to have 100 of each.
VD4RL_EPISODE_COUNTS = {
    name: 400 if dataset_type == "medium-expert" or name == "cheetah-run-medium-replay" else 200
    for name, (_, dataset_type) in VD4RL.items()
}


@dataclasses.dataclass(frozen=True)
class Episodes:
    """Concatenated episodes. Frame t holds image t, with the action and the reward that led to it."""

    image: np.ndarray  # [frames, 64, 64, 3], uint8
    action: np.ndarray  # [frames, A]
    reward: np.ndarray  # [frames]
    lengths: dict[str, int]  # the frame count of each episode, by its name
    env: str
    kind: str  # vd4rl, file, generated or arrays
    name: str
    source: str
    sha256: str
    path: Path | None = None  # the directory or file that was read

    def _compute_mean_return(self) -> float:
        return float(self.reward.sum(dtype=np.float64) / len(self.lengths))

    def describe(self) -> dict[str, Any]:
        """The dataset's entry in a run's config.json."""
        identity = {name: getattr(self, name) for name in ("kind", "name", "source", "sha256")}
        mean_return = self._compute_mean_return()
        metrics = {"eval_return": mean_return, "eval_score": pixel_tasks.compute_score(self.env, mean_return)}
        return identity | {"rows": len(self.image), "behaviour": metrics}

    def summarize(self) -> str:
        """One line on how the data was interpreted. Every episode ends in a timeout."""
        count, mean_return = len(self.lengths), self._compute_mean_return()
        score = pixel_tasks.compute_score(self.env, mean_return)
        return (
            f"{self.name}: {len(self.image) - count:,} transitions, {count:,} episodes, 0 terminals, "
            f"{count:,} timeouts, mean return {mean_return:,.5g}"
        ) + ("" if score is None else f" (score {score:.1f})")

    def get_sequence_starts(self, length: int, stride: int = 1) -> np.ndarray:
        """The indices at which `length` frames of one episode begin."""
        for name, frame_count in self.lengths.items():
            if frame_count < length:
                raise UserError(
                    f"{name} has {frame_count} frames, and a sequence has {length}. If the episode is "
                    "truncated, remove it. Otherwise lower --model.sequence-length."
                )
        ends = np.cumsum([*self.lengths.values()])
        spans = zip([0, *ends], ends - length + 1, strict=False)
        return np.concatenate([np.arange(first, end, stride, dtype=np.int32) for first, end in spans])


def load_episodes(env: str, source: Source | None = None) -> Episodes:
    if source is None and env == POINT:
        seeds = range(POINT_EPISODES)
        generated = [pixel_tasks.run_episode(env, pixel_tasks.make_random_policy(2, seed), seed) for seed in seeds]
        return _concatenate_episodes(generated, env, "generated", env, "uniform actions")
    if source is None:
        directory = fetch_vd4rl(env)
        files = _list_files(directory)
        if len(files) < VD4RL_EPISODE_COUNTS[env]:
            raise UserError(
                f"The Hugging Face copy of {env} has {len(files)} of its {VD4RL_EPISODE_COUNTS[env]} episodes. "
                "Get the complete 64px directory from the Google Drive link in V-D4RL's README, and pass it "
                f"with --dataset. To train on the subset, use --env {VD4RL[env][0]} --dataset {directory}"
            )
        return _concatenate_episodes(files, env, "vd4rl", env, str(directory), directory)
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser().absolute()
        return _concatenate_episodes(_list_files(path), env, "file", path.name, str(path), path)
    if not isinstance(source, list | tuple) or not all(isinstance(one, Mapping | Path) for one in source):
        raise UserError(
            f"Cannot read image episodes from this {type(source).__name__}. Pass a directory or a list of dicts."
        )
    if not source:
        raise UserError("The list of episodes is empty.")
    return _concatenate_episodes(source, env, "arrays", "arrays", "the arrays given")


def fetch_vd4rl(env: str) -> Path:
    """The directory of a V-D4RL dataset in the Hugging Face cache, downloaded if it is not there yet."""
    import huggingface_hub

    if env not in VD4RL:
        raise UserError(f"{env} comes with no data. Pass --dataset DIRECTORY, or record one with `collect`.")
    directory = "vd4rl/main/{}/{}/64px".format(*VD4RL[env]).replace("-", "_")
    offline = not d4rl.are_downloads_allowed()
    try:
        root = huggingface_hub.snapshot_download(
            REPOSITORY, repo_type="dataset", allow_patterns=f"{directory}/*.npz", local_files_only=offline
        )
    except Exception as error:  # the client's own, or those of its HTTP library
        cause = "EDGE_OF_REACH_OFFLINE forbids downloads" if offline else " ".join(str(error).split())[:300]
        raise UserError(
            f"Could not get {directory} of the Hugging Face dataset {REPOSITORY}: {cause}\n"
            "Once the hub can be reached, the same command resumes. Or pass a copy of that directory with "
            "--dataset."
        ) from error
    return Path(root, directory)


def _list_files(path: Path) -> list[Path]:
    if not path.exists():
        raise UserError(
            f"There is no directory {path}. --dataset takes a directory with an .npz file for each episode."
        )
    directory = path / "64px" if (path / "64px").is_dir() else path
    files = sorted(file for file in directory.glob("[!.]*") if file.is_file()) if path.is_dir() else [path]
    if npz_files := [file for file in files if file.suffix.lower() == ".npz"]:
        return npz_files
    if any(file.suffix in (".hdf5", ".h5") for file in files):
        raise UserError(
            f"{path} holds HDF5, as V-D4RL's 84px datasets do. That is another format: use the 64px directory "
            "of .npz episodes."
        )
    raise UserError(f"{path} holds no .npz episodes. Name the directory that does, or record some with `collect`.")


def _read_arrays(name: str, episode: Path | Episode, *keys: str) -> list[Any]:
    """The arrays under `keys`, or None for each that is absent."""
    if isinstance(episode, Mapping):
        return [np.asarray(episode[key]) if key in episode else None for key in keys]
    try:
        with np.load(episode) as arrays:
            return _read_arrays(name, arrays, *keys)
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(
            f"{name} is truncated or corrupt, or is not an .npz of plain arrays. Copy it again, or remove it."
        ) from error


def _read_steps(name: str, episode: Path | Episode) -> tuple[np.ndarray, np.ndarray]:
    """An episode's actions and rewards."""
    action, reward, discount, first, terminal = _read_arrays(
        name, episode, "action", "reward", "discount", "is_first", "is_terminal"
    )
    if action is None or reward is None:
        raise UserError(f"{name} is not an episode: it needs the arrays 'image', 'action' and 'reward'.")
    if not (action.ndim in (1, 2) and action.size and reward.size == len(action)):
        raise UserError(
            f"{name} has actions of shape {action.shape} and rewards of shape {reward.shape}. Each needs an "
            "entry for every image. If the episode is truncated, remove it."
        )
    action, reward = action.reshape(len(action), -1).astype(np.float32), reward.ravel().astype(np.float32)
    if not (np.isfinite(reward).all() and (abs(action) <= 1.001).all()):
        raise UserError(f"{name} needs finite rewards, and actions scaled into ±1.")
    if action[0].any() and not action[-1].any():
        raise UserError(
            f"{name} has its zero action last, so index t seems to hold the action taken from image t. It must "
            "hold the action and reward that led to image t: shift both forward by one step."
        )
    if first is not None and first[1:].any():
        raise UserError(f"{name} holds several episodes, according to 'is_first'. Save each in a file of its own.")
    if (terminal is not None and terminal.any()) or (discount is not None and not discount[1:].all()):
        raise UserError(
            f"{name} has a terminal step, and the world model does not predict where episodes end. "
            "If that step is only a time limit, clear 'is_terminal' and set 'discount' to 1."
        )
    return action, reward


def _read_images(name: str, episode: Path | Episode, frame_count: int) -> np.ndarray:
    [image] = _read_arrays(name, episode, "image")
    if image is None:
        raise UserError(f"{name} has no array 'image'.")
    if image.shape[1:] == IMAGE_SHAPE[::-1]:
        image = np.moveaxis(image, 1, -1)
    if image.shape[1:] != IMAGE_SHAPE or image.dtype != np.uint8:
        raise UserError(
            f"{name} has {image.dtype} images of shape {image.shape[1:]}. Resize them to 64 × 64 × 3, as uint8."
        )
    if len(image) != frame_count:
        raise UserError(
            f"{name} has {len(image)} images and {frame_count} actions. Index t needs image t with the action that led "
            "to it, which is zero at index 0. If the episode is truncated, remove it."
        )
    return image


def _concatenate_episodes(
    inputs: Sequence[Path | Episode], env: str, kind: str, name: str, source: str, path: Path | None = None
) -> Episodes:
    """Read each episode's images directly into one array, so that they are in memory once."""
    episodes = {str(one) if isinstance(one, Path) else f"Episode {i}": one for i, one in enumerate(inputs)}
    actions, rewards = zip(*map(_read_steps, episodes, episodes.values()), strict=True)
    if len(sizes := {action.shape[1]: key for key, action in zip(episodes, actions, strict=True)}) > 1:
        found = ", ".join(f"{size} in {key}" for size, key in sizes.items())
        raise UserError(f"The episodes have actions of different sizes: {found}. Keep one task in a directory.")
    lengths = dict(zip(episodes, map(len, actions), strict=True))
    size = sum(lengths.values()) * int(np.prod(IMAGE_SHAPE))
    require_memory(size, f"Holding the images of {source}", "Use fewer episodes.")
    # The mapping is page-aligned, so JAX on a CPU uses it without a copy.
    image = np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), np.uint8).reshape(-1, *IMAGE_SHAPE)

    def load_images(key: str, destination: np.ndarray) -> bytes:
        destination[:] = _read_images(key, episodes[key], len(destination))
        return hashlib.sha256(destination.data).digest()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        digests = b"".join(pool.map(load_images, episodes, np.split(image, np.cumsum([*lengths.values()])[:-1])))
    action, reward = np.concatenate(actions), np.concatenate(rewards)
    sha256 = hashlib.sha256(digests + action.tobytes() + reward.tobytes()).hexdigest()
    return Episodes(image, action, reward, lengths, env, kind, name, source, sha256, path)
