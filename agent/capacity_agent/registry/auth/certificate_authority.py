"""Issues and rotates the registry's own CA and server certificate.

A sidecar's copy of the CA may lag by minutes, and a standby's copy of the certificate by seconds. So the old CA
cross-signs the new one, the server presents that certificate (`bridge.crt`), and clients trust both CAs. The client
and the server can then receive the new CA in either order.
"""

import ipaddress
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, load_pem_private_key

from capacity_agent.core.errors import InputError

Key = ec.EllipticCurvePrivateKey
CA_LIFETIMES = 10  # The CA's lifetime, as a multiple of the server certificate's.
_CLOCK_SKEW = timedelta(hours=1)


def renew_certificates(
    *, files: Mapping[str, bytes], namespace: str, now: datetime, lifetime: timedelta
) -> dict[str, bytes]:
    """Return the Secret's `files`, with new certificates for those that are missing or in their last third of validity.

    `ca.crt` contains the CA and, during a rotation, the previous CA. `tls.crt` ends with `bridge.crt`.
    """
    ca_key, ca_certificates = _parse_ca(files) if files else (None, [])
    cross_signed_pem = files.get("bridge.crt", b"")
    server_chain = files.get("tls.crt", b"")
    ca_lifetime = lifetime * CA_LIFETIMES

    if ca_key is None or ca_certificates[0].not_valid_after_utc - now < ca_lifetime / 3:
        ca_key, ca_certificates, cross_signed_pem = _rotate_ca(ca_key, ca_certificates, now=now, lifetime=ca_lifetime)
    elif len(ca_certificates) > 1 and _has_overlap_ended(new_ca=ca_certificates[0], old_ca=ca_certificates[1], now=now):
        ca_certificates = ca_certificates[:1]
        cross_signed_pem = b""
    elif not _needs_renewal(server_chain, now=now, lifetime=lifetime):
        return dict(files)

    server_key = _generate_key()
    service = f"registry.{namespace}"
    server_certificate = _sign_certificate(
        subject=_build_name("registry"),
        key=server_key,
        issuer=ca_certificates[0].subject,
        issuer_key=ca_key,
        now=now,
        expires_at=now + lifetime,
        hosts=[f"{service}.svc", f"{service}.svc.cluster.local", service, "localhost"],
    )
    return {
        "ca.crt": _encode_certificates(*ca_certificates),
        "bridge.crt": cross_signed_pem,
        "tls.crt": _encode_certificates(server_certificate) + cross_signed_pem,
        "tls.key": _encode_key(server_key),
        "ca.key": _encode_key(ca_key),
    }


def _rotate_ca(
    old_key: Key | None, old_certificates: Sequence[x509.Certificate], *, now: datetime, lifetime: timedelta
) -> tuple[Key, list[x509.Certificate], bytes]:
    """Return a new CA key, the CA certificates to trust, and the new CA cross-signed by the old one if it is valid."""
    key = _generate_key()
    name = _build_name(f"capacity-agent CA {secrets.token_hex(4)}")
    new_ca = _sign_certificate(subject=name, key=key, issuer=name, issuer_key=key, now=now, expires_at=now + lifetime)
    if old_key is None or old_certificates[0].not_valid_after_utc <= now:
        return key, [new_ca], b""
    old_ca = old_certificates[0]
    cross_signed = _sign_certificate(
        subject=name, key=key, issuer=old_ca.subject, issuer_key=old_key, now=now, expires_at=old_ca.not_valid_after_utc
    )
    return key, [new_ca, old_ca], _encode_certificates(cross_signed)


def _parse_ca(files: Mapping[str, bytes]) -> tuple[Key, list[x509.Certificate]]:
    try:
        key = load_pem_private_key(files["ca.key"], password=None)
        certificates = x509.load_pem_x509_certificates(files.get("ca.crt", b""))
        if isinstance(key, Key) and key.public_key() == certificates[0].public_key():
            return key, certificates
    except ValueError, TypeError, UnsupportedAlgorithm:
        pass
    raise InputError("its ca.key is not the ECDSA key of its ca.crt; delete the Secret, and the registry recreates it")


def _has_overlap_ended(*, new_ca: x509.Certificate, old_ca: x509.Certificate, now: datetime) -> bool:
    """Return whether `now` is past the midpoint between the issue of `new_ca` and the expiry of `old_ca`."""
    issued_at = new_ca.not_valid_before_utc + _CLOCK_SKEW
    return now - issued_at > old_ca.not_valid_after_utc - now


def _needs_renewal(chain: bytes, *, now: datetime, lifetime: timedelta) -> bool:
    try:
        certificate = x509.load_pem_x509_certificate(chain)
    except ValueError:
        return True
    # A certificate that is not yet valid was issued by a replica whose clock was ahead.
    return now < certificate.not_valid_before_utc or now > certificate.not_valid_after_utc - lifetime / 3


def _sign_certificate(
    *,
    subject: x509.Name,
    key: Key,
    issuer: x509.Name,
    issuer_key: Key,
    now: datetime,
    expires_at: datetime,
    hosts: Sequence[str] = (),
) -> x509.Certificate:
    """Return a server certificate for `hosts`, or a CA certificate if `hosts` is empty."""
    public_key = key.public_key()
    is_ca = not hosts
    key_usage = x509.KeyUsage(
        digital_signature=not is_ca,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=is_ca,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )
    builder = (
        x509.CertificateBuilder()
        .issuer_name(issuer)
        .subject_name(subject)
        .public_key(public_key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(expires_at)
        .add_extension(x509.BasicConstraints(ca=is_ca, path_length=None), critical=True)
        .add_extension(key_usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public_key), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key()), critical=False)
    )
    if hosts:
        names = [*map(x509.DNSName, hosts), x509.IPAddress(ipaddress.IPv4Address("127.0.0.1"))]
        builder = builder.add_extension(x509.SubjectAlternativeName(names), critical=False)
        builder = builder.add_extension(x509.ExtendedKeyUsage([x509.OID_SERVER_AUTH]), critical=False)
    return builder.sign(issuer_key, hashes.SHA256())


def _build_name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, common_name)])


def _generate_key() -> Key:
    return ec.generate_private_key(ec.SECP256R1())


def _encode_key(key: Key) -> bytes:
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())


def _encode_certificates(*certificates: x509.Certificate) -> bytes:
    return b"".join(certificate.public_bytes(Encoding.PEM) for certificate in certificates)
