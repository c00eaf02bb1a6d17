"""A pasted snippet, in real workers."""

from helpers import run_pasted, workload_with

from loadertune.answer.snippet import snippet_for
from loadertune.results import Settings


def test_remedies_compose_run_under_spawn_and_call_the_users_function(tmp_path):
    workload = workload_with(worker_init="hazards:reseed")
    snippet = snippet_for(
        Settings(2, "spawn", remedies=("by-value", "one-thread", "private-descriptors")), workload
    )
    assert "loadertune" not in snippet
    assert snippet.count("def init_worker") == 1
    body = "import hazards\nloader = torch.utils.data.DataLoader(hazards.OwnRng(), 32, **loader_kwargs)\n"
    body += "print(len({x for _, batch in loader for x in batch.tolist()}))"
    assert run_pasted(snippet, body, tmp_path) == "512"
