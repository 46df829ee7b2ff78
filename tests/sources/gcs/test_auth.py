"""Google identities. The command asks for storage.googleapis.com, which the tunnel plays on loopback."""

import json
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import pytest

from tests.support import gcs
from tests.support.command import IMPATIENT, Exit, Result, manifest, run, tree
from tests.support.proxy import ALWAYS, Call, FaultProxy, Matcher, Status
from tests.support.quick import quick
from tests.support.rclone import remote
from tests.support.token_services import EMAIL, FEDERATED_TOKEN, Google, is_token_request
from tests.support.tunnel import Tunnel

MODEL = {"a": b"1", "b": b"2", "c": b"3"}
OAUTH = "https://oauth2.googleapis.com"

Fetch = Callable[..., Result]


@pytest.fixture
def fetch(
    gcs_bucket: gcs.Bucket,
    gcs_front: gcs.Front,
    gcs_proxy: FaultProxy,
    google: Google,
    google_proxy: FaultProxy,
    tunnel: Tunnel,
    dest: Path,
) -> Fetch:
    """Runs the command on a private bucket."""
    gcs_bucket.put(MODEL, "m")
    gcs_front.allows = google.accepts
    tunnel.routes = {gcs.HOST: gcs_proxy.url, "oauth2.googleapis.com": google_proxy.url}
    return lambda env, path="m", form="gs://": run(
        f"{form}{gcs_bucket.name}/{path}", dest, env=tunnel.env() | env
    )


def key_file(folder: Path, info: Mapping[str, object]) -> dict[str, object]:
    (folder / "key.json").write_text(json.dumps(info))
    return {"GOOGLE_APPLICATION_CREDENTIALS": folder / "key.json"}


@pytest.mark.parametrize("kind", ["service-account", "federation", "user", "workload-identity"])
def test_each_identity_reads_with_one_token_that_is_never_shown(
    fetch: Fetch, google: Google, google_proxy: FaultProxy, tmp_path: Path, dest: Path, kind: str
) -> None:
    user = {"client_id": "id", "client_secret": "user-secret", "refresh_token": FEDERATED_TOKEN}
    files = {
        "service-account": google.service_account(OAUTH),
        "federation": google.external_account(OAUTH, tmp_path),
        "user": {"type": "authorized_user"} | user,
    }
    # The metadata service must be reached directly, so here NO_PROXY does not cover it.
    on_gke = {"GCE_METADATA_HOST": google_proxy.address, "NO_PROXY": None}
    env = key_file(tmp_path, files[kind]) if kind in files else on_gke
    if kind == "user":
        (tmp_path / "key.json").rename(tmp_path / "application_default_credentials.json")
        env = {"CLOUDSDK_CONFIG": tmp_path}
    outage = google_proxy.add(Status(503), is_token_request, times=2)

    result = fetch(env | {"STORAGE_LOG_LEVEL": "debug"}).ok()

    assert tree(dest) == MODEL
    assert (outage.hits, len(google.issued)) == (2, 1)
    shown = result.output + str(manifest(dest))
    assert [secret for secret in (*google.issued, FEDERATED_TOKEN, "PRIVATE KEY") if secret in shown] == []


def test_a_token_that_is_revoked_during_the_download_is_replaced(
    fetch: Fetch, google: Google, google_proxy: FaultProxy, gcs_proxy: FaultProxy, dest: Path
) -> None:
    gcs_proxy.add(Call(lambda _: google.valid.clear()), gcs.is_download)
    gcs_proxy.add(Status(401), lambda request: not google.accepts(request), times=ALWAYS)

    fetch({"GCE_METADATA_HOST": google_proxy.address}).ok()

    assert tree(dest) == MODEL
    assert len(google.issued) == 2


def test_a_token_is_renewed_before_it_runs_out(
    fetch: Fetch, google: Google, google_proxy: FaultProxy, gcs_proxy: FaultProxy
) -> None:
    google.lifetime = 1
    gcs_proxy.add(Call(lambda _: time.sleep(0.6)), gcs.is_listing)

    fetch({"GCE_METADATA_HOST": google_proxy.address}).ok()

    first = f"Bearer {google.issued[0]}"
    assert first not in {request.headers["authorization"] for request in gcs_proxy.seen(gcs.is_download)}


@pytest.mark.parametrize("flaw", ["no-role", "no-token", "service-down", "missing-file"])
def test_a_public_bucket_is_read_anonymously_when_the_identity_is_unusable(
    fetch: Fetch, gcs_front: gcs.Front, google_proxy: FaultProxy, dest: Path, flaw: str
) -> None:
    gcs_front.allows = lambda request: "authorization" not in request.headers
    env = {"GCE_METADATA_HOST": google_proxy.address}
    if flaw == "missing-file":
        env["GOOGLE_APPLICATION_CREDENTIALS"] = "/nonexistent/key.json"
    elif flaw != "no-role":
        google_proxy.add(Status(404 if flaw == "no-token" else 503), times=ALWAYS)

    result = fetch(env).ok()

    assert tree(dest) == MODEL
    assert result.output.count("reading anonymously instead") == 1
    # The SDK asks for the account and then for its token, and neither is asked for again.
    assert len(google_proxy.seen()) == {"no-role": 2, "missing-file": 0}.get(flaw, 1)


