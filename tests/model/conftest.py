import pytest

pytest.register_assert_rewrite("tests.model.alarms", "tests.model.comparison", "tests.model.machine")
