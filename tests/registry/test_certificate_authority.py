"""Years of CA rotation, checked by a certificate verifier and by real gRPC handshakes."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from itertools import product

import grpc
import pytest
from cryptography import x509
from cryptography.x509 import verification
from hypothesis import given, settings
from hypothesis import strategies as st

from capacity_agent.core.errors import InputError
from capacity_agent.registry.auth.certificate_authority import renew_certificates
from tests.support.processes import reserve_port

SERVICE_NAME = "registry.capacity-agent.svc"
DAY = timedelta(days=1)
YEAR = timedelta(days=365)
NOW = datetime.now(UTC)


def renew_at(now, files=None):
    return renew_certificates(files=files or {}, namespace="capacity-agent", now=now, lifetime=YEAR)


def verify_chain(client, server, now):
    """Raise VerificationError unless the CA bundle in `client` verifies the certificate in `server` at `now`."""
    roots = verification.Store(x509.load_pem_x509_certificates(client["ca.crt"]))
    leaf, *intermediates = x509.load_pem_x509_certificates(server["tls.crt"])
    verifier = verification.PolicyBuilder().store(roots).time(now).build_server_verifier(x509.DNSName(SERVICE_NAME))
    verifier.verify(leaf, intermediates)


def can_connect(client, server, name=SERVICE_NAME):
    """Return whether a client with the Secret data `client` completes a handshake with a server with `server`."""
    address = f"127.0.0.1:{reserve_port()}"
    listener = grpc.server(ThreadPoolExecutor(1))
    listener.add_secure_port(address, grpc.ssl_server_credentials([(server["tls.key"], server["tls.crt"])]))
    listener.start()
    options = [("grpc.ssl_target_name_override", name), ("grpc.enable_http_proxy", 0)]
    with (
        grpc.secure_channel(address, grpc.ssl_channel_credentials(client["ca.crt"]), options) as channel,
        pytest.raises(grpc.RpcError) as error,
    ):
        channel.unary_unary("/no/method")(b"", timeout=60)
    listener.stop(None).wait()
    return {grpc.StatusCode.UNIMPLEMENTED: True, grpc.StatusCode.UNAVAILABLE: False}[error.value.code()]


@settings(max_examples=5)
@given(st.randoms(use_true_random=False))
def test_rotation_tolerates_lagging_peer_for_thirty_years(random):
    now = NOW
    files = renew_at(NOW)
    keys = set()
    while now < NOW + 30 * YEAR:
        now += random.randint(30, 100) * DAY
        old = files
        files = renew_at(now, files)
        for client, server in product((old, files), repeat=2):
            verify_chain(client, server, now)
        assert renew_at(now, files) == files
        assert (
            min(certificate.not_valid_after_utc for certificate in x509.load_pem_x509_certificates(files["tls.crt"]))
            > now + YEAR / 4
        )
        keys.add(files["ca.key"])
    assert len(keys) == 5


def test_certificate_covers_only_service_and_localhost():
    files = renew_at(NOW)
    assert can_connect(files, files, SERVICE_NAME)
    assert can_connect(files, files, "localhost")
    assert not can_connect(files, files, "registry.other.svc")


def test_grpc_trusts_rotated_ca_in_either_order():
    old = renew_at(NOW - 100 * DAY, renew_at(NOW - 6.67 * YEAR))
    rotated = renew_at(NOW, old)
    assert rotated["ca.key"] != old["ca.key"]
    assert can_connect(old, rotated)
    assert can_connect(rotated, old)


def test_old_ca_is_dropped_after_overlap():
    first = renew_at(NOW - 8.7 * YEAR)
    overlapping = renew_at(NOW - 0.4 * YEAR, renew_at(NOW - 1.9 * YEAR, first))
    final = renew_at(NOW, overlapping)
    assert can_connect(first, overlapping)
    assert can_connect(overlapping, final)
    assert can_connect(final, overlapping)
    assert final["ca.crt"].count(b"BEGIN") == 1
    assert not can_connect(first, final)


@pytest.mark.parametrize("years", [3, 9.99, 11])
def test_certificate_is_renewed_after_years_of_downtime(years):
    first = renew_at(NOW - years * YEAR)
    files = renew_at(NOW, renew_at(NOW, first))
    verify_chain(files, files, NOW)
    assert can_connect(first, files) == (years < 10)


def test_certificate_issued_in_future_is_replaced():
    first = renew_at(NOW - 240 * DAY)
    verify_chain(first, renew_at(NOW, renew_at(NOW + 10 * DAY, first)), NOW)


@pytest.mark.parametrize(
    "change",
    [{"ca.key": b"text"}, {"ca.crt": b""}, {"ca.key": renew_at(NOW)["ca.key"]}],
    ids=["key", "certificate", "pair"],
)
def test_corrupt_ca_raises_error_without_replacement(change):
    with pytest.raises(InputError, match="delete the Secret"):
        renew_at(NOW, renew_at(NOW) | change)
