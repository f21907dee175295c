from tests.support.core_environment import new_environment  # noqa: F401
from tests.support.webhook_dispatch import start_dispatcher  # noqa: F401
