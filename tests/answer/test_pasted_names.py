"""A result's keywords still call the user's worker_init_fn, whatever its name."""

import sys
import types

import pytest
from helpers import linux_only
from own_worker_init import calling, own_function, result_with

from loadertune import Result
from loadertune.results import Settings

pytestmark = linux_only


@pytest.mark.parametrize("name", ["init_worker", "wrap_dataset", "loader_kwargs"])
def test_a_results_kwargs_and_wrapper_work_whatever_the_name(name, monkeypatch, capsys):
    module = types.ModuleType("own_code")
    exec(own_function(name), vars(module))
    monkeypatch.setitem(sys.modules, "own_code", module)
    monkeypatch.setattr("threadpoolctl.threadpool_limits", lambda count: None)
    settings = Settings(1, "fork", remedies=("one-thread", "threads-4"))
    result = Result(**vars(result_with(settings, calling(f"own_code:{name}"))))
    result.kwargs["worker_init_fn"](0)
    assert capsys.readouterr().out == "mine ran\n"
    assert type(result.wrap_dataset([7])).__name__ == "Threaded"
