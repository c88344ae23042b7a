"""Examples that are not independent, such as one patient's images, share a group's number."""

import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int

Groups = Int[np.ndarray, " N"]


def numbered(groups: ArrayLike | None, count: int) -> Int[np.ndarray, " _"]:
    """Groups of any type as numbers from 0. With None, each of `count` examples is alone."""
    if groups is None:
        return np.arange(count)
    if np.shape(groups) != (count,):
        raise ValueError(f"expected a group for each of {count} examples, given {np.shape(groups)}")
    return np.unique(groups, return_inverse=True)[1]


def shares(groups: Groups) -> Float[np.ndarray, " N"]:
    """One over the size of each example's group, so that every group counts once."""
    _, places, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    return 1 / sizes[places]


def groups_per_class(
    labels: Int[np.ndarray, " N"], groups: Groups, num_classes: int
) -> Int[np.ndarray, " K"]:
    return np.bincount(np.unique([labels, groups], axis=1)[0], minlength=num_classes)


def can_be_held_out(labels: Int[np.ndarray, " N"], groups: Groups) -> Bool[np.ndarray, " N"]:
    """Whether another group has the example's class. If not, no fit without it can be right."""
    return groups_per_class(labels, groups, 0)[labels] > 1


def stratified_order(labels: Int[np.ndarray, " N"], groups: Groups) -> Int[np.ndarray, " N"]:
    """Whole groups, in an order whose every prefix has the classes in proportion.

    A group of each class comes first. A group with several labels stands for the rarest.
    """
    rarest_first = np.argsort(np.bincount(labels)[labels], kind="stable")
    _, first, places = np.unique(groups[rarest_first], return_index=True, return_inverse=True)
    of_group = labels[rarest_first[first]]
    # RandomState, because NumPy promises never to change its streams.
    turns = np.argsort(np.random.RandomState(0).permutation(len(labels)))
    shuffled = np.argsort(turns[rarest_first[first]])
    by_class, counts = (
        shuffled[np.argsort(of_group[shuffled], kind="stable")],
        np.bincount(of_group),
    )
    rank = np.arange(len(of_group)) - np.repeat(np.cumsum(counts) - counts, counts)
    position = np.where(rank == 0, 0, (rank + 0.5) / np.repeat(counts, counts))
    turn = np.argsort(by_class[np.argsort(position, kind="stable")])
    return rarest_first[np.argsort(turn[places], kind="stable")]


def whole_groups(order: Int[np.ndarray, " R"], groups: Groups, size: int) -> Int[np.ndarray, " M"]:
    """The first `size` rows of `order`, and the rest of their groups."""
    return order[np.isin(groups[order], groups[order[:size]])]


def folds(labels: Int[np.ndarray, " N"], groups: Groups, count: int) -> Int[np.ndarray, " N"]:
    """Each example's fold. A group stays in one, and a class's groups are dealt to all in turn."""
    _, first, places = np.unique(groups, return_index=True, return_inverse=True)
    shuffled = np.random.RandomState(0).permutation(len(first))
    by_class = shuffled[np.argsort(labels[first][shuffled], kind="stable")]
    return (np.argsort(by_class) % count)[places]
