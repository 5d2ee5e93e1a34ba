"""A process group's second signatures, such as `broadcast(tensor, root)`, which an override would hide."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

_ABSENT = object()


def with_short_form(method: Callable[..., Any], options: type, signature: str) -> Callable[..., Any]:
    """`signature` has the short form's parameters, but for the timeout that ends each."""
    names = [*signature.split(), "timeout"]

    def call(self: object, first: Any = _ABSENT, second: Any = _ABSENT, /, *arguments: Any, **keywords: Any) -> Any:
        # Most calls are this one, and passing on starred arguments would take a tenth of a short call.
        if type(second) is options:
            return method(self, first, second)
        if second is not _ABSENT:
            arguments = (first, second, *arguments)
        elif first is not _ABSENT:
            arguments = (first,)
        if (arguments and type(arguments[-1]) is options) or "opts" in keywords:
            return method(self, *arguments, **keywords)
        given = dict(zip(names, arguments)) | keywords
        if "tensors" in given:
            given["tensor"] = given.pop("tensors")
        if len(arguments) > len(names) or given.keys() - names:
            raise TypeError(f"{method.__name__} takes {', '.join(names)}; or lists of tensors, and options")
        opts = options()
        if "root" in given:
            opts.rootRank = given["root"]
        if "op" in given:
            opts.reduceOp = given["op"] if isinstance(given["op"], dist.ReduceOp) else dist.ReduceOp(given["op"])
        if given.get("timeout") is not None:
            opts.timeout = given["timeout"]
        buffers = [given[name] for name in names if name not in ("root", "op", "timeout")]
        if any(name.endswith("_sizes") for name in names):
            return method(self, *buffers, opts)
        is_short = any(isinstance(buffer, torch.Tensor) for buffer in buffers)
        return method(self, *([[buffer] for buffer in buffers] if is_short else buffers), opts)

    return call
