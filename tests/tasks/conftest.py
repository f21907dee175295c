from tests.support.core_environment import bridge, environment, new_environment  # noqa: F401
