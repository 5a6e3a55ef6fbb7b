"""For a function that was imported without its custom rules, and whose ops would give a wrong derivative."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

from xtensor._core.tensor import Tensor
from xtensor._transforms.custom import custom_jvp
from xtensor.errors import ArgumentError


def refusing_derivatives(message: str) -> Callable[[Tensor], Tensor]:
    """Returns an identity function, whose derivative in either mode raises an error with this message."""

    def refuse(primals: object, tangents: object) -> NoReturn:
        raise ArgumentError(message)

    identity = custom_jvp(lambda x: x)
    identity.defjvp(refuse)
    return identity
