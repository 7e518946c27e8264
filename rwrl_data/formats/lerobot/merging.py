"""Making one LeRobot dataset of its parts. Workers renumber the drafts into Parquet files."""

import collections
import contextlib
import functools
import itertools
import json
import os
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from rwrl_data.files.locations import Location
from rwrl_data.formats.lerobot.plan import DATA, EPISODES, OWN, RENUMBERED, Plan
from rwrl_data.formats.lerobot.statistics import Statistics
from rwrl_data.formats.passes.resuming import PartFiles, Written
from rwrl_data.support.workers import Workers, results_of


class _Start(NamedTuple):
    """The numbers in the whole dataset of a part's first episode, step and files, and its tasks."""

    episode: int
    step: int
    files: Mapping[str, int]
    tasks: list[int]


def merge(
    plan: Plan, written: Sequence[Written], tasks: list[str], stage: Location, workers: Workers
) -> Statistics:
    """Puts all files of data, videos and meta/episodes in their places."""
    starts = list(_starts([part.result for part in written], tasks))
    rows = summed(part.result["rows"] for part in written)
    jobs = [
        functools.partial(_renumber, plan, number, part.files, start, rows)
        for number, (part, start) in enumerate(zip(written, starts, strict=True))
    ]
    statistics = Statistics(plan.features)
    with contextlib.closing(results_of(jobs, workers)) as outcomes:
        for (result, drafts), start, (tables, own) in zip(written, starts, outcomes, strict=True):
            statistics.include(own)
            for key, count in result["files"].items():
                files = drafts if key in plan.videos else tables
                for number in range(count):
                    path = plan.path(key, start.files[key] + number)
                    files.place(plan.file_name(key, number), stage / path)
    for draft in Path(stage.path).glob(f"{written[0].files.prefix}*"):  # A lone part's are here.
        os.remove(draft)
    return statistics


def _starts(results: Sequence[Mapping[str, Any]], tasks: list[str]) -> Iterator[_Start]:
    numbers = {task: number for number, task in enumerate(tasks)}
    episode, step, files = 0, 0, dict.fromkeys(results[0]["files"], 0)
    for result in results:
        yield _Start(episode, step, files, [numbers[task] for task in result["tasks"]])
        episode, step = episode + result["episodes"], step + result["steps"]
        files = summed([files, result["files"]])


def _renumber(
    plan: Plan, number: int, drafts: PartFiles, start: _Start, rows: Mapping[str, int]
) -> tuple[PartFiles, Statistics]:
    """Writes a part's Parquet files, under names of their own, since it may run twice."""
    files = PartFiles(drafts.folder, f"{drafts.prefix}{secrets.token_hex(4)}-")
    statistics = Statistics(plan.features, seed=2 * number + 2)
    statistics.restore(drafts["statistics"].path)
    listed = _renumbered_episodes(plan, drafts, files, start, statistics)
    for own in itertools.count():
        if not (some := list(itertools.islice(listed, plan.limits.episodes_a_file))):
            break
        place = plan.place(EPISODES, start.files[EPISODES] + own)
        table = pyarrow.Table.from_pylist([row | place for row in some])
        pyarrow.parquet.write_table(table, files.new(plan.file_name(EPISODES, own)).path)
    statistics.thin_for(rows)
    return files, statistics


def _renumbered_episodes(
    plan: Plan, drafts: PartFiles, files: PartFiles, start: _Start, statistics: Statistics
) -> Iterator[dict[str, Any]]:
    """Writes the files of data, and meanwhile yields the rows of meta/episodes."""
    tasks = np.array(start.tasks, np.int64)
    with open(drafts["episodes"].path, "rb") as lines:
        for own, rows in itertools.groupby(map(json.loads, lines), lambda x: x["files"][DATA]):
            name, done = plan.file_name(DATA, own), 0
            with pyarrow.OSFile(drafts[name].path) as source:
                draft = pyarrow.ipc.open_stream(source).read_all()
            with pyarrow.parquet.ParquetWriter(files.new(name).path, draft.schema) as writer:
                for row in rows:
                    table, done = draft.slice(done, row["length"]), done + row["length"]
                    episodes, steps, own_tasks = (table[x].to_numpy() for x in RENUMBERED)
                    values = episodes + start.episode, steps + start.step, tasks[own_tasks]
                    columns = dict(zip(map(OWN.__getitem__, RENUMBERED), values, strict=True))
                    for feature, column in columns.items():
                        at = table.schema.get_field_index(feature.name)
                        table = table.set_column(at, table.field(at), feature.column(column))
                    writer.write_table(table)
                    listed = {
                        "episode_index": int(values[0][0]),
                        "dataset_from_index": int(values[1][0]),
                        "dataset_to_index": int(values[1][-1]) + 1,
                    }
                    for key, file in row.pop("files").items():
                        listed |= plan.place(key, start.files[key] + file)
                    yield listed | row | statistics.of_episode(columns)


def summed(counts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    total = collections.Counter[str]()
    for own in counts:
        total.update(own)
    return total
