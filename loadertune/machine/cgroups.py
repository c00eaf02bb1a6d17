"""CPU and memory limits of this process's control groups, v1 and v2. Absent off Linux."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_UNLIMITED = 1 << 60


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    text = _text(path).strip()
    return int(text) if text.isdigit() and int(text) < _UNLIMITED else None


class Cgroups:
    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._cpu = list(self._folders("cpu"))
        self._memory = [f for f in self._folders("memory") if self._memory_limit(f) is not None]

    def _folders(self, controller: str) -> Iterator[Path]:
        """Our group and its ancestors, since any of them may hold the limit."""
        groups = [line.split(":", 2) for line in _text(self._root / "proc/self/cgroup").splitlines()]
        for line in _text(self._root / "proc/self/mountinfo").splitlines():
            mount, _, filesystem = (part.split() for part in line.partition(" - "))
            if filesystem[:1] == ["cgroup2"]:
                paths = [path for _, names, path in groups if not names]
            elif filesystem[:1] == ["cgroup"] and controller in filesystem[-1].split(","):
                paths = [path for _, names, path in groups if controller in names.split(",")]
            else:
                continue
            for path in map(PurePosixPath, paths):
                inside = path.relative_to(mount[3]) if path.is_relative_to(mount[3]) else PurePosixPath()
                for folder in (inside, *inside.parents):
                    yield self._root / mount[4].lstrip("/") / folder

    def cpus(self) -> float | None:
        shares = []
        for folder in self._cpu:
            words = _text(folder / "cpu.max").split() or [
                _text(folder / name).strip() for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
            ]
            if len(words) == 2 and all(word.isdigit() for word in words):
                shares.append(int(words[0]) / int(words[1]))
        return min(shares, default=None)

    @staticmethod
    def _memory_limit(folder: Path) -> int | None:
        limits = (_number(folder / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes"))
        return min((limit for limit in limits if limit is not None), default=None)

    def memory(self) -> tuple[int, int] | None:
        """The limit and the free bytes of the tightest group. Cached files count as free."""
        found = []
        for folder in self._memory:
            limit = self._memory_limit(folder) or 0
            used = _number(folder / "memory.current") or _number(folder / "memory.usage_in_bytes") or 0
            stat = dict(line.split()[:2] for line in _text(folder / "memory.stat").splitlines())
            cache = sum(int(stat.get(f"total_{k}", stat.get(k, 0))) for k in ("inactive_file", "active_file"))
            found.append((limit, max(0, limit - max(0, used - cache))))
        return min(found, key=lambda pair: pair[1], default=None)
