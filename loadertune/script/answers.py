"""A script's result as `apply` and `exec` need it: one answer for each call, and one module of code."""

from dataclasses import dataclass

from loadertune import snippet
from loadertune.errors import LoadertuneError
from loadertune.model.code import Code, printed_code
from loadertune.results import KEYWORDS, CallSite, Result, Settings, Workload

Value = int | bool | str | None
CHAIN = printed_code("loadertune.script", "printed_chain")
NEED_WORKERS = {"multiprocessing_context": None, "persistent_workers": False, "prefetch_factor": None}


@dataclass(frozen=True)
class Answer:
    site: CallSite
    prefix: str  # of its names in the module
    loaders: tuple[Result, ...]  # that the call builds

    @property
    def settings(self) -> Settings:
        return self.loaders[0].recommendation.settings

    @property
    def is_a_change(self) -> bool:
        return any(loader.baseline.settings != self.settings for loader in self.loaders)

    @property
    def workload(self) -> Workload:
        """Less its worker_init_fn, which is taken from the code and never from the result file."""
        workload = self.loaders[0].workload
        lightning = None if workload.has_worker_init else workload.lightning
        return workload.but(worker_init=None, lightning=lightning)

    @property
    def codes(self) -> list[Code]:
        return snippet.codes_of(self.settings, self.workload)

    @property
    def init_worker(self) -> str | None:
        return f"{self.prefix}init_worker" if any(code.in_worker for code in self.codes) else None

    @property
    def wrap_dataset(self) -> str | None:
        return f"{self.prefix}wrap_dataset" if any(code.wrapping for code in self.codes) else None

    @property
    def keywords(self) -> dict[str, Value]:
        """Every one that the tuning decided, as torch takes it."""
        first, values = self.loaders[0], keywords_of(self.settings)
        if not first.machine.accelerator:
            del values["pin_memory"]
        if all(loader.baseline.settings.in_order == self.settings.in_order for loader in self.loaders):
            del values["in_order"]  # older releases of torch have none
        if first.workload.workers_persist and self.settings.num_workers:
            del values["persistent_workers"]
        if not self.settings.num_workers and any(loader.workload.own_timeout for loader in self.loaders):
            values["timeout"] = 0
        taken = first.workload.trainer_keywords
        return {name: value for name, value in values.items() if not taken or name in taken}


def keywords_of(settings: Settings) -> dict[str, Value]:
    values = {keyword.name: getattr(settings, keyword.name) for keyword in KEYWORDS}
    return values if settings.num_workers else values | NEED_WORKERS


def answers_of(result: Result) -> list[Answer]:
    """The training loader's comes first."""
    loaders = result, *result.other_loaders
    names = "loader_kwargs", *snippet.variables_of(result)
    answers: dict[CallSite, Answer] = {}
    for name, loader in zip(names, loaders, strict=True):
        if (site := loader.workload.site) is None:
            raise LoadertuneError(
                "This result is for a dataset, not a script, so it does not say where the loader is built."
                " Paste what `loadertune show` prints, or tune the script:\n"
                "  loadertune run --output result.json train.py"
            )
        on_its_line = tuple(other for other in loaders if other.workload.site == site)
        prefix = name.removesuffix("loader_kwargs") if name else f"other{len(answers)}_"
        answers.setdefault(site, Answer(site, prefix, on_its_line))
    return list(answers.values())


def module_of(answers: list[Answer], helpers: list[Code]) -> str:
    """The remedies' code, as the text of a module."""
    codes = {answer.prefix: answer.codes for answer in answers if answer.is_a_change}
    return snippet.module_for(codes, [part for code in helpers for part in (*code.needs, code)])
