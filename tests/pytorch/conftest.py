import pytest


@pytest.fixture(autouse=True)
def _fresh_compiler():
    """Dynamo counts recompilations and remembers skips for the whole process, which tests elsewhere share."""
    import torch

    torch.compiler.reset()
    with torch.no_grad(), torch.random.fork_rng():
        torch.manual_seed(0)
        yield
    torch.compiler.reset()


@pytest.fixture
def traces(monkeypatch):
    """A list with an entry for each trace, and so for each new plan. Hot shapes get no plans in the background."""
    from vkinfer.pytorch.program import Program
    from vkinfer.runtime.plans.specialiser import Specialiser

    entries, trace = [], Program.trace
    monkeypatch.setattr(
        Program, "trace", lambda *arguments, **named: entries.append(None) or trace(*arguments, **named)
    )
    monkeypatch.setattr(Specialiser, "is_due", lambda *_: False)
    return entries
