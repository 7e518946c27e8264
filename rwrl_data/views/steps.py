"""Views of a store's steps: transitions, windows of them, chunks of actions, and sequences."""

from rwrl_data.core.samples import Chunk, Step, Transition, Window
from rwrl_data.store.layout import Names
from rwrl_data.store.store import Source
from rwrl_data.support.arguments import flag
from rwrl_data.views.options import SampleOptions
from rwrl_data.views.plans import (
    ChunkSpan,
    NotLastTransitionSpan,
    RowSequenceSpan,
    SequenceSpan,
    TransitionSpan,
    WindowSpan,
)
from rwrl_data.views.record import ViewRecord
from rwrl_data.views.view import RecordView, View, record_of


def transitions(
    source: Source,
    *,
    n_step: int = 1,
    gamma: float = 0.99,
    flat: bool = False,
    keys: Names | None = None,
    extras: Names = (),
    sums: Names = (),
    frame_stack: int | None = None,
    history: int | None = None,
) -> View[Transition]:
    """A view with one `Transition` for each transition of `source`.

    With m = min(n_step, transitions left in the episode), as in Acme:

        reward           = r[t] + γ·d[t]·r[t+1] + γ²·d[t]·d[t+1]·r[t+2] + …    (m terms)
        discount         = γ^(m-1)·d[t]·…·d[t+m-1]
        next_observation = observation[t+m]

    Args:
        source: `Episodes`, or a `ReplayBuffer`, whose later steps the view then has too.
        n_step: n.
        gamma: γ, also for the extras that end in `_to_go`.
        flat: makes the observation's leaves one float32 vector, in sorted order.
        keys: the observation's leaves to keep; ':' separates levels. By default all.
        extras: any of `next_action`, `is_first`, `is_last`, `timestep`, `episode_index`,
            `return_to_go`; a stored field NAME, its `NAME_to_go`, and `next_NAME` if it is aligned
            with observations.
        sums: stored extras, such as a cost, to give as float32 sums with x in place of r above.
        frame_stack: gives each uint8 image a first axis of so many frames, the newest last. Before
            an episode's first frame that is held, that frame repeats.
        history: gives each leaf of the observations an axis of so many steps, the newest last. The
            first that is held repeats. With `flat`, their vectors follow each other.

    Returns:
        A `View`, in time order.

    Raises:
        TypeError: `source` is neither `Episodes` nor a buffer.
        ValueError: an option is out of its range, or names what the data lacks.

    Example:
        >>> episodes = rd.Episodes.example()
        >>> first = rd.transitions(episodes, n_step=3, gamma=0.5)[0]  # The rewards are 1, 2, 4.
        >>> float(first.reward), float(first.discount)
        (3.0, 0.25)
    """
    options = SampleOptions(
        n_step=n_step,
        gamma=gamma,
        flat=flat,
        keys=keys,
        extras=extras,
        sums=sums,
        frame_stack=frame_stack,
        history=history,
    )
    return RecordView(ViewRecord(source, TransitionSpan(), options))


def windows(
    source: Source,
    length: int,
    *,
    stride: int = 1,
    pad: bool | str = False,
    before: int = 0,
    gamma: float = 0.99,
    flat: bool = False,
    keys: Names | None = None,
    extras: Names = (),
    frame_stack: int | None = None,
    history: int | None = None,
) -> View[Window]:
    """A view of `Window`s: `length` consecutive transitions of one episode.

    Args:
        source: `Episodes`, or a `ReplayBuffer`, whose later steps the view then has too.
        length: the number of transitions in a window.
        stride: there is a window at every `stride`-th transition of an episode, from its first.
        pad: False leaves out the windows that don't fit their episode. True fills them with zeros,
            and "edge" with the nearest real step, whose reward and discount are then 0.
        before: the window at step t covers the steps from t − `before` on.
        gamma: γ of the extras that end in `_to_go`.
        flat: makes the observation's leaves one float32 vector, in sorted order.
        keys: the observation's leaves to keep; ':' separates levels. By default all.
        extras: any of `next_action`, `is_first`, `is_last`, `timestep`, `episode_index`,
            `return_to_go`; a stored field NAME, its `NAME_to_go`, and `next_NAME` if it is aligned
            with observations.
        frame_stack: gives each uint8 image an axis of so many frames, the newest last.
        history: gives each leaf of the observations an axis of so many steps, the newest last. The
            first that is held repeats. With `flat`, their vectors follow each other.

    Returns:
        A `View`, in time order. Each field of a batch is [B, length, ...].

    Raises:
        TypeError: `source` is neither `Episodes` nor a buffer.
        ValueError: an option is out of its range, or names what the data lacks.

    Example:
        >>> window = rd.windows(rd.Episodes.example(), 3, stride=2, pad=True)[1]
        >>> window.reward.tolist(), window.mask.tolist()
        ([4.0, 8.0, 0.0], [True, True, False])
    """
    options = SampleOptions(
        gamma=gamma, flat=flat, keys=keys, extras=extras, frame_stack=frame_stack, history=history
    )
    return RecordView(ViewRecord(source, WindowSpan(length, stride, pad, before), options))


