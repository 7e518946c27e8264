"""Recording a policy's episodes as shards, in a job that can be split, killed and resumed."""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rwrl_data.core.episode import episode_of
from rwrl_data.core.objectives import RewardWeights, checked_reward_weights
from rwrl_data.datasets.dataset import reader_of
from rwrl_data.environments.gym.from_gymnasium import FromGymnasium, as_dm_env
from rwrl_data.environments.settings import settings_of
from rwrl_data.files.atomic import atomic_file, remove_partials
from rwrl_data.files.locations import Location, PathLike
from rwrl_data.files.tfrecord.shard_names import STEM, ShardName, is_shard
from rwrl_data.formats.rwrl.manifest import MANIFEST, Manifest
from rwrl_data.formats.rwrl.published import published_folder
from rwrl_data.formats.rwrl.record import RecordCodec
from rwrl_data.formats.rwrl.writing import even_counts, write_shard
from rwrl_data.store.catalog import RawEpisode
from rwrl_data.store.layout import Layout, Leaf, Names
from rwrl_data.support.arguments import flag, optional_whole_number, reader_share, whole_number
from rwrl_data.support.arrays import rows_differ
from rwrl_data.support.errors import warn
from rwrl_data.support.json_values import to_json
from rwrl_data.support.progress import progress
from rwrl_data.support.workers import Workers, checked_workers, is_here, unseen
from rwrl_data.workflows.rollouts.episode_arrays import recorded_episode, recorded_layout
from rwrl_data.workflows.rollouts.info_extras import InfoExtras
from rwrl_data.workflows.rollouts.matching import settings_as_metadata
from rwrl_data.workflows.rollouts.playing import (
    Player,
    make_seeded,
    own_seed,
    seed_of_part,
    seeded_globals,
)
from rwrl_data.workflows.rollouts.policies import Policy, name_of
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
    workers: Workers = 1,
    shard: tuple[int, int] = (0, 1),
    resume: bool = False,
    info: Names | Mapping[str, Any] | None = None,
    reward_weights: RewardWeights | None = None,
) -> Path:
    """Writes a policy's episodes as RWRL shards, and returns their folder.

    Each shard has an environment and a seed of its own, so its bytes don't depend on who writes
    it. Shards that the same job wrote earlier are kept; another job's dataset is refused. An
    episode's info has its `perturbation`, if the environment has one.

    Our environments record the extra `cost` when safety is on, and `objectives` with a
    `multiobj_spec`. Row t is of the state that step t led to, whatever the delays.

    Args:
        environment: one from `rd.environment`, which is made anew for each shard; a Gymnasium
            environment, which is reseeded for each; a function from a seed to any environment; or
            another `dm_env` environment, used as it is.
        policy: 'random', 'swingup', 'module:function', or a function from an observation to an
            action, or to `(action, extras)` with a dict of values to store beside each step. Its
            methods `seed(n)` and `reset()`, if any, start each shard and episode.
        path: a local folder. For `rd.environment` it is the root of the published layout.
        episodes: how many in all.
        num_shards: by default, one for each 10 episodes.
        difficulty: names the size folder of the published layout, as in `rwrl.dataset`.
        seed: by default the environment's, or else 0. It also seeds `random` and `np.random`.
        noise: the standard deviation of Gaussian noise on the actions, which are then clipped.
        max_steps: truncates episodes.
        workers: the number of processes, this one included; or any `concurrent.futures.Executor`
            whose workers see `path`.
        shard: (i, n) writes every n-th shard, starting with the i-th.
        resume: keep earlier shards even if the policy and the environment don't reproduce them.
        info: keys of a Gymnasium step's info, to keep as extras; ':' separates levels. The first
            episodes settle each one's dtype and shape, and whether it needs a mask `KEY_present`.
            A dict from each key to an example of its value settles them too, always with a mask.
        reward_weights: one for each value of a vector reward, or for each objective of a
            `multiobj_spec`. The reward is the weighted sum, and the vector the extra `objectives`.

    Returns:
        The folder of the shards.

    Raises:
        FileExistsError: the folder holds another job's dataset.
        ValueError: a key of `info` never comes or is also the policy's, or a vector reward has no
            weights.

    Example:
        >>> env = rd.environment(None, "cartpole", "swingup", time_limit=0.1)
        >>> rd.load(rd.record(env, "random", "data", episodes=2)).lengths.tolist()
        [10, 10]
    """
    resume = flag("resume", resume)
    episodes, workers = whole_number("episodes", episodes), checked_workers(workers)
    counts = even_counts(
        episodes, -(-episodes // _EPISODES_PER_SHARD) if num_shards is None else num_shards
    )
    part, parts = reader_share(shard)
    seed = whole_number("seed", own_seed(environment) if seed is None else seed, minimum=0)
    root = Location.of(path)
    if not root.is_local:
        raise ValueError(f"Recording needs a local folder, not {root}. Copy the shards afterwards.")

    make, example = _factory_and_example(environment, seed, not is_here(workers) or parts > 1)
    settings = settings_of(example)
    weights, kept = checked_reward_weights(reward_weights), InfoExtras.of(info, example)
    if weights and "objectives" in kept.keys and "objectives" not in kept.own:
        raise ValueError("reward_weights keeps the reward as 'objectives'. Leave that out of info.")
    limit = optional_whole_number("max_steps", max_steps)
    player = Player(policy, noise, limit, reward_weights=weights)
    player.actor(example, seed)  # A wrong policy is refused before anything is written.

    how = {"policy": name_of(policy), "noise": float(noise), "seed": seed, "max_steps": max_steps}
    # Only where given, so that the manifests of other jobs stay as they were.
    how |= {name: list(x) for name, x in (("info", kept.keys), ("reward_weights", weights)) if x}
    metadata: dict[str, Any] = {"recording": how}
    if settings:
        root = published_folder(
            root, settings.combined_challenge, settings.domain, settings.task, difficulty
        )
        metadata["environment"] = settings_as_metadata(settings)
    else:
        how["environment"] = (
            example.name if isinstance(example, FromGymnasium) else name_of(example)
        )
    layout = recorded_layout(example, as_published=bool(settings))
    manifest = Manifest(layout, counts, None, metadata)
    _claim(root, manifest)
    job = _Job(make, player, kept, seed, manifest, Path(root.path)).like_earlier_shards()
    missing = [number for number in range(len(counts)) if not job.path(number).exists()]
    manifest_identifies_job = settings and isinstance(policy, str)
    if len(missing) < len(counts) and not resume and not manifest_identifies_job:
        # An environment that is used as it is can't be brought to where the last shard left it.
        job.check_reproduces(can_continue=not missing or make(seed) is not environment)
    _run(job, [number for number in missing if number % parts == part], workers)
    return job.folder


def _factory_and_example(
    environment: Any, seed: int, is_split: bool
) -> tuple[Callable[[int], Any], Any]:
    """A function from a seed to an environment, and one such environment."""
    if settings_of(environment):
        return environment.factory(), environment
    if callable(environment):
        return functools.partial(make_seeded, environment), make_seeded(environment, seed)
    if isinstance(adapted := as_dm_env(environment), FromGymnasium):
        return functools.partial(make_seeded, lambda _: environment), adapted
    if not hasattr(environment, "observation_spec"):
        raise TypeError(
            f"Expected a dm_env or Gymnasium environment, or a function to one, "
            f"not {environment!r}."
        )
    if is_split:
        raise ValueError("To split the job, pass a function from a seed to the environment.")
    return lambda _: environment, environment


@dataclasses.dataclass(frozen=True)
class _Job:
    """All that a process needs to write any shard. The manifest lacks the extras."""

    make: Callable[[int], Any]
    player: Player
    kept: InfoExtras
    seed: int
    manifest: Manifest
    folder: Path

    def path(self, number: int) -> Path:
        return self.folder / str(ShardName(STEM, number, len(self.manifest.episodes_per_shard)))

    def written(self) -> list[int]:
        """The shards with episodes that are in the folder."""
        counts = self.manifest.episodes_per_shard
        return [number for number, n in enumerate(counts) if n and self.path(number).exists()]

    def written_leaves(self) -> Sequence[Leaf] | None:
        """The leaves of those shards. None if there are none."""
        found = Manifest.of_folder(Location.of(self.folder)) if self.written() else None
        return found.layout.leaves if found else None

    def like_earlier_shards(self) -> "_Job":
        """The job without those of the environment's extras that an older version didn't record."""
        if not self.kept.own or (leaves := self.written_leaves()) is None:
            return self
        stored = {leaf.path[1] for leaf in leaves if leaf.path[0] == "extras"}
        if lacking := [key for key in self.kept.own if key not in stored]:
            warn(
                f"An older version began the recording in {self.folder}, so none of its shards has "
                f"{' or '.join(map(repr, lacking))}. For that, record into a new folder."
            )
        own = tuple(key for key in self.kept.own if key in stored)
        return dataclasses.replace(self, kept=dataclasses.replace(self.kept, own=own))

    def write(self, number: int, on_episode: Callable[[int], object] | None = None) -> int:
        """Writes one shard, and returns its number of episodes."""
        if not self.folder.exists():
            raise unseen(self.folder)
        remove_partials(self.path(number))
        played = self._play_conformed(number, on_episode)
        with atomic_file(self.path(number)) as file, contextlib.closing(played) as rest:
            # Only an episode tells which extras the policy gives.
            first = list(itertools.islice(rest, 1))
            manifest = self._add_extras(episode_of(first[0]).layout()) if first else self.manifest
            episodes = (_checked(x, manifest.layout) for x in itertools.chain(first, rest))
            codec = RecordCodec.for_writing(manifest.layout)
            written = write_shard(file, codec, episodes, with_infos=True)
            if first and (self.folder / MANIFEST).read_bytes() != manifest.encode():
                raise FileExistsError(f"Another job has taken over {self.folder}. Name a new one.")
        return len(written)

    def check_reproduces(self, can_continue: bool) -> None:
        """Replays an existing shard's first episode, to check that this job wrote the shard."""
        for number in self.written()[:1]:
            with contextlib.closing(self._play_conformed(number)) as episodes:
                again, _ = next(episodes)
            earlier, _ = next(reader_of(self.path(number), allow_missing=True).raw_episodes())
            is_same = again.keys() == earlier.keys() and all(
                again[path].shape == x.shape and not rows_differ(again[path], x).any()
                for path, x in earlier.items()
            )
            if not (can_continue and is_same):
                raise FileExistsError(
                    f"{self.folder} holds shards that may be another job's: this policy and "
                    "environment don't reproduce them, or can't go on after them. Name another "
                    "folder, or keep them and go on with resume=True."
                )

    def _play_conformed(
        self, number: int, on_episode: Callable[[int], object] | None = None
    ) -> Generator[RawEpisode, None, None]:
        """A shard's episodes, with the leaves for `info=` that the first shard settles."""
        with contextlib.closing(self._play(number, on_episode)) as episodes:
            if self.kept.keys and (leaves := self.written_leaves()) is not None:
                surveyed: list[RawEpisode] = []
            else:
                surveyed, leaves = self.kept.survey(episodes)
            for episode in itertools.chain(surveyed, episodes):
                yield self.kept.conformed(episode, self.kept.among(leaves))

    def _play(
        self, number: int, on_episode: Callable[[int], object] | None
    ) -> Generator[RawEpisode, None, None]:
        seed = seed_of_part(self.seed, number)
        with seeded_globals(seed):
            actor = self.player.actor(self.make(seed), seed)
            for _ in range(self.manifest.episodes_per_shard[number]):
                yield recorded_episode(self.player, actor, self.manifest.layout, self.kept)
                if on_episode:
                    on_episode(number)

    def _add_extras(self, layout: Layout) -> Manifest:
        """Gives the folder's manifest this layout, unless a shard was written with another."""
        manifest = dataclasses.replace(self.manifest, layout=layout)
        folder = Location.of(self.folder)
        # Writers update the manifest before they finish a shard, so look for shards first.
        has_shards = bool(self.written())
        found = Manifest.of_folder(folder)
        if found and found.encode() == manifest.encode():
            return manifest
        if not found or _without_extras(found) != self.manifest.encode():
            raise FileExistsError(f"Another job has taken over {self.folder}. Name a new one.")
        if has_shards:
            raise ValueError(
                f"The policy's extras differ from those in {self.folder}: "
                f"{found.layout.difference(layout)}."
            )
        _write_manifest(folder, manifest)
        return manifest


def _checked(episode: RawEpisode, layout: Layout) -> RawEpisode:
    if difference := layout.difference(episode_of(episode).layout()):
        raise ValueError(f"The policy's extras differ from episode to episode: {difference}.")
    return episode


def _claim(folder: Location, manifest: Manifest) -> None:
    """Puts the job's manifest in the folder, unless another dataset is there."""
    has_shards, found = _has_shards(folder), Manifest.of_folder(folder)
    if found and _without_extras(found) == manifest.encode():
        return
    if has_shards:
        raise FileExistsError(
            f"{folder} holds another dataset{_difference(found, manifest)}. To finish that job, "
            "repeat its arguments; for a new one, name another folder or remove this one."
        )
    _write_manifest(folder, manifest)


def _has_shards(folder: Location) -> bool:
    return folder.exists() and any(is_shard(file.name) for file in folder.children())


def _without_extras(manifest: Manifest) -> bytes:
    layout = Layout(leaf for leaf in manifest.layout.leaves if leaf.path[0] != "extras")
    return dataclasses.replace(manifest, layout=layout).encode()


def _write_manifest(folder: Location, manifest: Manifest) -> None:
    with atomic_file((folder / MANIFEST).path) as file:
        file.write(manifest.encode())


def _difference(found: Manifest | None, wanted: Manifest) -> str:
    """The arguments in which the folder's recording differs, for an error message."""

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


def _run(job: _Job, numbers: list[int], workers: Workers) -> None:
    total = sum(job.manifest.episodes_per_shard[number] for number in numbers)
    with progress("Recording", total, unit=" episodes") as bar:
        shown = collections.Counter[int]()  # Episodes by shard. Other processes report at its end.

        def on_episode(number: int) -> None:
            shown[number] += 1
            bar.update()

        own = functools.partial(job.write, on_episode=on_episode)
        # Workers might settle on different leaves for `info=`, so one shard goes first.
        while numbers and job.kept.keys and job.kept.examples is None and not job.written():
            own(numbers[0])
            numbers = numbers[1:]
        probe = functools.partial(job.player.first_action, job.make)
        with contextlib.closing(run_in_workers(job.write, numbers, workers, probe, own)) as written:
            for number, count in written:
                bar.update(count - shown[number])
