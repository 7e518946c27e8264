"""Values that change, with their sums: a draw by weight and a range's sum take logarithmic time."""

import itertools

import numpy as np

from rwrl_data.store import kernel
from rwrl_data.store.allocation import reserve
from rwrl_data.support.arrays import Array
from rwrl_data.support.interrupts import uninterrupted

_CHILDREN = 8  # As in _kernel.c.


class SumTree:
    """NumPy's twins of the kernel's loops on a tree.

    Each *leaf* has a value, at first 0. A node has v[0] + γ·v[1] + γ²·v[2] + … of the leaves below
    it. It is summed anew from its children at every change, so rounding errors never pile up.
    The levels lie one after the other, the highest first, and there is no root.
    """

    def __init__(self, size: int, gamma: float = 1.0) -> None:
        self.size, self.gamma = size, gamma
        widths = [_CHILDREN]
        while widths[-1] < size:
            widths.append(widths[-1] * _CHILDREN)
        # From the leaves' level up: where each starts, and γ to the number of leaves below a node.
        self._firsts = [0, *itertools.accumulate(widths[:-1])][::-1]
        self._factors = [gamma ** (_CHILDREN**level) for level in range(len(widths))]
        self.nodes = reserve((sum(widths),), np.dtype(np.float64), self._firsts[0] + size)

    @property
    def values(self) -> Array:
        return self.nodes[self._firsts[0] :][: self.size]

    def set(self, leaves: Array, values: Array) -> None:
        """Sets all values or none. Of a leaf that comes twice, the last value counts."""
        nodes, families = leaves + self._firsts[0], self.nodes.reshape(-1, _CHILDREN)
        with uninterrupted(), np.errstate(invalid="ignore"):
            self.nodes[nodes] = values
            for factor in self._factors[:-1]:
                nodes = np.unique(nodes // _CHILDREN) - 1
                sums, *earlier = families[nodes + 1].T[::-1]
                for children in earlier:
                    sums = children + factor * sums
                self.nodes[nodes] = sums

    def find(self, fractions: Array) -> tuple[Array, Array]:
        """The leaves at these fractions of the total, and their values, for γ = 1.

        A value of 0 is found only if all are 0.
        """
        families, each = self.nodes.reshape(-1, _CHILDREN), np.arange(len(fractions))
        nodes, left = np.full(len(fractions), -1), fractions * families[0].cumsum()[-1]
        for _ in self._firsts:
            children = families[nodes + 1]
            sums = np.hstack([np.zeros((len(nodes), 1)), children.cumsum(1)])
            # Rounding may carry a search past the last child that has any weight.
            last = ((children > 0) * np.arange(_CHILDREN)).max(1)
            passed = np.minimum((sums[:, 1:] <= left[:, None]).sum(1), last)
            nodes, left = (nodes + 1) * _CHILDREN + passed, left - sums[each, passed]
        return nodes - self._firsts[0], self.nodes[nodes]

    def sums(self, starts: Array, stops: Array) -> Array:
        """v[start] + γ·v[start + 1] + … before each stop. No value outside the range is used."""
        at, sums, weights = starts.copy(), np.zeros(starts.shape), np.ones(starts.shape)
        # Ever wider nodes lead away from the start, and ever narrower ones to the stop.
        levels = range(len(self._firsts))
        for level, rises in [
            *((x, True) for x in levels[:-1]),
            *((x, False) for x in levels[::-1]),
        ]:
            width = _CHILDREN**level
            for _ in range(_CHILDREN):
                taken = at + width <= stops
                if rises:
                    taken &= at % (width * _CHILDREN) != 0
                if not taken.any():
                    break
                sums[taken] += weights[taken] * self.nodes[self._firsts[level] + at[taken] // width]
                weights[taken] *= self._factors[level]
                at[taken] += width
        return sums


class KernelSumTree(SumTree):
    def set(self, leaves: Array, values: Array) -> None:
        kernel.compiled.tree_set(self.nodes, leaves, values, self.gamma)

    def find(self, fractions: Array) -> tuple[Array, Array]:
        return kernel.compiled.tree_find(self.nodes, fractions)

    def sums(self, starts: Array, stops: Array) -> Array:
        return kernel.compiled.tree_sums(self.nodes, starts, stops, self.gamma)


def sum_tree(size: int, gamma: float = 1.0) -> SumTree:
    return KernelSumTree(size, gamma) if kernel.compiled else SumTree(size, gamma)
