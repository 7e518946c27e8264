"""Recording a policy's episodes as shards, in a job that can be split, killed and resumed."""

import contextlib
import dataclasses
import io
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import numpy as np

from rwrl_data.environments.settings import Settings, seed_number
from rwrl_data.formats.files import Location, PathLike
from rwrl_data.formats.rwrl.manifest import MANIFEST, Manifest
from rwrl_data.formats.rwrl.published import published_folder
from rwrl_data.formats.rwrl.record import RecordCodec
from rwrl_data.formats.rwrl.writing import even_counts, write_shard
from rwrl_data.formats.tfrecord.shard_names import STEM, ShardName, is_shard
from rwrl_data.store.catalog import RawEpisode
from rwrl_data.support.arguments import flag, reader_share, whole_number
from rwrl_data.support.atomic import atomic_file, remove_partials
from rwrl_data.support.json_values import to_json
from rwrl_data.support.progress import progress
from rwrl_data.workflows.rollouts.matching import described
from rwrl_data.workflows.rollouts.playing import recorded_layout, roll_out
from rwrl_data.workflows.rollouts.policies import Actor, Policy, name_of, seeded_globals
from rwrl_data.workflows.rollouts.workers import run_in_workers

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
    resume: bool = False,
) -> Path:
    """Writes a policy's episodes as RWRL shards, and returns their folder.

    Each shard has an environment and a seed of its own, so its bytes don't depend on who writes
    it. Shards that the same job wrote earlier are kept; another job's dataset is refused.

    Args:
        environment: one from `rd.environment`, which is made anew for each shard; or a function
            from a seed to any `dm_env` environment; or such an environment, used as it is.
        policy: 'random', 'swingup', 'module:function', or a function from an observation to an
            action. Its methods `seed(n)` and `reset()`, if any, start each shard and episode.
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
        resume: keep earlier shards even if the policy and the environment don't reproduce them.

    Returns:
        The folder of the shards.

    Raises:
        FileExistsError: the folder holds another job's dataset.

    Example:
        >>> env = rd.environment(None, "cartpole", "swingup", time_limit=0.1)
        >>> rd.load(rd.record(env, "random", "data", episodes=2)).lengths.tolist()
        [10, 10]
    """
    resume = flag("resume", resume)
    episodes, workers = whole_number("episodes", episodes), whole_number("workers", workers)
    counts = even_counts(
        episodes, -(-episodes // _EPISODES_PER_SHARD) if num_shards is None else num_shards
    )
    part, parts = reader_share(shard)
    seed = whole_number("seed", _own_seed(environment) if seed is None else seed, minimum=0)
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
    manifest = Manifest(layout, counts, None, metadata)
    job = _Job(make, policy, noise, seed, limit, manifest, Path(root.path))
    _claim(root, manifest)
    missing = [number for number in range(len(counts)) if not job.path(number).exists()]
    # Names tell a job from another only for a named policy in one of our environments.
    if len(missing) < len(counts) and not resume and not (settings and isinstance(policy, str)):
        job.check_reproduces(may_go_on=not missing or make(seed) is not environment)
    _run(job, [number for number in missing if number % parts == part], workers)
    return job.folder


def _own_seed(environment: Any) -> int:
    own = getattr(environment, "seed", None) if _settings_of(environment) else None
    return 0 if own is None else seed_number(own)


def _settings_of(environment: Any) -> Settings | None:
    """Those of one of our environments. A user's wrapper around one has none."""
    settings: Settings | None = (
        environment.settings if hasattr(type(environment), "factory") else None
    )
    return settings


def _maker(environment: Any, seed: int, is_split: bool) -> tuple[Callable[[int], Any], Any]:
    """A function from a seed to an environment, and one such environment."""
    if _settings_of(environment):
        return environment.factory(), environment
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
    manifest: Manifest
    folder: Path

    def path(self, number: int) -> Path:
        return self.folder / str(ShardName(STEM, number, len(self.manifest.episodes_per_shard)))

    def write(self, number: int, on_episode: Callable[[], Any] = lambda: None) -> int:
        """Writes one shard, and returns its number of episodes."""
        remove_partials(self.path(number))
        codec = RecordCodec.for_writing(self.manifest.layout)
        with atomic_file(self.path(number)) as file:
            written = write_shard(file, codec, self._episodes(number, on_episode))
            if (self.folder / MANIFEST).read_bytes() != self.manifest.encode():
                raise FileExistsError(f"Another job has taken over {self.folder}. Name a new one.")
        return len(written)

    def check_reproduces(self, may_go_on: bool) -> None:
        """Runs an earlier shard's first episode again, to see that it was this job's."""
        counts = self.manifest.episodes_per_shard
        kept = [number for number, n in enumerate(counts) if n and self.path(number).exists()]
        for number in kept[:1]:
            again = io.BytesIO()
            codec = RecordCodec.for_writing(self.manifest.layout)
            with contextlib.closing(self._episodes(number, lambda: None)) as episodes:
                write_shard(again, codec, [next(episodes)])
            with self.path(number).open("rb") as file:
                if may_go_on and file.read(again.tell()) == again.getvalue():
                    return
            raise FileExistsError(
                f"{self.folder} holds shards that this policy and environment don't reproduce, or "
                "would repeat. Name another folder, or keep them and go on with resume=True."
            )

    def _episodes(
        self, number: int, on_episode: Callable[[], Any]
    ) -> Generator[RawEpisode, None, None]:
        seed = int(np.random.SeedSequence(self.seed, spawn_key=(number,)).generate_state(1)[0])
        with seeded_globals(seed):
            environment = self.make(seed)
            actor = Actor(self.policy, environment, self.noise, seed)
            for _ in range(self.manifest.episodes_per_shard[number]):
                yield roll_out(environment, actor, self.manifest.layout, self.max_steps)
                on_episode()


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
    total = sum(job.manifest.episodes_per_shard[number] for number in numbers)
    with progress("Recording", total, unit=" episodes") as bar:
        if workers == 1 or len(numbers) < 2:
            for number in numbers:
                job.write(number, bar.update)
            return
        run_in_workers(job.write, numbers, workers, bar.update)
