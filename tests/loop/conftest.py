from tests.state.conftest import _no_waiting_for_the_disk  # noqa: F401