def chunks(
    source: Source,
    horizon: int,
    *,
    before: int = 0,
    history: int | None = None,
    flat: bool = False,
    keys: Names | None = None,
    extras: Names = (),
    stride: int = 1,
    gamma: float = 0.99,
) -> View[Chunk]:
    """A view of `Chunk`s, for imitation: the observation at step t, and `horizon` actions.

        action[k] = the episode's action[t − before + k],   k = 0 … horizon − 1

    Outside the episode the nearest action repeats, and `mask` is false. A chunk has neither a
    reward nor a next observation, so a demonstration's last step has one too. A buffer holds only
    transitions, so it lacks a last step whose next observation is unknown.

    Args:
        source: `Episodes`, or a `ReplayBuffer`, whose later steps the view then has too.
        horizon: the number of actions in a chunk.
        before: how many of them come before step t.
        history: gives each leaf of the observation an axis of so many steps, the newest last. The
            first that is held repeats. With `flat`, their vectors follow each other.
        flat: makes the observation's leaves one float32 vector, in sorted order.
        keys: the observation's leaves to keep; ':' separates levels. By default all.
        extras: of step t; any that `transitions` takes, such as a LeRobot set's `task`.
        stride: there is a chunk at every `stride`-th step of an episode, from its first.
        gamma: γ of the extras that end in `_to_go`.

    Returns:
        A `View`, in time order.

    Raises:
        TypeError: `source` is neither `Episodes` nor a buffer.
        ValueError: an option is out of its range, or names what the data lacks.

    Example:
        >>> chunk = rd.chunks(rd.Episodes.example(), 3)[2]  # The actions are 0, 1, 0, 1.
        >>> chunk.action.tolist(), chunk.mask.tolist()
        ([0, 1, 1], [True, True, False])
    """
    options = SampleOptions(gamma=gamma, flat=flat, keys=keys, extras=extras, history=history)
    return RecordView(ViewRecord(source, ChunkSpan(horizon, before, stride), options))


def sequences(
    source: Source,
    length: int,
    *,
    stride: int = 1,
    across_episodes: bool = False,
    gamma: float = 0.99,
    flat: bool = False,
    keys: Names | None = None,
    extras: Names = (),
    frame_stack: int | None = None,
    history: int | None = None,
) -> View[Step]:
    """A view of `Step`s: `length` consecutive rows, for recurrent learners and world models.

    An episode of T transitions supplies T + 1 rows. Row t has observation t, the action taken
    there, and the reward and discount that follow. The last has the final observation, and zeros.

    Args:
        source: `Episodes`, or a `ReplayBuffer`, whose later steps the view then has too. There an
            episode that is under way ends with its newest observation.
        length: the rows of a sequence. There is no padding.
        stride: a sequence starts at every `stride`-th row from which it fits.
        across_episodes: sequences run on into the next episode of the dataset, or of the buffer's
            same lane. `start_of_episode` marks where, also if that episode lacks its first steps.
        gamma: γ of the extras that end in `_to_go`.
        flat: makes the observation's leaves one float32 vector, in sorted order.
        keys: the observation's leaves to keep; ':' separates levels. By default all.
        extras: any that `transitions` takes.
        frame_stack: gives each uint8 image an axis of so many frames, the newest last.
        history: gives each leaf of the observation an axis of so many steps, the newest last.
            Neither a stack nor a history reaches into another episode.

    Returns:
        A `View`, in time order. Each field of a batch is [B, length, ...].

    Raises:
        TypeError: `source` is neither `Episodes` nor a buffer.
        ValueError: an option is out of its range, or names what the data lacks.

    Example:
        >>> rows = rd.sequences(rd.Episodes.example(), 4, across_episodes=True)[3]
        >>> rows.reward.tolist(), rows.start_of_episode.tolist()
        ([8.0, 0.0, 1.0, 2.0], [False, False, True, False])
    """
    options = SampleOptions(
        gamma=gamma, flat=flat, keys=keys, extras=extras, frame_stack=frame_stack, history=history
    )
    span = SequenceSpan(length, stride)
    if (across_episodes := flag("across_episodes", across_episodes)) or span.length == 1:
        span = RowSequenceSpan(length, stride, across_episodes)
    return RecordView(ViewRecord(source, span, options))


def without_last_steps(view: View[Transition]) -> View[Transition]:
    """A view less the last transition that is held of each episode.

    Args:
        view: from `transitions`, or any view on that.

    Returns:
        A `View` in which all other transitions stay equally likely.

    Raises:
        TypeError: `view` is of another kind.

    Example:
        >>> rd.without_last_steps(rd.transitions(rd.Episodes.example()))[:].reward.tolist()
        [1.0, 2.0, 4.0, 1.0, 2.0, 4.0]
    """
    record = record_of(view)
    if record.span != TransitionSpan():
        raise TypeError(f"Expected a view from rd.transitions, not {view!r}.")
    return RecordView(record._replace(span=NotLastTransitionSpan()))
