import pytest

from hostengine.modules.health import evaluator
from tests.core.bench import Bench


@pytest.fixture
def bench():
    """Four GPUs that report."""
    return Bench().run(1)


@pytest.fixture(autouse=True)
def rules_see_only_their_own_fields(monkeypatch):
    """A rule that read a field without declaring it would not run again when that changes."""
    run_rule = evaluator.run_rule

    def run_on_declared(rule, entity, evidence, node):
        evidence.values = {field: value for field, value in evidence.values.items() if field in rule.fields}
        return run_rule(rule, entity, evidence, node)

    monkeypatch.setattr(evaluator, "run_rule", run_on_declared)
