"""NumPy batches from datasets that are larger than memory."""

import concurrent.futures
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rwrl_data.core.episodes import Episodes
from rwrl_data.core.objectives import RewardWeights
from rwrl_data.datasets.dataset import (
    Dataset,
    Readable,
    obeys_reading_options,
    reader_for_samples,
    reader_of,
)
from rwrl_data.files.locations import PathLike
from rwrl_data.formats.reader import Reader
from rwrl_data.formats.request import ImageSize
from rwrl_data.loading.blocks import BlockDealer
from rwrl_data.loading.loader import (
    Loader,
    PositionedLoader,
    Threads,
    check_state,
    read_batches,
    sample_bytes,
)
from rwrl_data.loading.order import DRAWS, Order
from rwrl_data.store.catalog import RawEpisode
from rwrl_data.store.layout import Names
from rwrl_data.store.packing import Packer
from rwrl_data.support.arguments import parse_bytes, reader_share
from rwrl_data.support.arrays import Array
from rwrl_data.support.errors import warn
from rwrl_data.support.nests import concatenated
from rwrl_data.support.threads import Job, ReadAhead
from rwrl_data.views.options import SampleOptions
from rwrl_data.views.plans import Span, TransitionSpan, WindowSpan
from rwrl_data.views.record import ViewRecord
from rwrl_data.views.view import RecordView, View, checked_view, example_batch

_CHUNK_BYTES = 2**23


@obeys_reading_options
def stream(
    path: Readable,
    batch_size: int | tuple[int, int],
    *,
    memory: str | int = "1GB",
    view: Callable[[Episodes], View[Any]] | None = None,
    n_step: int = 1,
    gamma: float = 0.99,
    flat: bool = False,
    keys: Names | None = None,
    extras: Names = (),
    sums: Names = (),
    frame_stack: int | None = None,
    history: int | None = None,
    length: int | None = None,
    stride: int = 1,
    pad: bool | str = False,
    before: int = 0,
    seed: int | None = 0,
    shuffle: bool = True,
    epochs: int | None = None,
    shard: tuple[int, int] | str = (0, 1),
    drop_remainder: bool = False,
    cache: PathLike | None = None,
    split: str | None = None,
    allow_missing: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    images: str | None = None,
    image_size: ImageSize | None = None,
    image_fit: str = "stretch",
    reward_weights: RewardWeights | None = None,
    threads: int | None = None,
) -> Loader[Any]:
    """An iterator of batches from a dataset of any format, within a budget of `memory`.

    Each epoch deals all episodes at random into blocks. One block is shuffled and consumed while a
    thread reads the next. With `length` the samples are windows, and otherwise transitions.

    Args:
        path: a folder, a file, a glob, an fsspec URL or a `Dataset`.
        batch_size: samples in each of this reader's batches; or (a, b), as in `batches`.
        memory: bytes, or text such as '512MiB'. It must hold about five episodes and five batches.
        view: a function from `Episodes` to any view of them, such as `rd.chunks`, in place of the
            options from `n_step` to `before`; `keys` then says which leaves are read. It is called
            for each block, and once on a single episode, so compute figures of the whole dataset
            outside it: `Normalizer.fit` takes the path.
        n_step: each transition sums the rewards of so many steps, as `transitions` defines it.
        gamma: γ of that sum, and of the extra `return_to_go`.
        flat: makes the observation's leaves one float32 vector, in sorted order.
        keys: the observation's leaves to keep; ':' separates levels. By default all.
        extras: any of `next_action`, `is_first`, `is_last`, `timestep`, `episode_index`,
            `return_to_go`, a stored field, `NAME_to_go` for a numeric one, and `next_NAME` for one
            aligned with observations.
        sums: extras to sum over the n steps as the reward is, as in `transitions`.
        frame_stack: gives each uint8 image an axis of so many frames, the newest last.
        history: gives each leaf of the observations an axis of so many steps, the newest last. The
            first that is held repeats. With `flat`, their vectors follow each other.
        length: gives windows of so many transitions.
        stride: a window starts at every `stride`-th transition of an episode.
        pad: False leaves out the windows that don't fit their episode. True fills them with zeros,
            and "edge" with the nearest real step, whose reward and discount are then 0.
        before: the window at step t covers the steps from t − `before` on.
        seed: with the epoch, it fixes the order. None draws one.
        shuffle: False gives time order.
        epochs: how often each sample comes, the last batch short. None is endless.
        shard: (i, n) gives reader i of n every n-th episode, whatever the seeds. "auto" is as in
            `batches`.
        drop_remainder: only full batches.
        cache: a local folder for the packed episodes, as in `open_dataset`. They are read from it.
        split: which set of shards to read, where a folder holds several.
        allow_missing: read the shards that are there, though others are missing.
        storage_options: for the URL's fsspec file system.
        images, image_size, image_fit: as in `open_dataset`. Frames that stay in their files take
            none of `memory`, so a block then holds far more episodes.
        reward_weights: a number for each objective of a vector reward, as in `open_dataset`.
        threads: how many decode frames and read ahead; 0 leaves that to the caller's own. By
            default as many as the process may use. The batches don't depend on it.

    Returns:
        A `Loader`, which can save and resume its position.

    Raises:
        FileNotFoundError: no dataset is there.
        DataError: a shard is damaged or has changed, now or at the batch that meets it.
        ValueError: an option is out of its range, or `memory` is too small.

    Example:
        >>> rd.save(rd.Episodes.example(), "shards")
        >>> with rd.stream("shards", 3, memory="100MB", n_step=2, epochs=1) as loader:
        ...     [len(batch.reward) for batch in loader]
        [3, 3, 2]
    """
    order = Order.of(batch_size, seed, shuffle, epochs, reader_share(shard), drop_remainder)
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
    if length is None and (stride != 1 or pad or before):
        raise ValueError("stride, pad and before are for windows, and need length.")
    if length is not None and n_step != 1:
        raise ValueError("n_step is for transitions. Leave out either it or length.")
    span = TransitionSpan() if length is None else WindowSpan(length, stride, pad, before)
    if view is not None and (options, span) != (SampleOptions(keys=keys), TransitionSpan()):
        raise ValueError("With view=, give the samples' options within that function.")
    if view is not None and (isinstance(view, View) or not callable(view)):
        raise TypeError(
            "view must be a function, such as lambda episodes: rd.windows(episodes, 8)."
        )
    make_view = view or functools.partial(_view_of_steps, span, options)
    budget = parse_bytes(memory)
    reading: dict[str, Any] = {"cache": cache, "split": split, "allow_missing": allow_missing}
    reading |= {"storage_options": storage_options, "images": images, "image_size": image_size}
    reading |= {"image_fit": image_fit, "reward_weights": reward_weights}
    if view or images or image_size:
        reading["keys"] = keys
    reader = reader_for_samples(path, keys, **reading)
    return Stream(Dataset(reader), make_view, order, budget, threads)


