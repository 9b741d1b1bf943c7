"""The certificate of one attempt, by which its driver and its workers know each other and encrypt their traffic."""

from __future__ import annotations

import datetime
import ssl
import tempfile
from dataclasses import dataclass, field
from typing import IO

# Our build of Horovod has this word in its version, and uses TLS with the file that this variable names.
HOROVOD_TLS_TAG = "tls"
HOROVOD_PEM_FILE = "HOROVOD_GLOO_TLS_PEM_FILE"


@dataclass(frozen=True)
class Certificate:
    """A self-signed certificate with its key. Both ends of a connection show it, and trust nothing else."""

    pem: bytes = field(repr=False)

    @classmethod
    def new(cls) -> Certificate:
        """Make one. Only the driver does, so the nodes need no library for it."""
        from cryptography import x509
        from cryptography.hazmat.primitives import hashes, serialization
        from cryptography.hazmat.primitives.asymmetric import ec

        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "sparkdl-sync gang")])
        # Nobody trusts it after its attempt, so its dates need not depend on the nodes' clocks.
        certificate = x509.CertificateBuilder(
            issuer_name=name,
            subject_name=name,
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=datetime.datetime(1970, 1, 1),
            not_valid_after=datetime.datetime(9999, 12, 31),
        ).sign(key, hashes.SHA256())
        as_pem = serialization.Encoding.PEM
        private = key.private_bytes(as_pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        return cls(certificate.public_bytes(as_pem) + private)

    def context(self, *, server: bool) -> ssl.SSLContext:
        """Give the TLS settings for one end of a connection."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname = False
        context.verify_mode = ssl.CERT_REQUIRED
        if server:
            context.num_tickets = 0  # No session is resumed.
        with self.as_file() as file:
            context.load_cert_chain(path_of(file))
            context.load_verify_locations(path_of(file))
        return context

    def as_file(self) -> IO[bytes]:
        """Give it as a file, which OpenSSL needs. The file has no name, so that a kill leaves nothing behind."""
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        file.write(self.pem)
        return file


def path_of(file: IO[bytes]) -> str:
    """Give the path by which this process opens a file that has no name."""
    return f"/proc/self/fd/{file.fileno()}"
