"""GPUs differ, so a model takes a fast path only once it has given the plain answer on this one."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

USED = "used"

# An error's length, over the answer's. Each is several times what rounding explains.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}

_log = logging.getLogger("greenroom")


def is_gpu(device: str) -> bool:
    return device != "cpu"


class FastPaths(dict[str, str]):
    """For each path, `USED` or why not. A model's copies share it, and `engine.stats` shows it."""

    def __init__(self, source: str) -> None:
        super().__init__()
        self._source = source

    def check(self, name: str, compare: Callable[[], None], unsuited: str | None = None) -> bool:
        """Whether to use it. `compare` raises if it fails or differs."""
        if unsuited is not None:
            _log.info("%r does not use %s: %s.", self._source, name, unsuited)
            self[name] = unsuited
            return False
        try:
            with torch.inference_mode():
                compare()
        except Exception as error:
            self.give_up(name, error)
            return False
        self.setdefault(name, USED)
        return True

    def give_up(self, name: str, error: Exception) -> None:
        self[name] = why = f"{type(error).__name__}: {error}"
        _log.warning("%r does not use %s, and will be slower. %s", self._source, name, why)


def assert_agrees(fast: Tensor, plain: Tensor, dtype: torch.dtype) -> None:
    share = float((fast.float() - plain.float()).norm() / plain.float().norm())
    if not share <= _TOLERANCE[dtype]:
        raise ValueError(
            f"Its answer is off by {share:.2%}, and {_TOLERANCE[dtype]:.2%} is allowed."
        )


def needs_half(dtype: torch.dtype) -> str | None:
    return "it needs float16 or bfloat16" if dtype == torch.float32 else None