def _view_of_steps(span: Span, options: SampleOptions, episodes: Episodes) -> View[Any]:
    return RecordView(ViewRecord(episodes, span, options))


class Stream(PositionedLoader[Any]):
    """See `stream`. Its position is a block's number, and how many samples that block gave."""

    _position: tuple[int, int]
    _ready: dict[tuple[int, int], Any]  # Batches that are read already, by position.
    _held: "_Block | None"

    def __init__(
        self,
        dataset: Dataset,
        make_view: Callable[[Episodes], View[Any]],
        order: Order,
        memory: int,
        threads: int | None = None,
    ) -> None:
        self._make_view, self._order, self._memory = make_view, order, memory
        self._reader = reader = reader_of(dataset)
        self._asked_threads = threads
        # The example view gets a real episode, since `make_view` may need data, as for `subset`.
        sizes = reader.contents.sizes
        records = np.array([sizes.argmax()] if len(sizes) else [], np.int64)
        self._example = _load(
            self._reader, records, Packer(reader.layout), make_view, threading.Event()
        )
        self._sample_spec, self._decodes = self._example._sample_spec, self._example._decodes
        self._batch_bytes = sample_bytes(self._example) * order.batch_size
        batches_per_chunk = max(min(_CHUNK_BYTES, memory // 40) // self._batch_bytes, 1)
        self._chunk = batches_per_chunk * order.batch_size
        self._dealer = BlockDealer(self._reader, order, memory, self._batch_bytes)
        # The blocks leave a fifth of the budget, of which the caller's chunk is one part.
        most_ahead = max(memory // 5 // (batches_per_chunk * self._batch_bytes) - 2, 1)
        self._threads = Threads.of(threads, self._example._decodes, most_ahead)
        ahead, _, spare = self._threads
        self._chunks: ReadAhead[Iterator[Any]] = ReadAhead(ahead, ahead, spare)
        if self._dealer.rereads_files:
            warn(
                f"{reader.request.name} can be read only from the start of each file, as gzip data "
                f"must be, and each of its {self._dealer.blocks_per_epoch:,} blocks does so. "
                "Pass cache=FOLDER to read it once."
            )
        self._blocks: ReadAhead[View[Any]] = ReadAhead(threads=1, depth=1)
        self._position = 0, 0
        self.close()

    def close(self) -> None:
        self._packers: dict[int, Packer] = {}
        self._held, self._ready = None, {}
        self._chunks.close()
        self._blocks.close()

    def get_state(self) -> dict[str, Any]:
        block, delivered = self._position
        return {**self._identity(self._order), "block": block, "position": delivered}

    def _arguments(self, part: int, parts: int) -> tuple[Any, ...]:
        order = self._order.part(part, parts)
        return Dataset(self._reader), self._make_view, order, self._memory, self._asked_threads

    def _example_batch(self) -> Any:
        return example_batch(self._example)

    def set_state(self, state: Mapping[str, Any]) -> None:
        order = self._order.resuming(state)
        expected = self._identity(order)
        # Older states digest only four episodes.
        saved = state.get("data") if isinstance(state, Mapping) else None
        if saved != expected["data"] and saved == self._reader.digest(4):
            expected["data"] = saved
        block, delivered = check_state(state, expected, ("block", "position"))
        dealer = BlockDealer(self._reader, order, self._memory, self._batch_bytes)
        self.close()
        self._order, self._dealer, self._position = order, dealer, (block, delivered)
        self._restores += 1

    def _identity(self, order: Order) -> dict[str, Any]:
        own = {"data": self._fingerprint, "memory": self._memory, "plan": "dealt-blocks-2"}
        return {**order.identity(), **self._example.identity(), **own}

    @functools.cached_property
    def _fingerprint(self) -> str:
        return self._reader.fingerprint()

    def _take(self, position: tuple[int, int]) -> tuple[Any, tuple[int, int]]:
        if position in self._ready:
            return self._ready.pop(position), (position[0], position[1] + self._order.batch_size)
        try:
            return self._read_on(position, self._order.batch_size)
        except BaseException:
            self.close()
            raise

    def _read_on(self, position: tuple[int, int], rows: int) -> tuple[Any, tuple[int, int]]:
        """Reads up to `rows` at this position, which may span blocks; and the next position."""
        parts: list[Any] = []
        (number, delivered), missing = position, rows
        size, empty_blocks = self._order.batch_size, 0
        while missing and (samples := self._hold(number)) is not None:
            left = samples - delivered
            if left >= size and not parts:
                # A random view draws by the chunk, so a resumed stream must begin the same one.
                chunk, shift = delivered // self._chunk, delivered % size
                read = self._chunks.result(chunk, functools.partial(self._chunk_job, shift))
                positions = (
                    (number, at) for at in itertools.count(chunk * self._chunk + shift, size)
                )
                self._ready = dict(zip(positions, read or (), strict=False))
                return self._take((number, delivered))
            if left > 0:
                count = min(left, missing)
                parts += self._read_job(delivered, count, count)()
                delivered, missing = delivered + count, missing - count
                continue
            empty_blocks = 0 if samples else empty_blocks + 1
            if empty_blocks >= 2 * self._dealer.blocks_per_epoch:  # At least one whole epoch.
                self._order.refuse_empty_share(0, "samples, or no episode as long as a window")
            number, delivered = number + 1, 0
        if not parts or (missing and self._order.drop_remainder):
            raise StopIteration
        if 0 < (leftover := self._order.leftover(rows - missing)) < rows - missing:
            return self._read_on(position, rows - missing - leftover)
        return concatenated(parts), (number, delivered)

    def _hold(self, number: int) -> int | None:
        """Loads a block, and returns its number of samples. None after the last block."""
        if not self._is_due(number):
            return None
        if self._held is None or self._held.number != number:
            # A single block is the reader's whole share, and serves every epoch.
            view = self._held.view if self._held and self._dealer.blocks_per_epoch == 1 else None
            self._held = None
            self._chunks.close()
            if view is None:
                view = self._blocks.result(number, functools.partial(self._job, number))
                assert view is not None
            key = divmod(number, self._dealer.blocks_per_epoch)
            self._held = _Block(number, view, self._order.permutation(len(view), *key))
        return len(self._held.order)

    def _chunk_job(self, shift: int, chunk: int) -> Job[Iterator[Any]] | None:
        """The held block's full batches begin at `shift`, since one may have spanned two blocks."""
        assert self._held
        start, size = chunk * self._chunk + shift, self._order.batch_size
        count = min(self._chunk, (len(self._held.order) - start) // size * size)
        return self._read_job(start, count, size) if count > 0 else None

    def _read_job(self, start: int, count: int, batch_size: int) -> Job[Iterator[Any]]:
        assert self._held
        number, view, order = self._held
        entropy = self._order.entropy(DRAWS, number, start)
        indices = order[start : start + count]
        return self._threads.job(read_batches, view, indices, batch_size, entropy)

    def _is_due(self, number: int) -> bool:
        epochs = self._order.epochs
        return epochs is None or number < epochs * self._dealer.blocks_per_epoch

    def _job(self, wanted: int, number: int) -> Job[View[Any]] | None:
        is_needless = self._dealer.blocks_per_epoch == 1 and number > wanted
        if is_needless or not self._is_due(number):
            return None
        # Block n + 2 is asked for only once block n is dropped, so they can share their memory.
        if number % 2 not in self._packers:
            self._packers[number % 2] = Packer(self._reader.layout, self._dealer.most_rows)
        records, packer = self._dealer.block(number), self._packers[number % 2]
        return functools.partial(
            _load, self._reader, records, packer, self._make_view, self._blocks.cancelled
        )


class _Block(NamedTuple):
    number: int
    view: View[Any]
    order: Array  # Of the view's indices.


def _load(
    reader: Reader,
    records: Array,
    packer: Packer,
    make_view: Callable[[Episodes], View[Any]],
    cancelled: threading.Event,
) -> View[Any]:
    def episodes() -> Iterator[RawEpisode]:
        for episode in reader.episodes_at(records):
            if cancelled.is_set():
                raise concurrent.futures.CancelledError
            yield episode
            del episode  # The next one can then have its memory.

    store = packer.refill(episodes(), numbers=records)
    return checked_view(make_view(Episodes(store, reader.metadata)))
