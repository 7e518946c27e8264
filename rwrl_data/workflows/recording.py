"""Recording a policy's episodes as shards, in a job that can be split, killed and resumed."""

import concurrent.futures
import dataclasses
import glob
import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rwrl_data.core.arguments import reader_share, whole_number
from rwrl_data.core.atomic import atomic_file
from rwrl_data.core.json_values import to_json
from rwrl_data.core.layout import Layout
from rwrl_data.core.progress import progress
from rwrl_data.environments.settings import Settings
from rwrl_data.formats.dataset import RawEpisode
from rwrl_data.formats.files import Location, PathLike
from rwrl_data.formats.manifest import MANIFEST, Manifest
from rwrl_data.formats.published import published_folder
from rwrl_data.formats.rwrl_record import RecordCodec
from rwrl_data.formats.saving import even_counts, write_shard
from rwrl_data.formats.shard_names import STEM, ShardName, is_shard
from rwrl_data.workflows.matching import described
from rwrl_data.workflows.policies import Actor, Policy, name_of, seeded_globals
from rwrl_data.workflows.rollout import recorded_layout, roll_out

_EPISODES_PER_SHARD = 10


def record(
    environment: Any,
    policy: Policy,
    path: PathLike,
    *,
    episodes: int,
    num_shards: int | None = None,
    difficulty: str = "100_percent",
    seed: int | None = None,
    noise: float = 0.0,
    max_steps: int | None = None,
    workers: int = 1,
    shard: tuple[int, int] = (0, 1),
) -> Path:
    """Writes a policy's episodes as RWRL shards, and returns their folder.

    Each shard has an environment and a seed of its own, so its bytes don't depend on who writes
    it. Shards that the same job wrote earlier are kept; another job's dataset is refused.

    Args:
        environment: one from `rd.environment`, which is made anew for each shard; or a function
            from a seed to any `dm_env` environment; or such an environment, used as it is.
        policy: 'random', 'swingup', 'module:function', or a function from an observation to an
            action. If it has a method `reset`, that is called before each episode.
        path: a local folder. For `rd.environment` it is the root of the published layout.
        episodes: how many in all.
        num_shards: by default, one for each 10 episodes.
        difficulty: names the size folder of the published layout, as in `rwrl.dataset`.
        seed: by default the environment's, or else 0. It also seeds `random` and `np.random`.
        noise: the standard deviation of Gaussian noise on the actions, which are then clipped.
        max_steps: truncates episodes.
        workers: processes. With more than one, the policy and the environment's function must
            be importable, and a script needs `if __name__ == "__main__":`.
        shard: (i, n) writes every n-th shard, starting with the i-th.
    """
    episodes, workers = whole_number("episodes", episodes), whole_number("workers", workers)
    counts = even_counts(
        episodes, -(-episodes // _EPISODES_PER_SHARD) if num_shards is None else num_shards
    )
    part, parts = reader_share(shard)
    if seed is None:
        seed = own if type(own := getattr(environment, "seed", None)) is int else 0
    seed = whole_number("seed", seed, minimum=0)
    root = Location.of(path)
    if not root.is_local:
        raise ValueError(f"Recording needs a local folder, not {root}. Copy the shards afterwards.")

    make, example = _maker(environment, seed, is_split=workers > 1 or parts > 1)
    settings = _settings_of(example)
    Actor(policy, example, noise, seed)  # A wrong policy is refused before anything is written.

    how = {"policy": name_of(policy), "noise": float(noise), "seed": seed, "max_steps": max_steps}
    metadata: dict[str, Any] = {"recording": how}
    if settings:
        root = published_folder(
            root, settings.combined_challenge, settings.domain, settings.task, difficulty
        )
        metadata["environment"] = described(settings)
    else:
        how["environment"] = name_of(example)
    layout = recorded_layout(example, as_published=bool(settings))
    limit = None if max_steps is None else whole_number("max_steps", max_steps)
    job = _Job(make, policy, noise, seed, limit, layout, counts, Path(root.path))
    _claim(root, Manifest(layout, counts, None, metadata))
    _run(job, [n for n in range(part, len(counts), parts) if not job.path(n).exists()], workers)
    return job.folder


def _settings_of(environment: Any) -> Settings | None:
    """Those of an environment from `rd.environment`; a wrapper around one has none of its own."""
    settings = getattr(environment, "__dict__", {}).get("settings")
    return settings if isinstance(settings, Settings) else None


def _maker(environment: Any, seed: int, is_split: bool) -> tuple[Callable[[int], Any], Any]:
    """A function from a seed to an environment, and one such environment."""
    if settings := _settings_of(environment):
        return settings, environment
    if callable(environment):
        return environment, environment(seed)
    if not hasattr(environment, "observation_spec"):
        raise TypeError(f"Expected a dm_env environment or a function to one, not {environment!r}.")
    if is_split:
        raise ValueError("To split the job, pass a function from a seed to the environment.")
    return lambda _: environment, environment


@dataclasses.dataclass(frozen=True)
class _Job:
    make: Callable[[int], Any]
    policy: Policy
    noise: float
    seed: int
    max_steps: int | None
    layout: Layout
    counts: Sequence[int]
    folder: Path

    def path(self, number: int) -> Path:
        return self.folder / str(ShardName(STEM, number, len(self.counts)))

    def write(self, number: int, on_episode: Callable[[], Any] = lambda: None) -> int:
        """Writes one shard, and returns its number of episodes."""
        seed = int(np.random.SeedSequence(self.seed, spawn_key=(number,)).generate_state(1)[0])
        for left_by_a_kill in self.folder.glob(f".{glob.escape(self.path(number).name)}.*.partial"):
            left_by_a_kill.unlink(missing_ok=True)

        def episodes() -> Iterator[RawEpisode]:
            environment = self.make(seed)
            actor = Actor(self.policy, environment, self.noise, seed)
            for _ in range(self.counts[number]):
                yield roll_out(environment, actor, self.layout, self.max_steps)
                on_episode()

        with seeded_globals(seed), atomic_file(self.path(number)) as file:
            return len(write_shard(file, RecordCodec.for_writing(self.layout), episodes()))


def _claim(folder: Location, manifest: Manifest) -> None:
    """Puts the job's manifest in the folder, unless another dataset is there."""
    has_shards = folder.exists() and any(is_shard(file.name) for file in folder.children())
    found = Manifest.of_folder(folder)
    if found and found.encode() == manifest.encode():
        return
    if has_shards:
        raise FileExistsError(
            f"{folder} holds another dataset{_difference(found, manifest)}. To finish that job, "
            "repeat its arguments; for a new one, name another folder or remove this one."
        )
    with atomic_file((folder / MANIFEST).path) as file:
        file.write(manifest.encode())


def _difference(found: Manifest | None, wanted: Manifest) -> str:
    def facts(manifest: Manifest) -> dict[str, Any]:
        counts, metadata = manifest.episodes_per_shard, to_json(manifest.metadata, "metadata")
        sizes = {"episodes": sum(counts), "num_shards": len(counts)}
        return {**sizes, **metadata.get("environment", {}), **metadata["recording"]}

    if not found or "recording" not in found.metadata:
        return ""
    theirs, ours = facts(found), facts(wanted)
    differing = [
        f"{key}={theirs.get(key)!r}" for key in theirs | ours if theirs.get(key) != ours.get(key)
    ]
    return f", recorded with {', '.join(differing)}" if differing else ""


def _run(job: _Job, numbers: list[int], workers: int) -> None:
    with progress("Recording", sum(job.counts[n] for n in numbers), unit=" episodes") as bar:
        if workers == 1 or len(numbers) < 2:
            for number in numbers:
                job.write(number, bar.update)
            return
        try:
            pickle.dumps(job)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ValueError(
                f"Workers can't be sent the policy or the environment ({error}). "
                "Define it at the top level of a module, or use workers=1."
            ) from None
        # Forking is unsafe once TensorFlow or JAX has started threads.
        context = multiprocessing.get_context("spawn")
        stop, stopper = context.Pipe(duplex=False)
        pool = concurrent.futures.ProcessPoolExecutor(
            min(workers, len(numbers)), context, _end_when_closed, (stop,)
        )
        with pool, stopper:
            for done in concurrent.futures.as_completed(
                [pool.submit(job.write, n) for n in numbers]
            ):
                bar.update(done.result())
            pool.shutdown()


def _end_when_closed(pipe: Any) -> None:
    """A worker ends with its job: on an error elsewhere, on Ctrl-C, and if the parent is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        pipe.poll(None)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
