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
    """Makes and finds the scratch files that take the place of the user's files for one trial process."""

    def __init__(self, process_folder: str) -> None:
        self._root = os.path.join(process_folder, "diverted")

    def place_of(self, path: str) -> str:
        """Return the path of the scratch file that takes the writes to `path`, whether or not it exists."""
        drive, rest = os.path.splitdrive(path)
        drive_folder = drive.strip(":\\?")
        return os.path.join(self._root, drive_folder, rest.lstrip(os.sep))

    def make_room_for(self, path: str) -> str:
        """Return the path of the scratch file that takes the writes to `path`, after making its folder."""
        place = self.place_of(path)
        os.makedirs(os.path.dirname(place), exist_ok=True)
        return place

    def make(self, path: str, anew: bool, appends: bool) -> str | None:
        """Return a scratch file for the script to write instead of a preexisting file, making it if needed.

        It starts as a copy. It starts empty if the write discards the old contents (`anew`), or if it only
        appends to a file that is too large to copy. For any other write to so large a file, the result is
        None.
        """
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
        original_mode = stat.S_IMODE(os.lstat(path).st_mode)
        os.chmod(place, original_mode | stat.S_IWUSR)
        return place

    def clear(self, path: str) -> str:
        """Remove any scratch file that has taken the writes to `path`, and return the path for a new one."""
        place = self.make_room_for(path)
        if os.path.isdir(place) and not os.path.islink(place):
            shutil.rmtree(place)
        else:
            Path(place).unlink(missing_ok=True)
        return place
