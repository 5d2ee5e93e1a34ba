"""What PyTorch programs use besides the backend, which needs no import."""

from .._autoload import register
from .._weight_shards import WeightShard
from .._weights import WeightPublisher, WeightSubscriber
from ._joining import lost_ranks
from ._sharded import ShardedAdam, ShardedAdamW, ShardedSGD

__all__ = [
    "ShardedAdam",
    "ShardedAdamW",
    "ShardedSGD",
    "WeightPublisher",
    "WeightShard",
    "WeightSubscriber",
    "lost_ranks",
]

# PyTorch has done this already, unless its autoloading is turned off.
register()
