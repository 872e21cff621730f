"""The credentials that obstore does not find by itself. They come from the providers' own libraries."""

import os
from datetime import timedelta
from pathlib import Path
from typing import Any

from evo.storage.backends.bucket.objects import Refused

_AWS_FILES = ("AWS_PROFILE", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE")
_OBSTORES_OWN = ("GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SKIP_SIGNATURE", "GOOGLE_BEARER_TOKEN")


def credential_options(scheme: str) -> dict[str, Any]:
    """Return the arguments for obstore's client. Raise Refused if the settings give no credentials."""
    if scheme == "s3":
        return _aws_profile()
    return _google_default() if scheme == "gs" else {}


def _aws_profile() -> dict[str, Any]:
    """obstore reads the variables and a machine's role, but not the files in ~/.aws."""
    if not (any(name in os.environ for name in _AWS_FILES) or (Path.home() / ".aws").exists()):
        return {}
    import boto3
    from botocore.exceptions import BotoCoreError
    from obstore.auth.boto3 import Boto3CredentialProvider

    try:
        session = boto3.Session(region_name=os.environ.get("AWS_REGION"))
        # Only boto3 knows when the keys expire, so obstore must ask it for each request.
        options = {"credential_provider": Boto3CredentialProvider(session, ttl=timedelta(0))}
        endpoint = session.client("s3").meta.endpoint_url
    except (BotoCoreError, ValueError) as error:
        raise Refused(f"AWS's settings give no credentials: {error}") from None
    return options if endpoint.endswith(".amazonaws.com") else options | {"endpoint": endpoint}


def _google_default() -> dict[str, Any]:
    """obstore reads only some kinds of Google's default credentials, and no federated identity."""
    if any(name.startswith(_OBSTORES_OWN) for name in os.environ):
        return {}
    import google.auth
    from google.auth.exceptions import GoogleAuthError
    from obstore.auth.google import GoogleCredentialProvider

    try:
        credentials, _ = google.auth.default(scopes=["https://www.googleapis.com/auth/cloud-platform"])
    except GoogleAuthError as error:
        raise Refused(f"Google's settings give no credentials: {error}") from None
    return {"credential_provider": GoogleCredentialProvider(credentials)}
