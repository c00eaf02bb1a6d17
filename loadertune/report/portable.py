"""One snippet that picks its settings by platform."""

import textwrap

from loadertune import snippet
from loadertune.remedies import wraps
from loadertune.report.wording import platform_name
from loadertune.results import Result, Settings

ByPlatform = dict[str, tuple[Settings, Result]]
_UNWRAPPED = "\ndef wrap_dataset(dataset):  # unless a platform below has its own\n    return dataset\n\n\n"
PLATFORMS = ("linux", "darwin", "win32")


def portable_snippet(chosen: ByPlatform) -> str:
    """`chosen` holds, for each of PLATFORMS that was measured, its settings and the result behind them."""
    branches = []
    for platform in (platform for platform in PLATFORMS if platform in chosen):
        settings, result = chosen[platform]
        workload = result.workload
        # Each platform's imports and set-up stay in its branch: another may lack the package.
        blocks = *snippet.set_up_blocks(settings, workload), snippet.assign(settings, workload)
        body = "\n\n".join(blocks)
        is_emulated = result.machine.like and result.machine.platform in PLATFORMS
        note = f"  # emulated on {platform_name(result.machine.platform)}" if is_emulated else ""
        branches.append(f'if sys.platform == "{platform}":{note}\n{textwrap.indent(body, snippet.INDENT)}\n')
    first = next(iter(chosen.values()))[1].workload
    fallback = snippet.assign(_fallback(chosen), first)
    otherwise = f"else:  # not measured\n{textwrap.indent(fallback, snippet.INDENT)}\n"
    comment = snippet.instructions([settings for settings, _ in chosen.values()], first)
    unwrapped = _UNWRAPPED * any(wraps(settings) for settings, _ in chosen.values())
    return f"import sys\n\n{unwrapped}{comment}\n{'el'.join(branches)}{otherwise}"


def _fallback(chosen: ByPlatform) -> Settings:
    """No workers, unless this dataset needs them: then spawned ones, which every platform has."""
    for settings, result in chosen.values():
        if any(finding.rules_out(Settings()) for finding in result.findings):
            return settings.but(multiprocessing_context="spawn", remedies=(), pin_memory=False)
    return Settings()
