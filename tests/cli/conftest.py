from tests.support.client_fixtures import (  # noqa: F401
    cleanup,
    clock,
    issuer,
    make_client,
    other_stub,
    sdk_agent,
    stub,
    url,
)
from tests.support.core_environment import new_environment  # noqa: F401
from tests.support.installation import receiver, run_command  # noqa: F401
