"""Writes the function `tuned`, which goes around a call and gives it the answer: `tuned(DataLoader)(...)`.

`apply` and the snippet use it where writing keywords into the call would not do. It has only the parts that
the call needs:

- If the call may build other loaders, `tuned` compares each loader with those that were checked. It compares
  only the dataset's class if that tells them apart, and otherwise the whole makeup.
- If the call may be given a worker_init_fn, `tuned` calls that function after the answer's.
- If keywords do not get from the call to its DataLoader, `tuned` patches DataLoader while the call runs. Such
  a call may build any number of loaders, so their makeups are compared too.
"""

import re
import textwrap

from loadertune.answer.keywords import Answer, literal
from loadertune.answer.set_up import CHAIN, INDENT, WIDTH
from loadertune.errors import LoadertuneError
from loadertune.remedies.code import Code, printed_code
from loadertune.results import CallSite
from loadertune.units import listed

_MAKEUP = printed_code(__package__, "printed_makeup")
_BUILDING = printed_code(__package__, "printed_building")
_NOTICE = printed_code(__package__, "printed_notice")
_DOTTED_NAME = re.compile(r"[\w.]{1,60}", re.ASCII)

_AROUND_A_CONSTRUCTOR = '''\
def {tuned}(make_loader):
    """Adds {loader_kwargs} to the arguments that a call has."""
{comment}

    def build(dataset, *args, **kwargs):
{steps}
        return make_loader(dataset, *args, **kwargs)

    return build'''

_AROUND_A_SHARED_CONSTRUCTOR = '''\
def {tuned}(make_loader):
    """Gives {loader_kwargs} only to loaders like the checked ones."""
{preamble}
    def build(dataset, *args, **kwargs):
{body}
        return make_loader(dataset, *args, **kwargs)

    return build'''

_AROUND_ANY_FUNCTION = '''\
def {tuned}(function):
    """Gives {loader_kwargs} only to loaders like the checked ones."""
{preamble}
    def adjust(kwargs):
        dataset = kwargs["dataset"]
{body}

    return building_with(function, adjust)'''

_TEST_OF_THE_CLASS = """\
inner = dataset
while type(inner).__name__ == "Subset":
    inner = inner.dataset
if type(inner).__name__ in checked:
{steps}"""

_TEST_OF_THE_OUTERMOST_CLASS = """\
if type(dataset).__name__ in checked:
{steps}"""

_TEST_OF_THE_MAKEUP = """\
if makeup_of(dataset, kwargs.get("collate_fn")) in checked:
{steps}
else:
    say_once(
        f"{{__name__}}.{tuned}: a loader of "
        f"{{type(dataset).__name__}} keeps its own settings, since "
        "it is not like the checked ones. If you have changed it, "
        "tune again with `loadertune run`, or remove this wrapper."
    )"""


def sites_of(answer: Answer) -> list[CallSite]:
    """Returns the records of the call in the user's source that was tuned, one for each loader it built."""
    return [workload.site for workload in answer.workloads if workload.site]


def may_build_others(answer: Answer) -> bool:
    """Returns True if the tuned call may also build loaders that were not checked, as a helper may."""
    if goes_by_class(answer):
        return bool(_unchecked_classes_of(answer))
    return any(site.builds_others for site in sites_of(answer))


def goes_by_class(answer: Answer) -> bool:
    """Returns True if the class of a dataset, inside any Subsets, shows whether its loader was checked."""
    sites = sites_of(answer)
    return bool(sites) and all(site.possible_classes for site in sites)


def checked_classes_of(answer: Answer) -> list[str]:
    """Returns the name of the class of each dataset that was checked, inside any Subsets."""
    return _as_class_names({site.dataset_class for site in sites_of(answer)})


def _unchecked_classes_of(answer: Answer) -> list[str]:
    """Returns the other classes that the source shows for the call's dataset."""
    possible: set[str] = set()
    for site in sites_of(answer):
        possible.update(site.possible_classes)
    return _as_class_names(possible.difference(checked_classes_of(answer)))


