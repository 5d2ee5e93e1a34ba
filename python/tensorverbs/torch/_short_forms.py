"""A process group's second signatures, such as `broadcast(tensor, root)`, which an override would hide."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

_ABSENT = object()


def with_short_form(method: Callable[..., Any], options: type, signature: str) -> Callable[..., Any]:
    """`signature` has the short form's parameters, but for the timeout that ends each."""
    names = [*signature.split(), "timeout"]

    def call(
        self: object, first: Any = _ABSENT, second: Any = _ABSENT, third: Any = _ABSENT, /, *rest: Any, **keywords: Any
    ) -> Any:
        # Most calls are these two, and passing on starred arguments would take a tenth of a short call.
        if type(second) is options:
            return method(self, first, second)
        if type(third) is options:
            return method(self, first, second, third)
        if first is _ABSENT and len(keywords) == 1 and "opts" in keywords:
            return method(self, keywords["opts"])
        arguments = tuple(it for it in (first, second, third) if it is not _ABSENT) + rest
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
