"""The folder meta/: which episodes there are, their tasks, and where their files should be."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from rwrl_data.files.arrow import read_parquet
from rwrl_data.files.bad_content import read_object, refuse_lfs_pointer, wrap_errors
from rwrl_data.files.locations import Location
from rwrl_data.support import limits
from rwrl_data.support.errors import DataError, require
from rwrl_data.support.json_values import parse_json

INFO = "meta/info.json"

_VERSIONS = ("v2.0", "v2.1", "v3.0")
_TEMPLATE_FIELD = re.compile(r"\{(\w+)(?::(0?\d{0,2})d)?\}")
EPISODE_FILES = "meta/episodes/chunk-{chunk:03d}/file-{file:03d}.parquet"


class Clip(NamedTuple):
    """Where one camera's frames of an episode are. Without times, they are the whole file."""

    file: Location
    start: float | None = None
    stop: float | None = None


class Listed(NamedTuple):
    """What meta/ says of an episode."""

    episode_index: int
    length: int
    tasks: list[str]
    file: Location
    first_index: int | None  # Of its first row in the whole dataset, in v3.0.
    clips: Mapping[str, Clip]


class Description:
    """Reads meta/.

    Attributes:
        features: by their dotted names.
        episodes: in ascending order.
        tasks: each text by its `task_index`.
        files: those that were read.
    """

    def __init__(self, folder: Location) -> None:
        self._folder, self.files = folder, [(folder / INFO).pinned()]
        self._filled: dict[tuple[str, str, int, int], Location] = {}
        self.info = read_object(self.files[0])
        self.version = str(self.info.get("codebase_version"))
        if self.version not in _VERSIONS:
            raise DataError(
                f"{folder} is of LeRobot's version {self.version}, and only {', '.join(_VERSIONS)} "
                "are read. LeRobot's own scripts convert older datasets."
            )
        storage = f"{self.info.get('storage_format')} {self.info.get('data_path')}"
        if re.search(r"\blance\b", storage):
            raise DataError(f"{folder} uses LeRobot's Lance storage, and only Parquet is read.")
        require("pyarrow", "lerobot", "Reading LeRobot datasets")
        self.has_shared_files = self.version == "v3.0"
        with wrap_errors(self.files[0]):
            self.features = {name: dict(x) for name, x in self.info["features"].items()}
            self.fps = float(self.info["fps"])
            self.videos = [name for name, x in self.features.items() if x["dtype"] == "video"]
        limits.FEATURES.check(len(self.features), str(self.files[0]))
        self.tasks, self.episodes = (
            self._read_tasks(),
            sorted(self._read_episodes(), key=lambda x: x[0]),
        )
        if len({episode.episode_index for episode in self.episodes}) < len(self.episodes):
            raise DataError(f"{folder / 'meta'} lists an episode twice.")

    def split(self, name: str) -> range:
        """The episode indices that info.json gives the split."""
        with wrap_errors(f"{self.files[0]}, the split {name!r}"):
            start, stop = str(self.info["splits"][name]).split(":")
            return range(int(start or 0), int(stop))

    def _read_tasks(self) -> dict[int, str]:
        file = self._folder / "meta" / ("tasks.parquet" if self.has_shared_files else "tasks.jsonl")
        if not file.exists():
            self.files.append(file)  # It may yet come.
            return {}
        rows = self._rows_of(file)
        with wrap_errors(file):
            # Older files have the text as the index of a pandas table.
            return {
                int(x["task_index"]): str(x["task"] if "task" in x else x["__index_level_0__"])
                for x in rows
            }

    def _read_episodes(self) -> Iterator[Listed]:
        for file in self._episode_files():
            rows = self._rows_of(file)
            with wrap_errors(file, DataError):
                yield from [self._listed(row) for row in rows]

    def _episode_files(self) -> list[Location]:
        folder = self._folder / "meta/episodes"
        if not self.has_shared_files:
            files = [self._folder / "meta/episodes.jsonl"]
        elif folder.is_http:  # A server need not list its folders.
            files, size = [], int(self.info.get("chunks_size") or 1000)
            while (file := self._path(EPISODE_FILES, "", 0, *divmod(len(files), size))).exists():
                files.append(file)
        else:
            chunks = [x for x in folder.children() if x.is_folder()] if folder.exists() else []
            files = [x for chunk in chunks for x in chunk.children() if x.name.endswith(".parquet")]
            self.files += [folder, *chunks]  # A folder changes when a file appears in it.
        if not files or not files[0].exists():
            raise DataError(f"{files[0] if files else folder} is missing. It lists the episodes.")
        return files

    def _listed(self, row: Mapping[str, Any]) -> Listed:
        index = int(row["episode_index"])

        def file(template: str, prefix: str, camera: str = "") -> Location:
            numbers = index // int(self.info.get("chunks_size") or 1000), index
            if self.has_shared_files:
                numbers = int(row[f"{prefix}/chunk_index"]), int(row[f"{prefix}/file_index"])
            key = template, camera, *numbers
            if key not in self._filled or "episode" in self.info[template]:
                self._filled[key] = self._path(self.info[template], camera, index, *numbers)
            return self._filled[key]

        def clip(camera: str) -> Clip:
            prefix = f"videos/{camera}"
            if not self.has_shared_files:
                return Clip(file("video_path", prefix, camera))
            times = (float(row[f"{prefix}/{end}_timestamp"]) for end in ("from", "to"))
            return Clip(file("video_path", prefix, camera), *times)

        is_listed = (
            x
            for x in self.videos
            if not self.has_shared_files or row.get(f"videos/{x}/file_index") is not None
        )
        tasks = row.get("tasks") or []
        tasks = [tasks] if isinstance(tasks, str) else list(map(str, tasks))
        clips = {camera: clip(camera) for camera in is_listed}
        data = file("data_path", "data")
        return Listed(index, int(row["length"]), tasks, data, row.get("dataset_from_index"), clips)

    def _path(self, template: str, camera: str, episode: int, chunk: int, file: int) -> Location:
        """Fills in a template. Writers differ in its fields' names, so a part of a name counts."""
        values = {"chunk": chunk, "file": file, "episode": episode}

        def filled(field: re.Match[str]) -> str:
            if "key" in field[1] or "camera" in field[1]:
                return camera
            for word, value in values.items():
                if word in field[1]:
                    return format(value, f"{field[2] or ''}d")
            raise DataError(f"{self.files[0]}: the field {field[1]!r} of {template!r} is unknown.")

        path = _TEMPLATE_FIELD.sub(filled, template)
        if path.startswith("/") or ".." in re.split(r"[/\\]", path):
            raise DataError(
                f"{self.files[0]}: the path {path!r} leads out of the dataset's folder."
            )
        return self._folder / path

    def _rows_of(self, file: Location) -> list[Any]:
        """A table in Parquet or JSON Lines, without the statistics."""
        self.files.append(file := file.pinned())
        if file.name.endswith(".parquet"):
            return list(read_table(file, lambda name: not name.startswith("stats/")).to_pylist())
        limits.RECORD_BYTES.check(file.size(), str(file))
        with file.open() as stream:
            content = stream.read()
        refuse_lfs_pointer(file, content)
        rows = []
        for number, line in enumerate(content.splitlines(), 1):
            with wrap_errors(f"{file}, line {number}"):
                rows += [parse_json(line, str(file))] if line.strip() else []
        return rows


def read_table(file: Location, is_wanted: Callable[[str], bool]) -> Any:
    """The columns of a Parquet file whose names `is_wanted`."""
    with file.open() as stream:
        refuse_lfs_pointer(file, stream.read(64))
        with wrap_errors(file):
            table = read_parquet(stream, str(file), is_wanted)
            table.validate(full=True)  # Wrong offsets would lead outside the buffers.
            return table
