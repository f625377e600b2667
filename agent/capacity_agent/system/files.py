"""Reads small files that the kernel, the kubelet or an operator writes."""

import os

from capacity_agent.core.errors import InputError

MAX_BYTES = 4 << 20


def read_text(path: str) -> str:
    """Return the file's stripped text. Raise OSError if it is unreadable or larger than MAX_BYTES.

    Bytes that are not UTF-8 become U+FFFD, which no caller's parser accepts.
    """
    with open(path, "rb", buffering=0) as file:
        data = file.read(4096)
        while len(data) <= MAX_BYTES and (chunk := file.read(1 << 16)):
            data += chunk
    if len(data) > MAX_BYTES:
        raise OSError(0, f"larger than {MAX_BYTES >> 20} MiB", path)
    return data.decode("utf-8-sig", "replace").strip()


def read_file_prefix(path: str) -> bytes | None:
    """Return the first 256 bytes, or None if unreadable. This is the cheapest check for a changed cgroup file."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, 256)
        finally:
            os.close(descriptor)
    except OSError:
        return None


def read_required_file(path: str, remedy: str) -> str:
    """Return the file's text. Raise InputError, ending with `remedy`, if the file is unreadable or empty."""
    try:
        text = read_text(path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; {remedy}") from None
    if not text:
        raise InputError(f"{path} is empty; {remedy}")
    return text


def read_token(path: str, flag: str) -> str:
    """Return the bearer token in the file. Raise InputError, naming `flag`, if the token is invalid."""
    token = read_required_file(path, f"check {flag}")
    if not (token.isascii() and token.isprintable()) or " " in token or len(token) > 7000:
        raise InputError(f"{path} is not a token, which is one line of ASCII with no spaces; check {flag}")
    return token


def read_pem(path: str, flag: str) -> bytes:
    """Return the PEM data in the file. Raise InputError, naming `flag`, if the file is not PEM."""
    text = read_required_file(path, f"check {flag}")
    if "-----BEGIN " not in text or "-----END " not in text:
        raise InputError(f"{path} is not in PEM format; check {flag}")
    return text.encode() + b"\n"
