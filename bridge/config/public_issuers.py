"""OIDC issuers from which people outside the operator's organization can get a token for its audience."""

from urllib.parse import urlsplit

from bridge.config.snapshot import Oidc

_ENTRA_DOMAINS = (
    "login.microsoftonline.com",
    "login.microsoftonline.us",
    "login.partner.microsoftonline.cn",
    "login.chinacloudapi.cn",
    "login.microsoft.com",
    "login.windows.net",
    "sts.windows.net",
    "sts.chinacloudapi.cn",
    "ciamlogin.com",
)
# Every personal Microsoft account is in the last of these.
_SHARED_ENTRA_TENANTS = ("common", "organizations", "consumers", "9188040d-6c67-4c5b-b112-36a304b66dad")
_BITRISE_DOMAIN = "token.builds.bitrise.io"
_PUBLIC_DOMAINS = (
    *_ENTRA_DOMAINS,
    "login.live.com",
    "accounts.google.com",
    "securetoken.google.com",
    "appleid.apple.com",
    "cognito-identity.amazonaws.com",
    "oauth2.sigstore.dev",
    "actions.githubusercontent.com",
    "gitlab.com",
    "agent.buildkite.com",
    "oidc.circleci.com",
    "api.bitbucket.org",
    "vstoken.dev.azure.com",
    "app.terraform.io",
    "api.pulumi.com",
    "oidc.vercel.com",
    "oidc.deno.com",
    "oidc.codefresh.io",
    "identity.depot.dev",
    "codeberg.org",
    "scalr.io",
    _BITRISE_DOMAIN,
)
# Claims that name an account or its organization. Anyone can satisfy others, such as `ref`.
_IDENTITY_CLAIMS = frozenset(
    {
        *("sub", "email", "hd", "oid", "groups", "roles"),
        *("repository", "repository_id", "repository_owner", "repository_owner_id", "workflow_ref"),
        *("enterprise", "enterprise_id", "actor", "actor_id"),
        *("namespace_id", "namespace_path", "project_id", "project_path", "user_id", "user_login"),
        *("organization_id", "organization_slug", "pipeline_id", "org", "org_id", "owner", "owner_id"),
        *("oidc.circleci.com/org-id", "oidc.circleci.com/project-id", "workspaceUuid", "repositoryUuid"),
        *("terraform_organization_id", "terraform_organization_name", "terraform_workspace_id"),
        *("account_id", "account_name"),
    }
)
# Bitrise's repository claims describe a Git URL that the project's owner chooses.
_BITRISE_IDENTITY_CLAIMS = frozenset({"sub", "app_slug"})
# These identify callers only when the issuer is one organization's Entra tenant.
_TENANT_CLAIMS = frozenset({"tid", "azp", "appid", "scp", "upn", "preferred_username"})


def is_open_to_any_account(oidc: Oidc) -> bool:
    """Whether `oidc.issuer` is public, and no setting limits which of its accounts are accepted."""
    url = urlsplit(oidc.issuer.lower())
    host = (url.hostname or "").rstrip(".")
    if oidc.allowed_subjects is not None or not _is_in_domains(host, _PUBLIC_DOMAINS):
        return False
    claim_names = set(oidc.required_claims or ())
    tenant = url.path.strip("/").partition("/")[0]
    is_private_tenant = _is_in_domains(host, _ENTRA_DOMAINS) and tenant not in ("", *_SHARED_ENTRA_TENANTS)
    # Only a member or an administrator of the tenant can grant a scope of its API.
    if is_private_tenant and (oidc.required_scopes or claim_names & _TENANT_CLAIMS):
        return False
    return claim_names.isdisjoint(_BITRISE_IDENTITY_CLAIMS if host == _BITRISE_DOMAIN else _IDENTITY_CLAIMS)


def _is_in_domains(host: str, domains: tuple[str, ...]) -> bool:
    return any(f".{host}".endswith(f".{domain}") for domain in domains)
