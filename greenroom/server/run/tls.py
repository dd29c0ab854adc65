"""TLS, from the command's flags."""

import ssl
from argparse import Namespace
from typing import NoReturn

from greenroom_actors.core.errors import ConfigError


def tls_context(options: Namespace) -> ssl.SSLContext | None:
    """Raises ConfigError."""
    certificate, key, authorities = options.ssl_certfile, options.ssl_keyfile, options.ssl_ca_certs
    if certificate is None:
        if key is not None or authorities is not None:
            raise ConfigError("--ssl-keyfile and --ssl-ca-certs need --ssl-certfile.")
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    files = f"--ssl-certfile {certificate!r} with its key, in {key or certificate!r}"
    try:
        context.load_cert_chain(certificate, key, _refuse_password)
        if authorities is not None:
            files = f"--ssl-ca-certs {authorities!r}"
            context.load_verify_locations(authorities)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        raise ConfigError(f"Cannot use {files}: {error.strerror}. Give PEM files.") from None
    return context


def _refuse_password() -> NoReturn:
    raise ConfigError("The TLS key is encrypted. Give --ssl-keyfile one that has no password.")
