"""Sending a model's weights from one job to others."""

import math
import operator
import secrets
import weakref
from collections.abc import Mapping
from typing import Any, Self

from ._errors import ArgumentError, Error
from ._members import Members
from ._native import Node, Publisher, Subscriber
from ._weight_shards import Names, Weights, entries_of, mark_written, sources_of, targets_of

Address = str | tuple[str, int]

# The entry of the metadata that carries the trainer's own number for a version.
_VERSION = "tensorverbs.version"


def _seconds(timeout: float | None) -> float:
    return math.inf if timeout is None else timeout


class _Side:
    """What a publisher and a subscriber share: a node, and an end."""

    def __init__(self, native: Publisher | Subscriber, node: Node, owns_node: bool) -> None:
        self._close_native, self._node, self._owns_node = native.close, node, owns_node
        # The extension's own drop would wait for peers with the GIL held. It sees to the exit itself.
        weakref.finalize(self, native.close).atexit = False

    @property
    def node(self) -> Node:
        """The node that moves the bytes."""
        return self._node

    def close(self) -> None:
        """Leaves the other side, and closes the node unless that was given."""
        self._close_native()
        if self._owns_node:
            self._node.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()


class WeightPublisher(_Side):
    """Publishes versions of a model under `name`. Every rank of the trainer makes one, and calls `publish`.

    Rank 0 listens at `listen`, such as `"0.0.0.0:29700"`, or at a free port without it. Give a `node` instead to
    choose its settings. The ranks are those of `process_group`, which is torch's or a `tensorverbs.Group`, or else
    of torch's default group. With `alone`, or with no group, this process has all the weights.

    Closing it withdraws its versions, and fails the updates that are under way.
    """

    def __init__(
        self,
        name: str,
        listen: Address | None = None,
        *,
        process_group: Any = None,
        alone: bool = False,
        node: Node | None = None,
    ) -> None:
        if listen is not None and node is not None:
            raise ArgumentError("give either `listen` or a node, which listens already")
        members, owns_node = Members.of(process_group, alone), node is None
        try:
            node = node or Node(listen=listen if listen is not None and members.rank == 0 else True)
        except Error as error:
            # The others would wait for rank 0's address in vain.
            members.first(error)
            raise
        leader = members.first(node.peer)
        if isinstance(leader, Error):
            leader.rank = 0
            raise leader
        self._native = Publisher(node, name, leader, members.rank, members.size)
        self._address: tuple[str, int] | None = leader.address
        self._version: int | None = None
        super().__init__(self._native, node, owns_node)

    @property
    def address(self) -> tuple[str, int]:
        """The host and the port of rank 0."""
        if self._address is None:
            raise ArgumentError("the node of rank 0 accepts no connections")
        return self._address

    @property
    def version(self) -> int | None:
        """What the last `publish` returned."""
        return self._version

    def publish(
        self,
        weights: Weights,
        *,
        version: int | None = None,
        metadata: Mapping[str, str] | None = None,
        names: Names | None = None,
    ) -> int:
        """Copies this rank's part of a state dict or a module, and returns the version once every rank has.

        The weights may then change. It never waits for subscribers. Versions count from 1, unless `version` gives
        a number of your own, such as the step. Subscribers get rank 0's `version` and `metadata`. `names` maps
        names here to those that are published, or to `None` to leave a tensor out.
        """
        entries = dict(metadata or {})
        if version is not None:
            version = operator.index(version)
            entries[_VERSION] = str(version)
        number = self._native.publish(sources_of(entries_of(weights, names)), entries)
        self._version = number if version is None else version
        return self._version

    def wait_for_readers(self, count: int, timeout: float | None = None) -> int:
        """Waits until there are at least `count` subscribers and all have the last version, and returns how many.

        Each rank of a reading job counts, from its first update until it is closed or dies. Any rank may call it.
        It raises `TimeoutError` after `timeout` seconds.
        """
        return self._native.wait_for_readers(count, _seconds(timeout))


class WeightSubscriber(_Side):
    """Follows the versions under `name` of the trainer whose rank 0 is at `address`, also over its restarts.

    The ranks of `process_group`, which is torch's or a `tensorverbs.Group`, or else of torch's default group, form
    one job: each makes a subscriber and calls `update`, and all get the same version. With `alone`, or with no
    group, this process updates by itself.

    `relay` says whether it reads from and lends to other subscribers that want the same bytes. By default it does,
    unless it shares memory with the trainer. Give a `node` to choose its settings.
    """

    def __init__(
        self,
        name: str,
        address: Address,
        *,
        process_group: Any = None,
        alone: bool = False,
        relay: bool | None = None,
        node: Node | None = None,
    ) -> None:
        members, owns_node = Members.of(process_group, alone), node is None
        job = (members.first(secrets.token_hex(8)), members.rank, members.size) if members.size > 1 else None
        node = node or Node()
        self._native = Subscriber(node, name, address, job, relay)
        self._metadata: dict[str, str] = {}
        super().__init__(self._native, node, owns_node)

    @property
    def version(self) -> int | None:
        """The version in the weights. It is `None` before the first, and after an update that failed as it wrote."""
        number = self._native.number
        return None if number is None else int(self._metadata.get(_VERSION, number))

    @property
    def metadata(self) -> dict[str, str]:
        """What was published with that version."""
        entries = {} if self._native.number is None else self._metadata
        return {name: value for name, value in entries.items() if name != _VERSION}

    def update(self, weights: Weights, *, timeout: float | None = None, names: Names | None = None) -> int | None:
        """Waits for a newer version, writes it into a state dict or a module in place, and returns the version.

        It returns `None` if none has come within `timeout` seconds, which may be 0. `names` maps names here to
        those that are published, or to `None` to leave a tensor out. `MismatchError` lists the names that are
        missing and the shapes that differ, before anything is written.
        """
        entries = entries_of(weights, names)
        targets = targets_of(entries)
        try:
            metadata = self._native.update(targets, _seconds(timeout))
        except BaseException:
            if self._native.number is None:
                mark_written(entries)
            raise
        if metadata is None:
            return None
        self._metadata = metadata
        mark_written(entries)
        return self.version
