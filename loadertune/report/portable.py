"""One snippet that picks its settings by platform."""

import textwrap

from loadertune.model import snippet
from loadertune.model.result import Result
from loadertune.model.settings import Settings
from loadertune.report.words import platform_name

PLATFORMS = ("linux", "darwin", "win32")


def portable_snippet(chosen: dict[str, tuple[Settings, Result]]) -> str:
    """`chosen` holds, for each of PLATFORMS that was measured, its settings and the result behind them."""
    branches = []
    for platform in (platform for platform in PLATFORMS if platform in chosen):
        settings, result = chosen[platform]
        codes = snippet.codes_for(settings, result.workload)
        # Each platform's imports and set-up stay in its branch: another may lack the package.
        blocks = [
            snippet.import_block(codes),
            *(code.top_level for code in codes),
            snippet.init_function(codes, result.workload, "init_worker"),
            snippet.assign(settings, result.workload, "init_worker"),
        ]
        body = "\n\n".join(filter(None, blocks))
        note = (
            f"  # emulated on {platform_name(result.machine.platform)}"
            if result.machine.like and result.machine.platform in PLATFORMS
            else ""
        )
        branches.append(f'if sys.platform == "{platform}":{note}\n{textwrap.indent(body, snippet.INDENT)}\n')
    workloads = [result.workload for _, result in chosen.values()]
    fallback = snippet.assign(_fallback(chosen), workloads[0], "")
    otherwise = f"else:  # not measured\n{textwrap.indent(fallback, snippet.INDENT)}\n"
    comment = snippet.instructions([settings for settings, _ in chosen.values()], workloads[0])
    return f"import sys\n\n{comment}\n{'el'.join(branches)}{otherwise}"


def _fallback(chosen: dict[str, tuple[Settings, Result]]) -> Settings:
    """No workers, unless this dataset needs them: then spawned ones, which every platform has."""
    for settings, result in chosen.values():
        if any(finding.rules_out(Settings()) for finding in result.findings):
            return settings.but(multiprocessing_context="spawn", remedies=(), pin_memory=False)
    return Settings()