def test_a_refusal_names_the_identity_and_the_fix(
    fetch: Fetch, gcs_front: gcs.Front, google: Google, tmp_path: Path
) -> None:
    gcs_front.allows = lambda request: False

    fetch({}).fails(Exit.DENIED, "anonymous", "GOOGLE_APPLICATION_CREDENTIALS")
    fetch(key_file(tmp_path, google.service_account(OAUTH))).fails(
        Exit.DENIED, EMAIL, "key.json", "objectViewer"
    )


@pytest.mark.parametrize(
    ("refused", "status", "message", "fix"),
    [
        (gcs.is_listing, 403, "Permission denied on resource.", "grant it storage.objects.list"),
        (gcs.is_download, 403, "Permission denied on resource.", "grant it storage.objects.get"),
        (gcs.is_listing, 403, "Provided scope(s) are not authorized", "access scope"),
        (gcs.is_listing, 403, "Request is prohibited. vpcServiceControlsUniqueIdentifier: 1", "perimeter"),
        (gcs.is_listing, 403, "Caller does not have serviceusage.services.use access.", "billed project"),
        (gcs.is_download, 403, "The billing account for the owning project is disabled", "enable billing"),
        (
            gcs.is_download,
            400,
            "The target object is encrypted by a customer-supplied encryption key.",
            "KMS",
        ),
        (gcs.is_listing, 401, "Invalid Credentials", "current credentials"),
    ],
)
def test_a_refusal_gives_only_the_cause_that_fits(
    gcs_bucket: gcs.Bucket,
    gcs_proxy: FaultProxy,
    google_proxy: FaultProxy,
    tunnel: Tunnel,
    dest: Path,
    refused: Matcher,
    status: int,
    message: str,
    fix: str,
) -> None:
    gcs_bucket.put(MODEL, "m")
    tunnel.routes = {gcs.HOST: gcs_proxy.url}
    body = message.encode() if refused is gcs.is_download else gcs.error_reply(status, message).body
    gcs_proxy.add(Status(status, body=body), refused if refused is gcs.is_download else bool, times=ALWAYS)

    result = quick(gcs_bucket.uri("m"), dest, tunnel.env() | {"GCE_METADATA_HOST": google_proxy.address})

    result.fails(Exit.DENIED, fix, f"{EMAIL} (from the metadata service)" if status > 400 else "")
    assert ("objectViewer" in result.output) == ("grant it storage" in fix)


def test_a_key_that_is_pasted_in_place_of_its_path_is_not_shown(fetch: Fetch, google: Google) -> None:
    pasted = {"GOOGLE_APPLICATION_CREDENTIALS": json.dumps(google.service_account(OAUTH))}

    assert "PRIVATE KEY" not in fetch(pasted).fails(Exit.DENIED, "name of a file").output


def test_broken_credentials_are_named(
    fetch: Fetch, google: Google, google_proxy: FaultProxy, tmp_path: Path
) -> None:
    fetch(key_file(tmp_path, Google().service_account(OAUTH))).fails(Exit.DENIED, "key.json", "invalid_grant")
    damaged = google.service_account(OAUTH) | {"private_key": "canary-not-a-key"}
    assert "canary" not in fetch(key_file(tmp_path, damaged)).fails(Exit.DENIED, "key.json").output
    fetch({"GOOGLE_APPLICATION_CREDENTIALS": tmp_path}).fails(Exit.DENIED, "cannot be read")
    google_proxy.add(Status(503), times=ALWAYS)
    fetch({"GCE_METADATA_HOST": google_proxy.address} | IMPATIENT).fails(Exit.UNAVAILABLE, "metadata")


def test_no_token_goes_to_a_plain_http_endpoint(
    fetch: Fetch, google: Google, google_proxy: FaultProxy, gcs_proxy: FaultProxy
) -> None:
    fetch({"GCE_METADATA_HOST": google_proxy.address, "STORAGE_EMULATOR_HOST": gcs_proxy.url}).fails(
        Exit.DENIED
    )

    assert google.issued == []


def test_seldons_gs_remote_is_anonymous_until_it_is_given_credentials(
    fetch: Fetch, google: Google, google_proxy: FaultProxy, dest: Path
) -> None:
    fetch({"GCE_METADATA_HOST": google_proxy.address}, form="gs:").fails(
        Exit.DENIED, "RCLONE_CONFIG_GS_ENV_AUTH"
    )
    assert google.issued == []

    inline = remote("gs", service_account_credentials=json.dumps(google.service_account(OAUTH)))
    fetch(inline).ok()
    fetch(remote("gs", anonymous="false") | {"GCE_METADATA_HOST": google_proxy.address}).ok()

    assert tree(dest) == MODEL
    assert len(google.issued) == 2
