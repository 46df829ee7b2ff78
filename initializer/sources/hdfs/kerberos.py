"""SPNEGO tokens from a keytab, with tickets held in memory."""

import base64
import os
import threading

from initializer.core.errors import BadConfig, Denied, Transient

# MIT Kerberos's KRB5_KDC_UNREACH, as the unsigned number that GSSAPI reports.
_KDC_UNREACHABLE = -1765328228 % 2**32
_SPNEGO = "1.3.6.1.5.5.2"


class Kerberos:
    def __init__(self, principal: str, keytab: str | None) -> None:
        try:
            import gssapi
        except ImportError:
            raise BadConfig(
                "KERBEROS_PRINCIPAL is set, but Kerberos support is not installed",
                "run `pip install 'storage-initializer[kerberos]'`, which needs gcc and libkrb5-dev.",
            ) from None
        if not keytab:
            raise BadConfig(
                "KERBEROS_PRINCIPAL is set without KERBEROS_KEYTAB", "add the keytab to the secret."
            )
        self._gssapi = gssapi
        self._principal = principal
        # With a client keytab, the library gets a new ticket whenever the last one runs out.
        self._store = {"client_keytab": keytab, "ccache": f"MEMORY:{os.urandom(8).hex()}"}
        self._lock = threading.Lock()

    def header(self, host: str) -> dict[str, str]:
        """Good for one request: the server rejects a replay."""
        gssapi = self._gssapi
        try:
            with self._lock:
                client = gssapi.Name(self._principal, gssapi.NameType.kerberos_principal)
                credentials = gssapi.Credentials(name=client, usage="initiate", store=self._store)
                service = gssapi.Name(f"HTTP@{host}", gssapi.NameType.hostbased_service)
                mechanism = gssapi.OID.from_int_seq(_SPNEGO)
                context = gssapi.SecurityContext(
                    name=service, creds=credentials, mech=mechanism, usage="initiate"
                )
                token = context.step()
        except gssapi.exceptions.GSSError as error:
            reason = "; ".join(error.get_all_statuses(error.min_code or error.maj_code, not error.min_code))
            cause = f"Kerberos gave {self._principal} no ticket for HTTP/{host} ({reason})"
            if error.min_code == _KDC_UNREACHABLE:
                raise Transient(cause, "check that the KDC in krb5.conf is running and reachable.") from None
            raise Denied(
                cause, "check KERBEROS_PRINCIPAL, KERBEROS_KEYTAB and /etc/krb5.conf (or KRB5_CONFIG)."
            ) from None
        return {"Authorization": f"Negotiate {base64.b64encode(token).decode()}"}