def reason_for(answer: Answer) -> str:
    """Returns one sentence on why the call cannot simply be given the answer's keywords."""
    if not may_build_others(answer):
        if may_lose_their_init(answer) and _keywords_get_through(answer):
            return "The call may be given another worker_init_fn, which must still run."
        return "The call's own arguments cannot carry these settings to its DataLoader."
    if goes_by_class(answer):
        others = _unchecked_classes_of(answer)
        if len(others) > 1:
            return f"The dataset may also be of the classes {listed(others)}, which were not checked."
        article = "an" if others[0][0] in "AEIOU" else "a"
        return f"The dataset may also be {article} {others[0]}, which was not checked."
    for site in sites_of(answer):
        if _DOTTED_NAME.fullmatch(site.depends_on):  # The text may come from a stranger's result file.
            return f"Depending on `{site.depends_on}`, the call may also load data that was not checked."
    return "The source does not show all that the call may load, and other data was not checked."


def may_lose_their_init(answer: Answer) -> bool:
    """Returns True if the tuned worker_init_fn could replace a user's one that the tuning did not see."""
    if answer.init_worker is None:
        return False
    return any(site.init_varies for site in sites_of(answer))


def is_needed_to_paste(answer: Answer) -> bool:
    """Returns True if pasting `**loader_kwargs` into the user's DataLoader call is not safe.

    The snippet then defines a function to wrap the call in, as `tuned(DataLoader)(...)`. That skips loaders
    which were not checked, and keeps the user's own worker_init_fn. An earlier answer's wrapper would
    override keywords that are pasted into the call.
    """
    was_wrapped = any(site.was_wrapped for site in sites_of(answer))
    return may_build_others(answer) or may_lose_their_init(answer) or was_wrapped


def helpers_of(answer: Answer, chains: bool) -> list[Code]:
    """Returns the helper functions that the generated wrapper in `tuned(DataLoader)(...)` calls.

    `chains` is True if the wrapper must run the user's own worker_init_fn after the tuned one.
    """
    helpers = []
    if checks_each_loader(answer) and _compares_makeups(answer):
        helpers += [_MAKEUP, _NOTICE]
    if chains:
        helpers.append(CHAIN)
    if not _keywords_get_through(answer):
        helpers.append(_BUILDING)
    return helpers


def keywords_of(answer: Answer) -> dict[str, str]:
    """Returns the entries of `loader_kwargs` for `tuned(DataLoader)(...)`, with values as Python source.

    The user's call keeps its own arguments, so even a keyword whose value is torch's default must be there to
    override them.
    """
    entries = {name: literal(value) for name, value in answer.keywords.items()}
    if answer.init_worker:
        entries["worker_init_fn"] = answer.init_worker
    return entries


def definition_of(answer: Answer, chains: bool) -> str:
    """Returns the source of `tuned`, which applies the tuned settings as `tuned(DataLoader)(...)`.

    If the call may build other loaders, `tuned` changes only those that are like the checked ones. With
    `chains`, the call's own worker_init_fn runs after the tuned one.
    """
    names = answer.names
    steps = _steps_of(answer, chains)
    comment = textwrap.fill(
        reason_for(answer), WIDTH - len(INDENT), initial_indent="# ", subsequent_indent="# "
    )
    if not checks_each_loader(answer):
        return _AROUND_A_CONSTRUCTOR.format(
            tuned=names.tuned,
            loader_kwargs=names.loader_kwargs,
            comment=textwrap.indent(comment, INDENT),
            steps=textwrap.indent(steps, 2 * INDENT),
        )

    if _compares_makeups(answer):
        test = _TEST_OF_THE_MAKEUP
        items = [_as_a_set(makeup) for makeup in _makeups_of(answer)]
    elif goes_by_class(answer) and _keywords_get_through(answer):
        test = _TEST_OF_THE_CLASS
        items = [literal(name) for name in checked_classes_of(answer)]
    else:
        test = _TEST_OF_THE_OUTERMOST_CLASS
        items = [literal(name) for name in _outermost_classes_of(answer)]
    preamble = f"{comment}\n{_assignment_of_checked(items)}\n"
    body = test.format(tuned=names.tuned, steps=textwrap.indent(steps, INDENT))
    template = _AROUND_ANY_FUNCTION
    if _keywords_get_through(answer):
        template = _AROUND_A_SHARED_CONSTRUCTOR
    return template.format(
        tuned=names.tuned,
        loader_kwargs=names.loader_kwargs,
        preamble=textwrap.indent(preamble, INDENT),
        body=textwrap.indent(body, 2 * INDENT),
    )


