"""From positions in a store to samples: the plan, the gather, and the nest around the arrays."""

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from rwrl_data.store.backend import Tensor, aligned
from rwrl_data.store.fixed import FixedStore
from rwrl_data.store.gather import FLOAT32, Gather, Output
from rwrl_data.store.layout import DISCOUNT, REWARD, Column, Layout, Leaf
from rwrl_data.store.store import Positions, Store
from rwrl_data.support import nests
from rwrl_data.support.nests import Nest
from rwrl_data.transforms.transform import SampleSpec
from rwrl_data.views.options import Fields, SampleOptions
from rwrl_data.views.plans import GoalRule, Plan, Role, Span

# These describe an observation, so an episode's last one has them too.
_EXTRAS_OF_OBSERVATIONS = ("is_first", "start_of_episode", "timestep", "episode_index")


class _Reader:
    """Gathers outputs for a plan, and nests them. It serves any store of this layout.

    While a reader is being made, the leaves of its nests are indices into `_outputs`.
    """

    _gather: Gather
    _build: Callable[[Sequence[Tensor]], Any]

    def __init__(self, layout: Layout, options: SampleOptions, uncopied: Collection[Leaf]) -> None:
        self.layout, self.options, self.fields = layout, options, Fields(layout, options)
        self._uncopied, self._stacked = uncopied, options.stacked
        self._outputs: list[Output] = []
        self._flat_stacks: list[int] = []
        self._left_as_rows: list[tuple[int, Role]] = []
        self.encoded = [leaf for leaf in self.fields.observation if leaf.path in layout.encoded]

    def _gathered(self, plan: Plan) -> list[Tensor]:
        store, rows = plan.store, plan.rows(self._stacked, self._reads_next)
        masks = [plan.masks.get(role) for role in self._roles[: len(rows)]] if plan.masks else None
        arrays = store.backend.gather(self._gather, store.slabs, rows, masks)
        for number in self._flat_stacks:
            arrays[number] = store.backend.merge_last_axes(arrays[number])
        for number, role in self._left_as_rows:
            own, mask = rows[role], masks[role] if masks else None
            arrays[number] = (
                own if mask is None else store.backend.where(aligned(mask, own), own, -1)
            )
        return arrays

    def _observation(self, role: Role, role_of_stacks: Role) -> Nest:
        leaves, options = self.fields.observation, self.options
        if options.flat and not self.encoded:
            if options.history:
                self._flat_stacks.append(len(self._outputs))
            at = role_of_stacks if options.history else role
            return self._add(Output.flat(self.layout, leaves, at))

        def position(leaf: Leaf) -> int:
            is_stacked = options.history or (options.frame_stack and leaf.is_image)
            at = role_of_stacks if is_stacked else role
            if leaf not in self._uncopied and leaf not in self.encoded:
                return self._add(Output.of_leaf(self.layout, leaf, at))
            self._left_as_rows.append((len(self._outputs), at))
            return self._add(Output(at, (Column(self.layout.reward_slab, 0, 0),), (0,), FLOAT32))

        return nests.unflatten((leaf.path[1:], position(leaf)) for leaf in leaves)

    def _add(self, output: Output) -> int:
        self._outputs.append(output)
        return len(self._outputs) - 1

    def _finish(self, positions: Nest) -> None:
        self._gather = Gather(self._outputs, self.layout.dtypes)
        self._build = nests.builder(positions)
        read = {output.rows for output in self._outputs}
        self._roles: list[Any] = [role if role in read else None for role in Role]
        self._reads_next = bool(read & {Role.NEXT, Role.NEXT_FRAMES})


class _GoalReader(_Reader):
    """Reads only the observations of a plan, shaped as the options say."""

    def __init__(self, layout: Layout, options: SampleOptions, uncopied: Collection[Leaf]) -> None:
        super().__init__(layout, options, uncopied)
        self._finish(self._observation(Role.NOW, Role.FRAMES))

    def read(self, plan: Plan) -> Nest:
        return self._build(self._gathered(plan))


