"""`FILE[:KEY]`, which names an array on the command line."""

import re
from pathlib import Path
from typing import NamedTuple

NPY, NPZ, SAFETENSORS = ".npy", ".npz", ".safetensors"
TORCH = "torch.save"

_END_OF_PATH = re.compile(r"\.(npy|npz|safetensors)(?=:|$)", re.IGNORECASE)


class Location(NamedTuple):
    path: Path
    key: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Location":
        """Both halves may hold colons, so the file system settles where the path ends."""
        readings = [
            cls(Path(text[: match.end()]), text[match.end() + 1 :] or None)
            for match in _END_OF_PATH.finditer(text)
        ]
        if not readings:  # A torch.save file may have any name.
            colons = re.finditer(":", text)
            readings = [cls(Path(text[: at.start()]), text[at.end() :] or None) for at in colons]
            readings.append(cls(Path(text)))
        if len(readings) > 1:
            existing = [each for each in readings if each.path.is_file()]
            possible = [each for each in readings if each.path.parent.is_dir()]
            return (existing or possible or readings)[-1]
        return readings[0]

    @property
    def format(self) -> str:
        return self.path.suffix.lower()

    def member(self, name: str) -> "Location":
        """One of several arrays that belong together, such as a state's `max` or `KEY.max`."""
        return Location(self.path, name if self.key is None else f"{self.key}.{name}")

    def __str__(self) -> str:
        return str(self.path) if self.key is None else f"{self.path}:{self.key}"
