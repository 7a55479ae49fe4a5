"""How to install the clouds' SDKs, for the errors that say one is missing."""

# These repeat the extras in pyproject.toml. The advice cannot name an extra, because the package
# called queue-runtime on PyPI is not this project.
_REQUIREMENTS = {
    "aws": ["boto3>=1.35"],
    "azure": [
        "azure-servicebus>=7.15",
        "azure-identity>=1.17",
        "azure-keyvault-secrets>=4.8",
    ],
}


def install_command(extra: str) -> str:
    """Double quotes work in sh, PowerShell and cmd alike."""
    return "pip install " + " ".join(f'"{requirement}"' for requirement in _REQUIREMENTS[extra])
