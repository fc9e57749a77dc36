"""What `patch` was asked of the loss."""

import math
from dataclasses import dataclass
from numbers import Real

from softfuse._arguments import wrong_type
from softfuse._types import byte_count


@dataclass(frozen=True)
class Settings:
    max_workspace: int | None
    label_smoothing: float
    z_loss: float

    @property
    def changes_the_loss(self) -> bool:
        return self.label_smoothing != 0 or self.z_loss != 0

    def terms(self) -> list[str]:
        given = {"label_smoothing": self.label_smoothing, "z_loss": self.z_loss}
        return [f"{name}={value}" for name, value in given.items() if value != 0]


def checked(max_workspace: int | None, label_smoothing: float, z_loss: float) -> Settings:
    """So that `patch` fails, and not the first step."""
    given: dict[str, object] = {"label_smoothing": label_smoothing, "z_loss": z_loss}
    for name, value in given.items():
        if isinstance(value, bool) or not isinstance(value, Real):
            raise wrong_type("patch", name, value, "a number")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"patch: label_smoothing is {label_smoothing}; expected 0 to 1")
    if not 0 <= z_loss < math.inf:
        raise ValueError(f"patch: z_loss is {z_loss}; expected a finite number, 0 or more")
    limit = None if max_workspace is None else byte_count("patch", "max_workspace", max_workspace)
    return Settings(limit, float(label_smoothing), float(z_loss))
