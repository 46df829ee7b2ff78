"""Where a run keeps its files until they are published."""

import os


class WorkArea:
    def __init__(self, folder: str) -> None:
        # For questions about the volume, such as its free space.
        self.folder = folder

    def location(self, name: str) -> str:
        return f"{self.folder}/{name}"

    def names(self) -> list[str]:
        return os.listdir(self.folder)
