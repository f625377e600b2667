"""A certificate authority for tests."""

import datetime
import ipaddress
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def write_key(path, key=None):
    """Write the private `key`, by default a new P-256 key, to `path` as PEM, and return the key."""
    key = key or ec.generate_private_key(ec.SECP256R1())
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    )
    Path(path).write_bytes(pem)
    return key


def _build_name(common_name):
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, common_name)])


class CertificateAuthority:
    """A self-signed CA that writes its certificates and keys to `directory`."""

    def __init__(self, directory, name="ca"):
        self.directory = Path(directory)
        self.name = name
        self.cert = self.directory / f"{name}.crt"
        self._key = write_key(self.directory / f"{name}.key")
        key_usage = x509.KeyUsage(
            digital_signature=True,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            key_cert_sign=True,
            crl_sign=True,
            encipher_only=False,
            decipher_only=False,
        )
        extensions = [x509.BasicConstraints(ca=True, path_length=None), key_usage]
        self._write_certificate(self.cert, name, self._key, days=365, extensions=extensions)

    def issue_certificate(self, name, days=90):
        """Write NAME.crt and NAME.key, valid for loopback for `days`, and return their paths."""
        cert = self.directory / f"{name}.crt"
        key = self.directory / f"{name}.key"
        hosts = [x509.DNSName("localhost"), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        extensions = [x509.SubjectAlternativeName(hosts), issuer]
        self._write_certificate(cert, name, write_key(key), days=days, extensions=extensions)
        return cert, key

    def _write_certificate(self, path, name, key, *, days, extensions):
        now = datetime.datetime.now(datetime.UTC)
        builder = x509.CertificateBuilder(
            issuer_name=_build_name(self.name),
            subject_name=_build_name(name),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - datetime.timedelta(hours=1),
            not_valid_after=now + datetime.timedelta(days=days),
        )
        for extension in (*extensions, x509.SubjectKeyIdentifier.from_public_key(key.public_key())):
            builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
        path.write_bytes(builder.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM))
