import pytest

pytest.register_assert_rewrite(
    *(f"tests.model.{name}" for name in ("comparison", "machine", "model", "referee", "rules"))
)
