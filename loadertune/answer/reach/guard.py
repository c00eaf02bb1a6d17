"""Writes the function `tuned`, which goes around a call and gives the answer only to a checked loader.

`apply` and the snippet use it where keywords in the call would not do: the call may build other loaders too,
or may be given another worker_init_fn, or does not pass keywords on to its DataLoader.
"""

import re
import textwrap

from loadertune.answer.keywords import Answer, literal
from loadertune.answer.set_up import CHAIN, INDENT, WIDTH
from loadertune.errors import LoadertuneError
from loadertune.remedies.code import Code, printed_code
from loadertune.results import CallSite

_MAKEUP = printed_code(__package__, "printed_makeup")
_BUILDING = printed_code(__package__, "printed_building")

_AROUND_A_CONSTRUCTOR = '''\
def {tuned}(make_loader):
    """Gives {loader_kwargs} only to loaders like the checked ones."""
{checked}

    def build(dataset, *args, **kwargs):
        if {test}:
{steps}
        return make_loader(dataset, *args, **kwargs)

    return build'''

_AROUND_ANY_FUNCTION = '''\
def {tuned}(function):
    """Gives {loader_kwargs} only to loaders like the checked ones."""
{checked}

    def adjust(kwargs):
        dataset = kwargs["dataset"]
        if {test}:
{steps}

    return building_with(function, adjust)'''


def sites_of(answer: Answer) -> list[CallSite]:
    return [workload.site for workload in answer.workloads if workload.site]


def may_build_others(answer: Answer) -> bool:
    return any(site.builds_others for site in sites_of(answer))


def may_lose_their_init(answer: Answer) -> bool:
    """Returns True if the answer's worker_init_fn could take the place of one that the tuning did not see."""
    return bool(answer.init_worker) and any(site.init_varies for site in sites_of(answer))


def is_needed_to_paste(answer: Answer) -> bool:
    return may_build_others(answer) or may_lose_their_init(answer)


def helpers_of(answer: Answer, chains: bool) -> list[Code]:
    """Returns the code that the answer's `tuned` calls."""
    helpers = []
    if _knows_makeups(answer):
        helpers.append(_MAKEUP)
    if chains:
        helpers.append(CHAIN)
    if not _keywords_get_through(answer):
        helpers.append(_BUILDING)
    return helpers


def keywords_of(answer: Answer) -> dict[str, str]:
    """Returns every keyword that the answer decides, since the call keeps its own arguments."""
    entries = {name: literal(value) for name, value in answer.keywords.items()}
    if answer.init_worker:
        entries["worker_init_fn"] = answer.init_worker
    return entries


def definition_of(answer: Answer, chains: bool) -> str:
    """Returns the source of `tuned`. With `chains`, the call's own worker_init_fn runs after the answer's."""
    names = answer.names
    is_a_constructor = _keywords_get_through(answer)
    steps = [f"kwargs.update({names.loader_kwargs})"]
    if chains:
        steps.insert(0, 'own_init = kwargs.get("worker_init_fn")')
        steps.append(f'kwargs["worker_init_fn"] = chained({answer.init_worker}, own_init)')
    if answer.wrap_dataset:
        target = "dataset" if is_a_constructor else 'kwargs["dataset"]'
        steps.append(f"{target} = {answer.wrap_dataset}(dataset)")

    if _knows_makeups(answer):
        test = 'makeup_of(dataset, kwargs.get("collate_fn")) in checked'
        items = [_as_a_set(makeup) for makeup in _makeups_of(answer)]
    else:
        test = "type(dataset).__name__ in checked"
        items = [literal(name) for name in _classes_of(answer)]
    template = _AROUND_A_CONSTRUCTOR if is_a_constructor else _AROUND_ANY_FUNCTION
    return template.format(
        tuned=names.tuned,
        loader_kwargs=names.loader_kwargs,
        checked=textwrap.indent(_assignment_of_checked(items), INDENT),
        test=test,
        steps=textwrap.indent("\n".join(steps), 3 * INDENT),
    )


def _keywords_get_through(answer: Answer) -> bool:
    needed = {*keywords_of(answer), "dataset"}
    if _knows_makeups(answer):
        needed.add("collate_fn")
    return all(site.takes_keywords and needed <= set(site.takes) for site in sites_of(answer))


def _knows_makeups(answer: Answer) -> bool:
    """Earlier releases saved only the class of each dataset."""
    return all(site.checked for site in sites_of(answer))


def _makeups_of(answer: Answer) -> list[tuple[str, ...]]:
    makeups: list[tuple[str, ...]] = []
    for site in sites_of(answer):
        makeups += site.checked.makeups if site.checked else ()
    return list(dict.fromkeys(makeups))


def _classes_of(answer: Answer) -> list[str]:
    classes = {site.dataset.partition("/")[0] for site in sites_of(answer)}
    if not all(name.isidentifier() for name in classes):
        raise LoadertuneError("This result is damaged: it names no dataset's class. Tune again.")
    return sorted(classes)


def _as_a_set(names: tuple[str, ...]) -> str:
    """The names may come from a stranger's result file, so any unusual one is escaped."""
    texts = []
    for name in names:
        is_plain = re.fullmatch(r"[\w<>=]+", name, re.ASCII)
        texts.append(literal(name) if is_plain else ascii(name))
    if not texts:
        return "set()"
    one_line = f"{{{', '.join(texts)}}}"
    if len(one_line) < WIDTH - 2 * len(INDENT):
        return one_line
    return "\n".join(["{", *(f"{INDENT}{text}," for text in texts), "}"])


def _assignment_of_checked(items: list[str]) -> str:
    one_line = f"checked = [{', '.join(items)}]"
    if len(one_line) <= WIDTH - len(INDENT) and "\n" not in one_line:
        return one_line
    lines = [textwrap.indent(f"{item},", INDENT) for item in items]
    return "\n".join(["checked = [", *lines, "]"])
