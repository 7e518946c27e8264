"""A LeRobot dataset's episodes.

Row t has observation t, action t and the reward that follows. No final observation is stored.
The metadata is often wrong, so wherever the files settle a matter, they decide it.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rwrl_data.core.episode import Episode, StoredEpisode
from rwrl_data.files.bad_content import wrap_errors
from rwrl_data.files.frames import pictures
from rwrl_data.files.frames.frames import Frames
from rwrl_data.files.locations import Location, pinned_if_there
from rwrl_data.files.ranges import THREADS
from rwrl_data.formats.decoded import DecodedReader, Encoded
from rwrl_data.formats.lerobot.cameras import Camera
from rwrl_data.formats.lerobot.description import INFO, Description, Listed
from rwrl_data.formats.lerobot.names import TERMINAL, leaf_paths
from rwrl_data.formats.lerobot.rows import Rows
from rwrl_data.formats.reader import Contents, Units
from rwrl_data.formats.renaming import rename_advice
from rwrl_data.formats.request import OnFault, Request
from rwrl_data.store.layout import DISCOUNT, REWARD
from rwrl_data.support import nests
from rwrl_data.support.arrays import TEXT, Array
from rwrl_data.support.errors import DataError, counted, unknown_name
from rwrl_data.support.nests import Path
from rwrl_data.support.threads import Job, mapped, waiting

_TASK: Path = ("extras", "task")
_DEPTH_FLAGS = ("video.is_depth_map", "is_depth_map")
_FILES_AHEAD = 64


class LeRobot(DecodedReader):
    name, title, boundaries = "lerobot", "LeRobot", "by episode_index"
    looks_like = f"a folder with {INFO}"
    takes = frozenset({"split", "rename"})
    writer, has_files_by_leaf, default_images = f"{__package__}.writing", True, "encoded"
    writes_in_parts = True

    @classmethod
    def claims(cls, request: Request) -> bool:
        return request.arrays is None and _folder_of(request) is not None

    @classmethod
    def suggested(cls, place: Location, names_within: Sequence[str]) -> Location | None:
        return place if {"meta", "data"} <= set(names_within) else None

    @classmethod
    def written_codec(cls, frames: Frames) -> str | None:
        return frames.track.codec  # The writer decodes a few frames at a time.

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        if request.arrays is not None or (folder := _folder_of(request)) is None:
            raise DataError(f"{request.name} is no LeRobot dataset: it lacks {INFO}.")
        self._described = described = Description(folder)
        self._episodes_read = self._of_split()
        self._present, absent = dict[str, Location](), list[Location]()
        self._pin(Rows.files_of(described, self._episodes_read), absent)
        self._rows = Rows(described, list(self._present.values()), request)
        self._name_features()
        self._warn_of_incomplete_metadata()
        self._cameras = self._find_cameras(absent)
        if request.options.allow_missing and not request.is_validating:
            self._episodes_read = list(filter(self._has_its_files, self._episodes_read))
        self.num_stored = len(self._episodes_read)
        self.files, self.sidecars = list(self._present.values()), [*described.files, *absent]
        facts = {
            x: described.info.get(x) for x in ("codebase_version", "fps", "robot_type", "splits")
        }
        moved = {
            k.replace("/", "."): x.replace("/", ".")
            for k, x in (request.options.rename or {}).items()
        }
        names = {
            moved.get(name, name): x["names"]
            for name, x in described.features.items()
            if x.get("names") and name not in self._all_cameras
        }
        self.metadata = {"lerobot": {**facts, "names": names}}
        self.splits = dict.fromkeys(described.info.get("splits") or ())
        for name in self.splits:
            with contextlib.suppress(DataError):  # It matters only to those who ask for the split.
                self.splits[name] = len(self._episodes_in(name))
        self.layout = self.first_layout()

    def encoded(self, numbers: Array | None, on_fault: OnFault) -> Iterator[Encoded]:
        wanted = range(self.num_stored) if numbers is None else numbers.tolist()
        fetched = len(wanted) if self._described.files[0].is_local else 1  # Many want only one.
        for position, number in enumerate(wanted):
            if position == fetched:
                fetched += self._fetch_ahead(wanted[position:])
            episode = self._episodes_read[number]
            yield Encoded(number, f"{self.request.name}, episode {episode.episode_index}", episode)

    def finish_pass(self) -> None:
        super().finish_pass()
        self._rows.forget()

    def decode(self, stored: Encoded) -> Episode:
        episode: Listed = stored.content
        columns, rows = self._rows.of(episode, skipped=self._skipped)
        leaves: dict[Path, Any] = {}
        for name in self._paths.keys() - self._cameras.keys():
            with wrap_errors(f"its column {name!r}"):
                is_camera = name in self._all_cameras
                leaves[self._paths[name]] = _pictures(columns[name]) if is_camera else columns[name]
        are_consecutive = _are_consecutive(columns.get("frame_index", np.arange(rows)).ravel())
        for name, camera in self._cameras.items():
            leaves[self._paths[name]] = camera.frames(episode, rows, are_consecutive)
        if _TASK not in leaves and "task_index" in columns and self._described.tasks:
            leaves[_TASK] = self._tasks(columns["task_index"].ravel())
        reward = leaves.pop(REWARD, np.zeros(rows))
        discount = leaves.pop(DISCOUNT, np.ones(rows)).reshape(-1).astype(np.float32)
        if TERMINAL in leaves:
            discount[leaves.pop(TERMINAL).reshape(-1).astype(bool)] = 0
        return StoredEpisode(
            **nests.unflatten(leaves.items()),
            reward=reward,
            discount=discount,
            info={"episode_index": episode.episode_index, "tasks": episode.tasks},
            has_final_observation=False,
        )

    def undamaged_contents(self) -> Contents:
        lengths = np.array([episode.length for episode in self._episodes_read])
        sizes = np.ceil((lengths + 1) * self._bytes_per_row)
        return Contents.of(np.arange(self.num_stored), sizes)

    def units(self) -> Units:
        return Units.of([episode.length + 1 for episode in self._episodes_read])

    def least_rows(self) -> int:
        return sum(episode.length + 1 for episode in self._episodes_read)

    expected_rows = least_rows

    def tolerated_faults(self) -> Iterator[str]:
        described = self._described
        for name in described.info.get("splits") or ():
            yield from self._split_beyond_episodes(name)

    @functools.cached_property
    def _bytes_per_row(self) -> float:
        """In memory, going by the first episode."""
        for placed in self.stored(np.arange(self.num_stored)):
            return self._size_of(placed.episode) / (placed.episode[1].length + 1)
        return self.layout.row_bytes

    def _fetch_ahead(self, numbers: Sequence[int]) -> int:
        """Reads the first few episodes' remote files at once. Returns for how many it did."""
        episodes, paths = list[Listed](), set[str]()
        for number in numbers:
            episodes.append(episode := self._episodes_read[number])
            paths |= {episode.file.path, *(x.file.path for x in episode.clips.values())}
            if len(paths) >= _FILES_AHEAD:
                break
        jobs = self._rows.reading_jobs(episodes, self._skipped)
        jobs += [x for camera in self._cameras.values() for x in camera.indexing_jobs(episodes)]

        def run(job: Job[object]) -> None:
            # A fault is met again when its episode is read, and reported there.
            with contextlib.suppress(DataError), wrap_errors(self.request.name):
                job()

        with waiting():
            mapped(run, jobs, THREADS)
        return len(episodes)

    def _warn_of_incomplete_metadata(self) -> None:
        described, listed = self._described, len(self._described.episodes)
        if (stated := described.info.get("total_episodes", listed)) != listed:
            self._warn(
                f"{INFO} states {stated} episodes, but meta/ lists {listed:,}, which are read."
            )
        if "task_index" in self._paths and not described.tasks:
            self._warn("the tasks in meta/ are missing, so there is no extra 'task'.")

    def _of_split(self) -> list[Listed]:
        described, split = self._described, self.request.options.split
        if split is None:
            return described.episodes
        if split not in (splits := described.info.get("splits") or {}):
            raise unknown_name(f"split of {self.request.name}:", split, splits)
        for fault in self._split_beyond_episodes(split):
            self.request.warn(fault)
        return self._episodes_in(split)

    def _episodes_in(self, split: str) -> list[Listed]:
        named = self._described.split(split)
        return [x for x in self._described.episodes if x.episode_index in named]

    def _split_beyond_episodes(self, name: str) -> Iterator[str]:
        named = self._described.split(name)
        if (found := len(self._episodes_in(name))) < len(named):
            yield (
                f"{self.request.name}: the split {name!r} names {counted(len(named), 'episode')}, "
                f"but only {found:,} of them exist. Those are read."
            )

    def _pin(self, files: Sequence[Location], absent: list[Location]) -> None:
        distinct = list({x.path: x for x in files}.values())
        for file, pinned in zip(distinct, pinned_if_there(distinct), strict=True):
            if pinned is None:
                absent.append(file)
            else:
                self._present[file.path] = pinned

    def _name_features(self) -> None:
        """Settles which features are read, and as which leaves."""
        described, (numbers, images, others) = self._described, self._rows.kinds_of_columns()
        self._all_cameras = {*images, *described.videos}
        features = [x for x in (*numbers, *self._all_cameras) if x != "episode_index"]
        paths = leaf_paths(features, self._all_cameras, self.request.options.rename)
        for field in {"observation", "action"} - {path[0] for path in paths.values()}:
            raise DataError(
                f"{self.request.name} has no {field!r}, only: {', '.join(sorted(features))}. If "
                "one of these is it, put it for KEY in "
                f"{rename_advice(self.request, 'KEY', field)}."
            )
        unread = self.request.unread(paths.values())
        self._paths = {name: path for name, path in paths.items() if path not in unread}
        self._skipped = frozenset({*others, *paths.keys() - self._paths.keys()})
        if others:
            self._warn(f"{', '.join(map(repr, others))} is left out: it is no array of one shape.")
        if "next.done" in self._paths and TERMINAL not in paths.values():
            self.losses = ["'next.done' is an extra, and terminates no episode."]

    def _find_cameras(self, absent: list[Location]) -> dict[str, Camera]:
        described, cameras = self._described, {}
        wanted = [name for name in described.videos if name in self._paths]
        without_files = []
        for name in wanted:
            feature = described.features[name]
            facts = {**(feature.get("video_info") or {}), **(feature.get("info") or {})}
            if any(facts.get(flag) for flag in _DEPTH_FLAGS):
                raise DataError(
                    f"{self.request.name}: {name!r} is depth video, which is not read. Name the "
                    "other leaves with keys=."
                )
            files = [x.clips[name].file for x in self._episodes_read if name in x.clips]
            self._pin(files, absent)
            if not any(file.path in self._present for file in files):
                without_files.append(name)
            cameras[name] = Camera(
                name, described.fps, described.episodes, self._present, self.request
            )
        # If no camera has files, or one that was asked for has none, reading reports each file.
        has_others = len(without_files) < len(self._all_cameras & self._paths.keys())
        for name in without_files if has_others and not self._is_named(without_files) else ():
            self._warn(f"the camera {name!r} is declared, but has no files, so it is left out.")
            del cameras[name], self._paths[name]
        return cameras

    def _is_named(self, cameras: Sequence[str]) -> bool:
        keys = self.request.options.keys or ()
        return any(nests.path_name(self._paths[name][1:]) in keys for name in cameras)

    def _has_its_files(self, episode: Listed) -> bool:
        videos = (episode.clips[name].file for name in self._cameras if name in episode.clips)
        return all(file.path in self._present for file in (episode.file, *videos))

    def _tasks(self, indices: Array) -> Array:
        distinct, inverse = np.unique(indices, return_inverse=True)
        try:
            return np.array([self._described.tasks[x] for x in distinct.tolist()], TEXT)[inverse]
        except KeyError as index:
            raise DataError(f"its task_index {index} is not among the tasks in meta/.") from None

    def _warn(self, message: str) -> None:
        self.request.warn(f"{self.request.name}: {message}")


