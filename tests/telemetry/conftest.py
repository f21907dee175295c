from tests.support.installation import receiver, run_command  # noqa: F401
