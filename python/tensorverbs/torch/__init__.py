"""What PyTorch programs use besides the backend, which needs no import."""

from .._autoload import register
from ._joining import lost_ranks
from ._sharded import ShardedAdam, ShardedAdamW, ShardedSGD

__all__ = ["ShardedAdam", "ShardedAdamW", "ShardedSGD", "lost_ranks"]

# PyTorch has done this already, unless its autoloading is turned off.
register()