def _folder_of(request: Request) -> Location | None:
    def find() -> Location | None:
        given = request.single
        folder = given.parent.parent if given.path.endswith(f"/{INFO}") else given
        names = {file.name for file in request.files}
        if {"meta_data", "train"} <= names and (given / "meta_data/info.json").exists():
            raise DataError(
                f"{given} is of LeRobot's version v1, which is not read. LeRobot 0.1's script "
                "convert_dataset_v1_to_v2 converts it."
            )
        if (
            {"data", "videos"} <= names
            and "meta" not in names
            and (given / "data/chunk-000").exists()
        ):
            raise DataError(f"{given} looks like LeRobot's, but lacks the folder meta/. Fetch it.")
        may_be = "meta" in names or folder != given or request.options.format == LeRobot.name
        return folder if may_be and (folder / INFO).exists() else None

    return request.once(LeRobot, find)


def _are_consecutive(indices: Array) -> bool:
    if len(disordered := np.flatnonzero(np.diff(indices) <= 0)):
        raise DataError(
            f"its frame_index doesn't ascend at step {disordered[0] + 1:,}: the rows are mixed up."
        )
    return bool(indices[0] == 0 and indices[-1] == len(indices) - 1)


def _pictures(column: Any) -> Frames:
    contents = column.combine_chunks().field("bytes").to_pylist()
    if missing := [step for step, content in enumerate(contents) if not content]:
        raise DataError(f"there are no bytes of an image at step {missing[0]:,}.")
    with wrap_errors("at step 0"):
        return Frames.of_pictures(contents, *pictures.spec_of(contents[0]))
