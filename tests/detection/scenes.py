"""Scenes for the detection tests."""

import torch
from hypothesis import strategies as st


def entry(boxes=(), labels=None, **more):
    labels = [1] * len(boxes) if labels is None else labels
    fields = {"boxes": torch.tensor(boxes, dtype=torch.float32).view(-1, 4), "labels": torch.tensor(labels).long()}
    return fields | {key: torch.tensor(value) for key, value in more.items()}


def total(parts):
    return sum(parts.values())


def random_targets(counts, height, width, labels=(1, 4)):
    targets, image = [], torch.tensor([width, height])
    for count in counts:
        sizes = (0.05 + 0.6 * torch.rand(count, 2)) * image
        corners = torch.rand(count, 2) * (image - sizes)
        targets.append({"boxes": torch.cat([corners, corners + sizes], 1), "labels": torch.randint(*labels, (count,))})
    return targets


@st.composite
def scene(draw):
    """One image's (prediction, target). Coarse numbers make ties, and overlaps exactly on a threshold."""
    corner, side, label = st.integers(0, 6), st.integers(0, 10), st.sampled_from([0, 1, 1, 1, 7])
    box = st.tuples(corner, corner, side, side).map(lambda b: (b[0], b[1], b[0] + b[2], b[1] + b[3]))
    objects = draw(st.lists(st.tuples(box, label, st.sampled_from([0, 0, 0, 1])), max_size=6))
    found = draw(st.lists(st.tuples(box, label), max_size=4))
    if objects:
        growth = st.sampled_from([0, 0, 0.3, 1, 2])
        for (left, top, right, bottom), kind, _ in draw(st.lists(st.sampled_from(objects), max_size=8)):
            found.append(((left - draw(growth), top, right, bottom + draw(growth)), kind))
    scores = [draw(st.integers(0, 5)) / 5 for _ in found]
    prediction = entry([box for box, _ in found], [kind for _, kind in found], scores=scores)
    return prediction, entry(*([part[i] for part in objects] for i in (0, 1)), iscrowd=[part[2] for part in objects])
