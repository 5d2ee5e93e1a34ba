"""The exceptions, which the extension raises by name."""

import builtins
from typing import Any


class Error(RuntimeError):
    """What every exception of this package derives from."""

    rank: int | None = None
    """The rank at fault, where there is one."""

    status: dict[str, Any] | None = None
    """After a collective has timed out, what every rank was doing, as `Status.to_dict` gives it."""


class ArgumentError(Error, ValueError):
    """An argument is wrong."""


class LayoutError(ArgumentError):
    """An array is not dense, row-major memory. Nothing was sent, and the group lives."""


class SettingError(Error, ValueError):
    """A variable or a setting is missing or wrong."""


class JoinError(Error):
    """The ranks did not come together."""


class ConnectError(Error, ConnectionError):
    """No connection to a peer could be made."""


class PeerLostError(Error, ConnectionError):
    """A peer died, fell silent or left the group."""


class ExcludedError(PeerLostError):
    """The other ranks have gone on without this one. Its process may join the job again."""


class NoQuorumError(PeerLostError):
    """Too few ranks are in touch to go on, since the others may be doing so."""


class StateLostError(Error):
    """Both copies of a shard of an elastic optimizer's state are lost. Load a checkpoint to go on."""


class TimeoutError(Error, builtins.TimeoutError):
    """A call made no progress for its timeout."""


class MismatchError(Error):
    """The two sides made different calls, or gave arrays of different lengths or types."""


class AbortedError(Error):
    """The call was cancelled or aborted, or its group had failed. The message has the first cause."""


class WithdrawnError(Error):
    """The owner has taken the memory back, or has published a newer version."""


class OutOfMemoryError(Error):
    """The pool cannot grow, or memory cannot be registered."""


class CheckpointError(Error):
    """A checkpoint or a model's file cannot be read or written."""