def _steps_of(answer: Answer, chains: bool) -> str:
    """Returns the generated statements that put the tuned settings into one loader's arguments.

    With `chains`, they keep the call's own worker_init_fn, to run after the tuned one.
    """
    steps = []
    if chains:
        steps.append('own_init = kwargs.get("worker_init_fn")')
    steps.append(f"kwargs.update({answer.names.loader_kwargs})")
    if chains:
        steps.append(f'kwargs["worker_init_fn"] = chained({answer.init_worker}, own_init)')
    if answer.wrap_dataset:
        target = "dataset" if _keywords_get_through(answer) else 'kwargs["dataset"]'
        steps.append(f"{target} = {answer.wrap_dataset}(dataset)")
    return "\n".join(steps)


def checks_each_loader(answer: Answer) -> bool:
    """Returns True if the generated wrapper may meet loaders that were not checked, and must skip them."""
    return may_build_others(answer) or not _keywords_get_through(answer)


def _keywords_get_through(answer: Answer) -> bool:
    """Returns True if the user's call passes the dataset and the tuned keywords to DataLoader unchanged.

    A wrapper can then just edit the call's arguments. Otherwise it must patch DataLoader during the call.
    """
    needed = {*keywords_of(answer), "dataset"}
    if _knows_makeups(answer):
        needed.add("collate_fn")
    return all(site.takes_keywords and needed.issubset(site.takes) for site in sites_of(answer))


def _compares_makeups(answer: Answer) -> bool:
    """Returns True if a wrapper that skips unchecked loaders must look at more than the dataset's class.

    A wrapper that patches DataLoader always must, since the source does not show what is built inside it.
    """
    if goes_by_class(answer) and _keywords_get_through(answer):
        return False
    return _knows_makeups(answer)


def _knows_makeups(answer: Answer) -> bool:
    """Returns True if the result names the classes, functions and switches that made the checked samples.

    A result of an earlier release has only the class of each dataset.
    """
    return all(site.checked for site in sites_of(answer))


def _makeups_of(answer: Answer) -> list[tuple[str, ...]]:
    """Returns, for each kind of checked loader, the names of the classes, functions and switches in it."""
    makeups: list[tuple[str, ...]] = []
    for site in sites_of(answer):
        if site.checked:
            makeups += site.checked.makeups
    return list(dict.fromkeys(makeups))


def _outermost_classes_of(answer: Answer) -> list[str]:
    """Returns the name of the outermost class of each dataset that was checked."""
    return _as_class_names({site.dataset.partition("/")[0] for site in sites_of(answer)})


def _as_class_names(names: set[str]) -> list[str]:
    """Returns the names in order. Raises unless each is safe to print as code, as a stranger's may not be."""
    if not all(name.isidentifier() for name in names):
        raise LoadertuneError("This result is damaged: it names no dataset's class. Tune again.")
    return sorted(names)


def _as_a_set(names: tuple[str, ...]) -> str:
    """Returns the source of a set of these names.

    Unusual ones are escaped, since they may come from a stranger's result file.
    """
    if not names:
        return "set()"
    texts = []
    for name in names:
        if re.fullmatch(r"[\w<>=]+", name, re.ASCII):
            texts.append(literal(name))
        else:
            texts.append(ascii(name))
    # The set is an item of a list inside a function, so it is indented twice and has a comma after it.
    return _bracketed("{", texts, "}", room=WIDTH - 2 * len(INDENT) - len(","))


def _assignment_of_checked(items: list[str]) -> str:
    """Returns the source of `checked = [...]`, with which the generated wrapper compares each loader."""
    return _bracketed("checked = [", items, "]", room=WIDTH - len(INDENT))


def _bracketed(opening: str, items: list[str], closing: str, room: int) -> str:
    """Returns the items between brackets: on one line if it has the room, and else each on its own line."""
    one_line = opening + ", ".join(items) + closing
    if len(one_line) <= room and "\n" not in one_line:
        return one_line
    lines = [textwrap.indent(f"{item},", INDENT) for item in items]
    return "\n".join([opening, *lines, closing])
