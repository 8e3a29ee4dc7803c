"""A child-sum Tree-LSTM in torch, batched by hand: all the nodes of one height at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch


class Level(NamedTuple):
    """Its nodes' vectors; and for each of their children, its height, place there and parent."""

    xs: list[np.ndarray]
    edges: list[tuple[int, int, int]]


def _plan(trees: Sequence[Any]) -> tuple[list[Level], list[tuple[int, int]]]:
    levels: list[Level] = []

    def placed(tree: Any) -> tuple[int, int]:
        children = [placed(child) for child in tree[1]]
        height = max(children)[0] + 1 if children else 0
        if height == len(levels):
            levels.append(Level([], []))
        xs, edges = levels[height]
        edges += [(*child, len(xs)) for child in children]
        xs.append(tree[0])
        return height, len(xs) - 1

    return levels, [placed(tree) for tree in trees]


def forest(trees: Sequence[Any], w: Any, u: Any, u_f: Any, b: Any) -> Any:
    levels, roots = _plan(trees)
    counts, width = [len(level.xs) for level in levels], len(u)
    starts = np.cumsum([0, *counts])
    xs = torch.from_numpy(np.array([x for level in levels for x in level.xs]))
    hs, cs = torch.empty(len(xs), width), torch.empty(len(xs), width)
    projections = torch.addmm(b, xs, w).split(counts)
    for start, level, projected in zip(starts, levels, projections, strict=False):
        gates, x_f = projected.split([3 * width, width], 1)
        if level.edges:
            heights, places, owners = np.array(level.edges).T.copy()
            rows, parents = torch.from_numpy(starts[heights] + places), torch.from_numpy(owners)
            h, zeros = hs.index_select(0, rows), torch.zeros(len(gates), width)
            f = torch.addmm(x_f.index_select(0, parents), h, u_f).sigmoid()
            kept = zeros.index_add(0, parents, f * cs.index_select(0, rows))
            gates = torch.addmm(gates, zeros.index_add(0, parents, h), u)
        i, o, g = gates.chunk(3, 1)
        c = i.sigmoid() * g.tanh()
        cs[start : start + len(c)] = c = c + kept if level.edges else c
        hs[start : start + len(c)] = o.sigmoid() * c.tanh()
    return hs[[int(starts[height]) + place for height, place in roots]]
