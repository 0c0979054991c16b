from tests.services.conftest import pytest_pyfunc_call, site  # noqa: F401
