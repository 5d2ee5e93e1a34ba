"""Move tensors between processes, over RDMA, shared memory or TCP.

`join` gives a `Group` for collectives, and a `Node` moves arrays between two processes. For PyTorch, call
`torch.distributed.init_process_group("tensorverbs")`, and see `tensorverbs.torch`.
"""

import importlib
from typing import TYPE_CHECKING

from ._errors import (
    AbortedError,
    ArgumentError,
    CheckpointError,
    ConnectError,
    Error,
    ExcludedError,
    JoinError,
    LayoutError,
    MismatchError,
    NoQuorumError,
    OutOfMemoryError,
    PeerLostError,
    SettingError,
    StateLostError,
    TimeoutError,
    WithdrawnError,
)

__all__ = [
    "AbortedError",
    "ArgumentError",
    "CheckpointError",
    "ConnectError",
    "Descriptor",
    "Error",
    "ExcludedError",
    "Export",
    "Grant",
    "Group",
    "JoinError",
    "LayoutError",
    "MismatchError",
    "NoQuorumError",
    "Node",
    "Operation",
    "OutOfMemoryError",
    "Peer",
    "PeerLostError",
    "Remote",
    "SettingError",
    "StateLostError",
    "Status",
    "StreamGroup",
    "Tensor",
    "TimeoutError",
    "Version",
    "WeightPublisher",
    "WeightShard",
    "WeightSubscriber",
    "WithdrawnError",
    "__version__",
    "join",
    "status",
]

if TYPE_CHECKING:
    from ._native import (
        Descriptor,
        Export,
        Grant,
        Group,
        Node,
        Operation,
        Peer,
        Remote,
        Status,
        StreamGroup,
        Tensor,
        Version,
        __version__,
        join,
        status,
    )
    from ._weight_shards import WeightShard
    from ._weights import WeightPublisher, WeightSubscriber
else:
    _MODULES = {"WeightPublisher": "._weights", "WeightShard": "._weight_shards", "WeightSubscriber": "._weights"}

    # Every `import torch` imports this package, so the extension is loaded only on first use.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(_MODULES.get(name, "._native"), __name__), name)
        return value

    def __dir__() -> list[str]:
        return __all__
