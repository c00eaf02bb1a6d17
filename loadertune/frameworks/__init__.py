"""Libraries that make, wrap or subclass a DataLoader. None is imported unless the user's code did."""

from loadertune.frameworks.base import Framework
from loadertune.model.registry import instances

FRAMEWORKS: tuple[Framework, ...] = instances(  # the first that owns an object gets it
    __name__,
    "transformers:Trainer",
    "lightning:Lightning",
    "datasets:DatasetDict",
    "webdataset:WebLoader",
    "accelerate:Accelerate",
    "torchdata:StatefulLoader",
)
PLAIN = Framework()


def owner_of(thing: object) -> Framework | None:
    return next((framework for framework in FRAMEWORKS if framework.owns(thing)), None)


def named(name: str | None) -> Framework:
    return next((framework for framework in FRAMEWORKS if framework.name == name), PLAIN)


def of_package(package: str) -> Framework:
    return next((framework for framework in FRAMEWORKS if package in framework.packages), PLAIN)
