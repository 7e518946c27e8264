"""One record as an episode.

Row t holds observation t, the action taken there, and the reward and discount that follow. So the
last row has only its observation, and an episode of N rows has N - 1 steps. Not every builder keeps
to that, so most of this file is about what the last row means.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from rwrl_data.core.episode import Episode, StoredEpisode
from rwrl_data.core.objectives import is_vector_reward
from rwrl_data.core.presence import mask_path
from rwrl_data.files.tfrecord.pictures import frames_in
from rwrl_data.formats import ending_keys
from rwrl_data.formats.decoded import renamed_paths
from rwrl_data.formats.notes import NOTES, DatasetNotes, EpisodeNotes
from rwrl_data.formats.renaming import rename_advice
from rwrl_data.formats.request import Request
from rwrl_data.formats.rlds.features import Field, Ragged, Record
from rwrl_data.formats.rlds.padding import Extent
from rwrl_data.store.catalog import Ending
from rwrl_data.support import nests
from rwrl_data.support.arrays import TEXT, Array
from rwrl_data.support.errors import DataError, counted
from rwrl_data.support.nests import Path

STEPS = "steps"
SCALARS = ("reward", "discount", "is_first", "is_last", "is_terminal")
KEEP = 'last_step="keep" (--last-step keep)'
D4RL_LOSS = (
    "The row that TensorFlow Datasets appends to a D4RL episode is left out, since it is not that "
    "episode's final observation."
)

_INVALID = ("invalid",)
_PUBLISHED_D4RL = re.compile(r"d4rl_(mujoco_.*|adroit_.*|antmaze)")


class StepDecoder:
    """Turns records into episodes, by one dataset's fields and its builder's habits.

    Attributes:
        extents: of the fields whose shape may vary within a row. `survey` fills them in.
        inner_flags: a sentence for each flag that was found inside an episode.
    """

    def __init__(
        self, request: Request, builder: str, fields: list[Field], notes: DatasetNotes | None
    ) -> None:
        self._request, self._notes = request, notes
        self._builder = "" if notes else builder
        steps = {x.path[1:]: x for x in fields if x.path[:1] == (STEPS,) and x.lengths}
        others = {x.path: x for x in fields if x.path[:1] != (STEPS,)}
        if not steps or () in steps:
            raise DataError(f"there is no sequence of {STEPS!r}, so this is not RLDS.")
        self._steps, self._others = _renamed(steps, others, dict(request.options.rename or {}))
        unread = request.unread([self._leaf_path(path) for path in self._steps])
        self._steps = {p: x for p, x in self._steps.items() if self._leaf_path(p) not in unread}
        self._encoded = {
            path
            for path, x in self._steps.items()
            if request.takes_frames and x.is_camera and self._leaf_path(path)[0] == "observation"
        }
        self._names = {path[0] for path in self._steps}
        for name in {"observation", "action"} - self._names:
            raise DataError(
                f"a step has no {name!r}, only: {', '.join(sorted(self._names))}. If one of "
                f"these is it, say so with rename={{KEY: {name!r}}}."
            )
        for path in self._steps:
            if path[0] in SCALARS and path[1:]:
                raise DataError(
                    f"{path[0]!r} is a dict, not one number a row. Pick one, as in rename="
                    f"{{{path[0]!r}: 'all_{path[0]}', {'/'.join(path)!r}: {path[0]!r}}}."
                )
        self.is_d4rl = self._builder.startswith("d4rl_")
        self._is_atari = self._builder.startswith("rlu_atari")
        # For these it is known what the last row holds.
        is_known = self.is_d4rl or self._is_atari or self._builder == "rlu_rwrl"
        is_known |= notes is not None
        self._keeps_last = request.options.last_step == "keep" and not is_known
        self._doubts_last = not (is_known or self._keeps_last)
        self.extents = {path: Extent() for path, x in self._steps.items() if x.varies_within_a_row}
        self.inner_flags: dict[str, None] = {}

    def survey(self, record: Record) -> None:
        if self.gives_episode(record):
            rows = self._count_rows(record)
            found = {path: self._steps[path].read(record, rows) for path in self.extents}
            for path, values in found.items():
                self.extents[path].include(values)

    def warn_of_fields(self) -> None:
        if "reward" not in self._names:
            others = ", ".join("/".join(path) for path in self._steps if "rew" in path[-1].lower())
            self._warn(
                "a step has no 'reward', so every reward is 0. If another field is the reward, say "
                f"so with rename={{KEY: 'reward'}}{f': perhaps {others}' if others else ''}."
            )
        if not self._names & {"discount", "is_terminal"}:
            self._warn(
                "a step has neither 'discount' nor 'is_terminal', so no episode is terminated. If "
                "another field marks terminal rows, say so with rename={KEY: 'is_terminal'}."
            )
        if self.is_d4rl and not _PUBLISHED_D4RL.fullmatch(self._builder):
            self._warn(f"by its name, {self._builder}, this is taken for a D4RL set. {D4RL_LOSS}")
        for path, extent in self.extents.items():
            if extent.last_varying >= 0:
                if mask_path(path) in self._steps:
                    raise DataError(
                        f"{'/'.join(path)!r} varies in length, and the name of its mask is taken. "
                        f"Give {'/'.join(mask_path(path))!r} another with rename=."
                    )
                self._warn(
                    f"{'/'.join(path)!r} varies in length, so it is padded to the shape "
                    f"{list(extent.shape)}. {mask_path(path)[-1]!r} beside it marks what is real."
                )

    def gives_episode(self, record: Record) -> bool:
        """Whether the record holds an episode to read. If it doesn't, this warns."""
        if self._is_invalid(record):
            advice = rename_advice(self._request, "invalid", "was_invalid")
            self._warn(f"episodes marked 'invalid' are left out. To read them too, pass {advice}.")
            return False
        rows = self._count_rows(record)
        if rows == 0:
            self._warn("episodes without a row are left out.")
        elif rows == 1 and not self._last_row_is_step(record, rows):
            self._warn(
                "episodes of one row are left out, since a step takes two. If an episode's last "
                f"row has a real action and reward, read it with {KEEP}."
            )
            return False
        return rows > 0

    def episode(self, record: Record, place: str) -> Episode:
        rows = self._count_rows(record)
        columns = self._columns(record, rows)
        scalars = {name: _scalars(columns, name, rows) for name in SCALARS}
        self._note_inner_flags(scalars, place)
        is_step = self._last_row_is_step(record, rows)
        steps = rows if is_step else rows - 1
        noted = self._episode_notes(record)
        has_final = noted.has_final_observation if noted else not (is_step or self.is_d4rl)
        discount = scalars["discount"][:steps].astype(np.float32)
        if self._is_atari and scalars["is_terminal"][-1]:
            discount = np.r_[np.float32(1), discount[:-1]]  # Its builder moved them a row earlier.
        # The RWRL builder moves row 0's placeholder discount of 0 to the last row and derives
        # is_terminal from it, which marks every time limit as a termination.
        if self._builder != "rlu_rwrl":
            # Where each row is a step, the flag is that step's; otherwise its observation's.
            discount[scalars["is_terminal"][rows - steps :].astype(bool)] = 0
        info = dict(noted.info) if noted else self._info(record)
        if not is_step:
            _keep_final_reward(info, scalars["reward"][-1].tolist())
        self._check_last_row(columns, scalars)
        leaves = {}
        for stored, column in columns.items():
            is_per_step = stored[0] == "action" or (self._notes and stored in self._notes.per_step)
            leaves[self._leaf_path(stored)] = column[: steps if is_per_step else steps + has_final]
        ending = Ending.TRUNCATED if scalars["is_last"][-1] else Ending.UNFINISHED
        episode = StoredEpisode(
            **nests.unflatten(leaves.items()),
            reward=scalars["reward"][:steps],
            discount=discount,
            info=info,
            ending=Ending.TERMINATED if discount[-1] == 0 else ending,
            first_step=noted.first_step if noted else int(not scalars["is_first"][0]),
            has_final_observation=has_final,
        )
        self._check_extras(leaves, episode)
        return episode

    def _is_invalid(self, record: Record) -> bool:
        field = self._others.get(_INVALID)
        if field is None or self._notes or field.dtype == TEXT or not field.is_in(record):
            return False
        return bool(np.any(field.read(record)))

    def _count_rows(self, record: Record) -> int:
        counts = {x.key: n for x in self._steps.values() if (n := x.count_rows(record)) is not None}
        usual = sorted(counts.values())[len(counts) // 2]
        for key, count in counts.items():
            if count != usual:
                raise DataError(f"{key!r} has {counted(count, 'row')}, but others have {usual:,}.")
        return usual

    def _columns(self, record: Record, rows: int) -> dict[Path, Any]:
        columns: dict[Path, Any] = {}
        for path, field in self._steps.items():
            if path in self._encoded:
                columns[path] = frames_in(record, field.key, rows, field.shape, field.dtype)
                continue
            values = field.read(record, rows)
            if (extent := self.extents.get(path)) and extent.last_varying >= 0:
                columns[path], columns[mask_path(path)] = extent.padded(values, field.key)
            elif isinstance(values, list):
                raise DataError(f"the rows of {field.key!r} differ in shape.")
            else:
                columns[path] = values
        return columns

    def _last_row_is_step(self, record: Record, rows: int) -> bool:
        if self.is_d4rl:
            # The builder appends a row of placeholders, unless the file has no next observations
            # and the episode timed out.
            small = {p: x for p, x in self._steps.items() if p[0] in ("action", *SCALARS)}
            columns = {path: np.asarray(x.read(record, rows)) for path, x in small.items()}
            last = {name: _scalars(columns, name, rows)[-1] for name in SCALARS}
            is_real = _has_last_action(columns) or np.any(last["reward"] != 0)
            return bool(is_real and last["discount"] != 0 and not last["is_terminal"])
        if self._notes and (noted := self._episode_notes(record)):
            is_terminal = self._steps[("is_terminal",)].read(record, rows)[-1]
            return not (noted.has_final_observation or is_terminal)
        return self._keeps_last or self._is_atari

    def _check_last_row(self, columns: Mapping[Path, Array], scalars: Mapping[str, Array]) -> None:
        last = {name: column[-1] for name, column in scalars.items()}
        has_reward, has_action = _is_real(last["reward"]), _has_last_action(columns)
        # By RLDS the last action is arbitrary, so alone it tells nothing. The usual builder of
        # demonstrations gives itself away by a terminal row whose discount is 1; others by having
        # no rewards, or no end flag.
        is_demonstration = has_action and (
            "reward" not in self._names
            or not (last["is_last"] or last["is_terminal"] or _is_real(scalars["reward"]))
            or ("discount" in self._names and last["is_terminal"] and last["discount"] == 1)
        )
        if self._doubts_last and (has_reward or is_demonstration):
            found = "a reward, which is put in info['final_reward']" if has_reward else "an action"
            self._warn(
                f"the last row of an episode has {found}, but by RLDS that row is no step. If "
                "every row is a step, as in most Open X-Embodiment demonstrations, read it with "
                f"{KEEP}."
            )
        if self._keeps_last and not (has_reward or has_action or _is_real(last["discount"])):
            self._warn(
                "the last row of an episode has only placeholders for its action, reward and "
                'discount, and last_step="keep" makes a step of them. Leave that option out.'
            )

    def _note_inner_flags(self, scalars: Mapping[str, Array], place: str) -> None:
        for name, start, stop in (("is_first", 1, None), ("is_last", 0, -1)):
            if len(rows := np.flatnonzero(scalars[name][start:stop])):
                fault = f"{place}: {name!r} is set inside the episode, in row {rows[0] + start}."
                self.inner_flags[fault] = None
                self._warn(
                    f"{name!r} is set inside an episode. Each record is still read as one episode, "
                    "so a transition may cross a reset. rd.validate lists the places. If the flag "
                    "means something else, say so with "
                    f"{rename_advice(self._request, name, f'{name}_info')}."
                )

    def _check_extras(self, leaves: Mapping[Path, Array], episode: Episode) -> None:
        for path, values in leaves.items():
            is_foreign_extra = path[0] == "extras" and not self._notes
            if is_foreign_extra and ending_keys.disagrees(path[-1], values, episode):
                deciding = "'discount' and the flags of RLDS"
                ending_keys.warn_of_disagreement(self._request, "/".join(path[1:]), deciding)

    def _leaf_path(self, stored: Path) -> Path:
        if self._notes and stored in self._notes.paths:
            return self._notes.paths[stored]
        return stored if stored[0] in ("observation", "action") else ("extras", *stored)

    def _episode_notes(self, record: Record) -> EpisodeNotes | None:
        return EpisodeNotes.decode(record[NOTES][0]) if self._notes and NOTES in record else None

    def _info(self, record: Record) -> dict[str, Any]:
        items = (
            (path, _single(field.read(record)) if field.is_in(record) else None)
            for path, field in self._others.items()
        )
        return dict(nests.unflatten(items))

    def _warn(self, message: str) -> None:
        self._request.warn(f"{self._request.name}: {message}")


def _renamed(
    steps: dict[Path, Field], others: dict[Path, Field], rename: dict[str, str]
) -> tuple[dict[Path, Field], dict[Path, Field]]:
    """A name is that of a step's field, or else of the episode's."""
    step_names = {path[0] for path in steps}
    episode_names = {path[0] for path in others} - step_names
    of_episode = {old: new for old, new in rename.items() if old.split("/")[0] in episode_names}
    step_paths = renamed_paths(
        steps, {old: new for old, new in rename.items() if old not in of_episode}
    )
    other_paths = renamed_paths(others, of_episode)
    return (
        {step_paths[path]: field for path, field in steps.items()},
        {other_paths[path]: field for path, field in others.items()},
    )


def _scalars(columns: dict[Path, Array], name: str, rows: int) -> Array:
    """Takes the column out, or gives what its absence means."""
    if (name,) not in columns:
        return (
            np.arange(rows) == 0 if name == "is_first" else np.full(rows, int(name == "discount"))
        )
    column = columns.pop((name,))
    is_vector = name == "reward" and is_vector_reward(column.shape)
    if not (column.size == rows or is_vector) or column.dtype == TEXT:
        raise DataError(f"{name!r} must hold one number in each row.")
    return (column if is_vector else column.reshape(rows)).astype(np.float32)


def _has_last_action(columns: Mapping[Path, Array]) -> bool:
    return any(_is_real(x[-1:]) for path, x in columns.items() if path[0] == "action")


def _is_real(values: Any) -> bool:
    """Whether anything in it is no placeholder: 0, NaN or empty text."""
    values = np.asarray(values)
    return bool((values.astype(bool) & (values == values)).any())


def _keep_final_reward(info: dict[str, Any], reward: float | list[float]) -> None:
    if _is_real(reward):
        key = "final_reward"
        while key in info:
            key += "_"
        info[key] = reward


def _single(value: Ragged | str) -> Any:
    """A field of the episode, with a scalar for an array of no axes."""
    if isinstance(value, list):
        return [_single(item) for item in value]
    return value.copy()[()] if isinstance(value, np.ndarray) else value
