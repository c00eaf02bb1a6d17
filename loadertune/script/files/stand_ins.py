"""Scratch files that take a script's writes in place of the user's files.

They lie in a tree that mirrors the real one, in the trial process's folder. So the broker, the guard and the
guards of all workers find the same stand-in for a path without asking one another.
"""

import os
import shutil
import stat
from pathlib import Path

LARGEST_COPY = 1 << 30


class StandIns:
    def __init__(self, process_folder: str) -> None:
        self._root = os.path.join(process_folder, "diverted")

    def place_of(self, path: str) -> str:
        drive, rest = os.path.splitdrive(path)
        return os.path.join(self._root, drive.strip(":\\?"), rest.lstrip(os.sep))

    def make_room_for(self, path: str) -> str:
        """Returns the stand-in's place, whose folder now exists."""
        place = self.place_of(path)
        os.makedirs(os.path.dirname(place), exist_ok=True)
        return place

    def make(self, path: str, anew: bool, appends: bool) -> str | None:
        """Returns the stand-in for an older file, or None if that would need a copy which is too large."""
        place = self.make_room_for(path)
        if os.path.lexists(place):
            return place
        is_small = os.path.getsize(path) <= LARGEST_COPY
        if is_small and not anew:
            shutil.copyfile(path, place)
        elif anew or appends:
            Path(place).touch()
        else:
            return None
        os.chmod(place, stat.S_IMODE(os.lstat(path).st_mode) | stat.S_IWUSR)
        return place

    def clear(self, path: str) -> str:
        """Removes the path's stand-in if it has one, and returns the place for the next."""
        place = self.make_room_for(path)
        if os.path.isdir(place) and not os.path.islink(place):
            shutil.rmtree(place)
        else:
            Path(place).unlink(missing_ok=True)
        return place
