from tests.support.core_environment import bridge, environment, new_environment  # noqa: F401
from tests.support.installation import receiver, run_command  # noqa: F401
