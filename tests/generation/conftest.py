from tests.evaluation.conftest import trained  # noqa: F401
