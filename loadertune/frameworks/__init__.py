"""Lists the libraries that make, wrap or subclass a DataLoader, and finds the one that an object is from.

None of those libraries is imported unless the user's code has imported it.
"""

from loadertune.frameworks.accelerate import Accelerate
from loadertune.frameworks.base import Framework
from loadertune.frameworks.datasets import DatasetDict
from loadertune.frameworks.lightning import Lightning
from loadertune.frameworks.torchdata import StatefulLoader
from loadertune.frameworks.transformers import Trainer
from loadertune.frameworks.webdataset import WebLoader

# If several frameworks recognise an object, it belongs to the first.
FRAMEWORKS: tuple[Framework, ...] = (
    Trainer(),
    Lightning(),
    DatasetDict(),
    WebLoader(),
    Accelerate(),
    StatefulLoader(),
)
PLAIN = Framework()


def owner_of(thing: object) -> Framework | None:
    """Returns the framework that this object belongs to, if there is one."""
    for framework in FRAMEWORKS:
        if framework.owns(thing):
            return framework
    return None


def named(name: str | None) -> Framework:
    """Returns the framework of this name, or else plain PyTorch."""
    for framework in FRAMEWORKS:
        if framework.name == name:
            return framework
    return PLAIN


def of_package(package: str) -> Framework:
    """Returns the framework whose code is in this top-level package, or else plain PyTorch."""
    for framework in FRAMEWORKS:
        if package in framework.packages:
            return framework
    return PLAIN


def training_packages() -> list[str]:
    """Returns the top-level packages whose import suggests that a Python file trains a model."""
    packages = ["torch"]
    for framework in FRAMEWORKS:
        packages.extend(framework.packages)
    return packages