class SampleReader(_Reader):
    """Reads whole samples. An encoded leaf comes as row numbers, which `decoding.py` replaces.

    Args:
        goals: `read_keys` adds these.
        uncopied: observation leaves that a transform copies itself. In place of their values the
            sample has their row numbers, with -1 for padding.
    """

    def __init__(
        self,
        layout: Layout,
        options: SampleOptions,
        span: Span,
        goals: Sequence[GoalRule] = (),
        uncopied: Collection[Leaf] = (),
    ) -> None:
        super().__init__(layout, options, uncopied)
        self._goals = [(rule, _GoalReader(layout, options, uncopied)) for rule in goals]
        self.span, wanted = span, span.sample_class._fields
        sample = {
            "observation": self._observation(Role.NOW, Role.FRAMES),
            "action": self._nest(self.fields.action, 1, span.action_role),
        }
        if "next_observation" in wanted:
            sample["next_observation"] = self._observation(Role.NEXT, Role.NEXT_FRAMES)
        extras = {
            name: self._nest(x.leaves, x.depth, Role.NEXT if x.at_next else span.step_role)
            for name, x in self.fields.stored_extras.items()
        }
        self._folds = options.n_step > 1 or bool(options.sums)
        self._summed_columns = [layout.columns[leaf.path] for leaf in self.fields.summed]
        if "reward" in wanted and not self._folds:
            for path in (REWARD, DISCOUNT):
                sample[path[0]] = self._nest(layout.under(*path), 1, span.reward_role)
        # `read` appends what is folded, summed to go and computed to what is gathered.
        appended = itertools.count(len(self._outputs))
        if self._folds:
            sample["reward"], sample["discount"] = next(appended), next(appended)
        for name, leaves in (*self.fields.summed_extras.items(), *self.fields.extras_to_go.items()):
            extras[name] = nests.unflatten((leaf.path[2:], next(appended)) for leaf in leaves)
        marks = [name for name in ("mask", "start_of_episode") if name in wanted]
        self._computed = [*self.fields.computed_extras, *marks]
        for name in self._computed:
            (sample if name in marks else extras)[name] = next(appended)
        made = sorted(extras.keys() - self.fields.stored_extras.keys())
        extras = {name: extras[name] for name in (*self.fields.stored_extras, *made)}
        self._finish(span.sample_class(**sample, extras=extras or ()))

    @property
    def spec(self) -> SampleSpec:
        return SampleSpec(
            leaves=self.fields.observation,
            flat=self.options.flat,
            history=self.options.history,
            n_step=self.options.n_step,
            gamma=self.options.gamma,
            pad=getattr(self.span, "pad", False),
            goals=tuple(rule.name for rule, _ in self._goals),
            sums=tuple(self.options.sums),
        )

    @property
    def sample_bytes(self) -> int:
        """About the size of one sample."""
        stacked = self._stacked or 1
        sizes = (
            math.prod(shape) * dtype.itemsize * (stacked if at >= Role.FRAMES else 1)
            for at, _, shape, dtype in self._outputs
        )
        frames = 2 * stacked * sum(leaf.nbytes for leaf in self.encoded)
        summed = sum(max(4 * x.width, 8) for x in (*self.fields.summed, *self.fields.to_go))
        return self.span.length * (sum(sizes) + frames + summed + 8 * (1 + len(self._computed)))

    @property
    def slabs(self) -> set[int]:
        """The numbers of the slabs that it reads."""
        columns = self.layout.columns
        return {columns[leaf.path].slab for leaf in self.fields.leaves if leaf.path in columns}

    def read_keys(self, store: Store, keys: Tensor, rng: Any) -> Any:
        """The samples at these transitions, with their goals."""
        batch = self.read(store, self.span.positions(store, keys))
        for rule, reader in self._goals:
            plan, steps = rule.plan(store, keys, rng)
            goal = {rule.name: reader.read(plan), f"{rule.name}_steps": steps}
            batch = batch._replace(extras={**dict(batch.extras), **goal})
        return batch

    def read(self, store: Store, positions: Positions) -> Any:
        options = self.options
        plan = self.span.plan(store, positions, options)
        arrays = self._gathered(plan)
        if self._folds:
            arrays += self._folded(plan)
        for leaf in self.fields.to_go:
            sums = positions.sums_to_go(leaf, plan.offsets, options.gamma)
            sums = store.backend.unflatten(sums, leaf.shape)
            arrays.append(self._masked(plan, sums, self.span.step_role))
        for name in self._computed:
            arrays.append(self._compute(plan, name))
        return self._build(arrays)

    def prepare(self, store: FixedStore) -> None:
        """Makes the sums to go now. A graph or a device would make them for each batch."""
        for leaf in self.fields.to_go:
            store.sums_by_step(leaf, self.options.gamma)

    def _folded(self, plan: Plan) -> Sequence[Tensor]:
        store, steps, slabs = plan.store, plan.steps, plan.store.slabs
        if type(steps) is int:
            steps = plan.now * 0 + 1
        summed = tuple([(slabs[slab], start, stop) for slab, start, stop in self._summed_columns])
        gamma, backend = self.options.gamma, store.backend
        found = list(
            backend.fold(store.reward_slab, plan.now, steps, gamma, store.successors, summed)
        )
        for number, leaf in enumerate(self.fields.summed, 2):
            found[number] = backend.unflatten(found[number], leaf.shape)
        return found

    def _compute(self, plan: Plan, name: str) -> Tensor:
        if name == "mask":
            return plan.now >= 0 if plan.mask is None else plan.mask
        role = Role.NOW if name in _EXTRAS_OF_OBSERVATIONS else self.span.step_role
        return self._masked(plan, plan.computed_extra(name), role)

    def _masked(self, plan: Plan, values: Tensor, role: Role) -> Tensor:
        mask = plan.masks.get(role) if plan.masks else None
        return values if mask is None else plan.store.backend.masked(values, mask)

    def _nest(self, leaves: Sequence[Leaf], depth: int, role: Role) -> Nest:
        def position(leaf: Leaf) -> int:
            is_observed = leaf.per_observation and role is not Role.NEXT
            return self._add(Output.of_leaf(self.layout, leaf, Role.NOW if is_observed else role))

        return nests.unflatten((leaf.path[depth:], position(leaf)) for leaf in leaves)
