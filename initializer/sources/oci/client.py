"""The client for one repository of an OCI registry. It meets challenges for a token or a password."""

import os
import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from urllib.parse import urlencode

from initializer.core.errors import BadConfig, Denied, InitializerError, NotFound, Transient
from initializer.core.log import log, register_secret
from initializer.core.urls import Url
from initializer.http.client import REDIRECTS, origin_of
from initializer.http.redirects import RedirectCache
from initializer.http.request_body import RequestBody
from initializer.http.response import Response
from initializer.http.tls import NotTls, Tls
from initializer.sources import rest
from initializer.sources.base import Context
from initializer.sources.credentials import is_on
from initializer.sources.oci.credentials import DockerToken, cloud_credential, find_credential
from initializer.sources.oci.image import ImageReference

_PARAMETER = re.compile(r'\b(\w+)\s*=\s*(?:"([^"]*)"|([^\s,]+))')
_INSECURE = "KSERVE_OCI_INSECURE_REGISTRY"


class _TokenResponse(rest.Document):
    token: str = ""
    access_token: str = ""


class RegistryClient:
    def __init__(self, context: Context, reference: ImageReference, *, pushes: bool = False) -> None:
        self._reference = reference
        self._pushes = pushes
        self._credential = find_credential(context.env, reference)
        self._insecure = is_on(_INSECURE, context.env.get(_INSECURE, ""))
        self._context = context
        # A pull secret comes first, and a cloud's token never goes over an unverified connection.
        self._may_use_cloud = self._credential.is_anonymous and not self._insecure
        self._uses_cloud = False
        self._scheme = "https"
        self._has_responded = self._manifest_was_read = False
        self._http = context.http_client(replace(_tls(context), verify=not self._insecure))
        self._redirects = RedirectCache(self._http)
        self._lock = threading.Lock()
        self._authorization: dict[str, str] = {}

    def manifest(self, target: str, media_types: Sequence[str], subject: str) -> Response:
        response = self.call("GET", f"manifests/{target}", subject, {"Accept": ", ".join(media_types)})
        self._manifest_was_read = True
        return response

    def call(
        self,
        method: str,
        address: Url | str,
        subject: str,
        headers: Mapping[str, str] | None = None,
        body: bytes | RequestBody | None = None,
        *,
        allow: Sequence[int] = (),
    ) -> Response:
        """Send a request to a URL, or to a path in the repository. Raise unless it succeeds or is in `allow`.

        The pod's cloud credential is tried last, as public images need none.
        """
        send = partial(self._call, method, address, subject, headers or {}, body, allow)
        used_cloud = self._uses_cloud
        try:
            return send()
        except Denied as denied:
            may_use_cloud = self._may_use_cloud and not used_cloud
            if not (credential := may_use_cloud and cloud_credential(self._context, self._reference.host)):
                raise
            if credential.is_anonymous:
                raise Denied(denied.cause, credential.fix) from None
        self._credential, self._authorization, self._uses_cloud = credential, {}, True
        return send()

    def _call(
        self,
        method: str,
        address: Url | str,
        subject: str,
        headers: Mapping[str, str],
        body: bytes | RequestBody | None,
        allow: Sequence[int],
    ) -> Response:
        if self._insecure and not self._has_responded:
            self._scheme = "http" if self._speaks_plain_http() else "https"
        try:
            response = self._send(
                method, self._url(address) if isinstance(address, str) else address, headers, body
            )
        except NotTls as error:
            if self._insecure:
                raise Transient(f"{self._reference.host} speaks neither plain HTTP nor TLS") from None
            raise BadConfig(error.cause, f"set {_INSECURE}=true to allow plain HTTP.") from None
        self._has_responded |= response.status in (200, 404)
        if response.status not in ((200,) if method == "GET" else (200, 201, 202, *allow)):
            raise (
                self._push_error(response, subject) if method != "GET" else self.error_for(response, subject)
            )
        return response

    def _push_error(self, response: Response, subject: str) -> InitializerError:
        detail = rest.error_message(response)
        if response.status == 404:
            return NotFound(
                f"the registry takes no push to {subject} ({detail or 'HTTP 404'})",
                "create the repository first.",
            )
        fix = "name a Docker config in KSERVE_OCI_DOCKER_CONFIG that holds a credential which may push."
        credential = self._credential if self._uses_cloud else replace(self._credential, fix=fix)
        return credential.error_for(response, f"a push to {subject}", detail)

    def _speaks_plain_http(self) -> bool:
        """Try plain HTTP. To KServe "insecure" means that, but its docs also mean untrusted certificates."""
        try:
            response = self._http.request("GET", f"http://{self._reference.host}/v2/", follow_redirects=False)
        except Transient as error:
            log.debug("%s; trying TLS", error.cause)
            return False
        response.error_text()
        return response.status not in (400, 404, *REDIRECTS)

    def blob(self, digest: str, ranged: Mapping[str, str]) -> Response:
        url = self._url(f"blobs/{digest}")
        return self._redirects.get(url, ranged, partial(self._send, "GET", url, ranged))

    def error_for(self, response: Response, subject: str) -> InitializerError:
        """Return the error for a response from the registry, or from a link that it redirected to."""
        if origin_of(response.address) != origin_of(self._url("")):
            return rest.link_error(response, subject)
        detail = rest.error_message(response)
        if response.status == 404:
            return NotFound(
                f"the registry has no {subject} ({detail or 'HTTP 404'})",
                "check the repository and the tag, and that the push has finished.",
            )
        credential = self._credential
        if self._manifest_was_read and "/blobs/" in str(response.address):
            credential = replace(
                credential, fix="the manifest was readable, so check the registry's policy for this layer."
            )
        return credential.error_for(response, subject, detail)

    def _url(self, path: str) -> str:
        return f"{self._scheme}://{self._reference.host}/v2/{self._reference.repository}/{path}"

    def _send(
        self, method: str, url: Url | str, headers: Mapping[str, str], body: bytes | RequestBody | None = None
    ) -> Response:
        request = partial(self._http.request, method, url, body=body, follow_redirects=method != "HEAD")
        # A host that the registry names or redirects to neither gets its password nor may ask for it.
        if origin_of(url) != (registry := origin_of(self._url(""))):
            return request(headers)
        used = self._authorization
        response = request({**headers, **used})
        challenge = response.headers.get("www-authenticate")
        if response.status != 401 or not challenge or origin_of(response.address) != registry:
            return response
        response.error_text()
        with self._lock:
            # When a token expires, all threads come here, and the first renews it for the rest.
            if self._authorization is used:
                self._authorization = self._authorization_for(challenge)
        return request({**headers, **self._authorization})

    def _authorization_for(self, challenge: str) -> dict[str, str]:
        """Return the headers that meet a WWW-Authenticate challenge."""
        if self._uses_cloud and self._authorization:  # The cloud's token may have expired too.
            self._credential = cloud_credential(self._context, self._reference.host) or self._credential
        basic = dict(self._credential.headers)
        bearer = re.search(r"(?:^|,)\s*bearer\s(.*)", challenge, re.I)
        if not bearer:
            return basic
        # Reversed, so that a second challenge's realm does not replace this one's.
        found = reversed(_PARAMETER.findall(bearer[1]))
        parameters = {name.lower(): quoted or bare for name, quoted, bare in found}
        token = self._credential.registry_token if isinstance(self._credential, DockerToken) else ""
        return {"Authorization": f"Bearer {token or self._token(parameters, basic)}"}

    def _token(self, parameters: Mapping[str, str], basic: Mapping[str, str]) -> str:
        """Ask the token service that a Bearer challenge names for a token."""
        realm = rest.link(Url(self._url("")), parameters.get("realm", ""))
        refresh = self._credential.identity_token if isinstance(self._credential, DockerToken) else ""
        if self._uses_cloud and origin_of(realm) != origin_of(self._url("")):
            basic = {}  # A cloud's token opens more than this registry, so no other host gets it.
        if origin_of(realm).scheme != "https" and (basic or refresh) and not self._insecure:
            raise Denied(
                f"{self._reference.host} asks for its password over plain HTTP, at {realm}",
                f"give its token service TLS, or set {_INSECURE}=true.",
            )
        scope = f"repository:{self._reference.repository}:pull"
        # One token serves all requests of a push, whichever of them met the challenge.
        query = {"scope": f"{scope},push" if self._pushes else parameters.get("scope") or scope}
        if "service" in parameters:
            query["service"] = parameters["service"]
        if refresh:
            query |= {
                "grant_type": "refresh_token",
                "refresh_token": refresh,
                "client_id": "storage-initializer",
            }
            form = {"Content-Type": "application/x-www-form-urlencoded"}
            body = urlencode(query).encode()
            response = self._http.request("POST", realm, form, body, follow_redirects=False)
        else:
            address = realm.reveal()
            response = self._http.request(
                "GET", Url(f"{address}{'&' if '?' in address else '?'}{urlencode(query)}"), basic
            )
        subject = f"the token service of {self._reference.host}"
        if response.status != 200:
            raise self._credential.error_for(response, subject, rest.error_message(response))
        fix = "check the registry's authentication settings."
        issued = rest.parsed(_TokenResponse, response.json(), f"the response of {subject}", fix)
        if not (token := issued.token or issued.access_token):
            raise BadConfig(f"the response of {subject} holds no token", fix)
        register_secret(token)
        return token


def _tls(context: Context) -> Tls:
    tls = Tls.from_environment(context.env)
    # For images, KServe trusts the mounted bundle even when no ConfigMap is named.
    directory = context.env.get("CA_BUNDLE_VOLUME_MOUNT_POINT")
    if directory and os.path.exists(bundle := os.path.join(directory, "cabundle.crt")):
        return replace(tls, extra_ca_files=tuple(dict.fromkeys((*tls.extra_ca_files, bundle))))
    return tls
