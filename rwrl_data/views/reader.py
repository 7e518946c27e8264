"""From places in a store to samples: the plan, the gather, and the nest around the arrays."""

import math
from collections.abc import Sequence
from typing import Any

from rwrl_data.store.backend import Tensor
from rwrl_data.store.gather import Gather, Output
from rwrl_data.store.layout import DISCOUNT, REWARD, Layout, Leaf
from rwrl_data.store.store import Places, Store
from rwrl_data.support import nests
from rwrl_data.support.nests import Nest
from rwrl_data.views.options import Fields, SampleOptions
from rwrl_data.views.plans import Plan, Role, Span

# These describe an observation, so an episode's last one has them too.
_EXTRAS_OF_OBSERVATIONS = ("is_first", "timestep", "episode_index")


class SampleReader:
    """Reads one kind of sample from any store of this layout, on that store's backend."""

    def __init__(self, layout: Layout, options: SampleOptions, span: Span) -> None:
        self.layout, self.options, self.span = layout, options, span
        self.fields = fields = Fields(layout, options)
        self._outputs: list[Output] = []
        # The sample, with each array's position in the list that `read` makes in its place.
        sample = {
            "observation": self._observation(Role.NOW, Role.FRAMES),
            "action": self._nest(fields.action, 1, Role.NOW),
        }
        wanted = span.sample_class._fields
        if "next_observation" in wanted:
            sample["next_observation"] = self._observation(Role.NEXT, Role.NEXT_FRAMES)
        extras = {
            name: self._nest(extra.leaves, extra.depth, Role.NEXT if extra.at_next else Role.NOW)
            for name, extra in fields.stored_extras.items()
        }
        for number, path in enumerate((REWARD, DISCOUNT), len(self._outputs)):
            is_folded = options.n_step > 1
            sample[path[0]] = number if is_folded else self._nest(layout.under(*path), 1, Role.NOW)
        marks = [name for name in ("mask", "start_of_episode") if name in wanted]
        self._computed = [*fields.computed_extras, *marks]
        for number, name in enumerate(self._computed, sample["discount"] + 1):
            (sample if name in marks else extras)[name] = number
        self._gather = Gather(self._outputs, layout.dtypes)
        self._build = nests.builder(span.sample_class(**sample, extras=extras or ()))

    def __reduce__(self) -> tuple[Any, ...]:
        return SampleReader, (self.layout, self.options, self.span)  # The builder is closures.

    @property
    def sample_bytes(self) -> int:
        """About the size of one sample."""
        frames = self.options.frame_stack or 1
        sizes = (
            math.prod(shape) * dtype.itemsize * (frames if at >= Role.FRAMES else 1)
            for at, _, shape, dtype in self._outputs
        )
        return self.span.length * (sum(sizes) + 8 * (1 + len(self._computed)))

    def read(self, store: Store, places: Places) -> Any:
        backend, options = store.backend, self.options
        plan = self.span.plan(store, places, options)
        rows = plan.rows(options.frame_stack)
        masks = [plan.masks.get(Role(at)) for at in range(len(rows))] if plan.masks else None
        arrays = backend.gather(self._gather, store.slabs, rows, masks)
        if options.n_step > 1:
            slab, successors = store.reward_slab, store.successors
            arrays += backend.fold(slab, plan.now, plan.steps, options.gamma, successors)
        for name in self._computed:
            arrays.append(self._compute(plan, name))
        return self._build(arrays)

    def _compute(self, plan: Plan, name: str) -> Tensor:
        masks = plan.masks or {}
        if name == "mask":
            return masks[Role.TAKEN] if masks else plan.now >= 0
        name = "is_first" if name == "start_of_episode" else name
        values = plan.computed_extra(name, self.options.gamma)
        mask = masks.get(Role.NOW if name in _EXTRAS_OF_OBSERVATIONS else self.span.step_role)
        return values if mask is None else plan.store.backend.masked(values, mask)

    def _observation(self, role: Role, role_of_stacks: Role) -> Nest:
        leaves = self.fields.observation
        if self.options.flat:
            return self._add(Output.flat(self.layout, leaves, role))
        stacks_images = self.options.frame_stack is not None
        return nests.unflatten(
            (x.path[1:], self._leaf(x, role_of_stacks if stacks_images and x.is_image else role))
            for x in leaves
        )

    def _nest(self, leaves: Sequence[Leaf], depth: int, role: Role) -> Nest:
        return nests.unflatten((leaf.path[depth:], self._leaf(leaf, role)) for leaf in leaves)

    def _leaf(self, leaf: Leaf, role: Role) -> int:
        if role is Role.NOW and not leaf.per_observation:
            role = self.span.step_role
        return self._add(Output.of_leaf(self.layout, leaf, role))

    def _add(self, output: Output) -> int:
        self._outputs.append(output)
        return len(self._outputs) - 1
