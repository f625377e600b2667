"""Verifies a pod's token with the cluster's public keys, which avoids a TokenReview for each worker."""

import asyncio
import hashlib
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jwt
import msgspec

from capacity_agent.core.backoff import compute_backoff_delay
from capacity_agent.core.errors import CapacityError
from capacity_agent.kube.client.api_client import KubeClient
from capacity_agent.registry.rate_limit import TtlCache
from capacity_agent.telemetry.log import Log

# The cache TTL of a verified worker token. It can be long, because the pod watch reports deletions immediately.
WORKER_TOKEN_TTL_SECONDS = 3600
_KEY_REFRESH_INTERVAL_SECONDS = 300
# Keys that cannot be refreshed expire, so that a key which the cluster has revoked is not trusted indefinitely.
_KEY_TTL_SECONDS = 3600
_WARNING_INTERVAL_SECONDS = 300
_ALGORITHMS = ("RS256", "ES256", "ES384", "ES512")  # All the algorithms that Kubernetes signs with.


class _OpenIdConfiguration(msgspec.Struct):
    issuer: str


class _KeySet(msgspec.Struct):
    keys: list[dict[str, Any]]


class _ObjectReference(msgspec.Struct, frozen=True, gc=False):
    uid: str = ""


class _KubernetesClaims(msgspec.Struct, frozen=True, gc=False):
    pod: _ObjectReference = _ObjectReference()


class Claims(msgspec.Struct, frozen=True, gc=False):
    """The claims of a token, which may be unverified."""

    exp: float | None = None
    aud: tuple[str, ...] | str = ""
    kubernetes: _KubernetesClaims = msgspec.field(default=_KubernetesClaims(), name="kubernetes.io")

    def has_audience(self, audience: str) -> bool:
        """Return whether `aud` is or contains `audience`."""
        return audience == self.aud if isinstance(self.aud, str) else audience in self.aud

    def get_remaining_seconds(self, default: float = 0) -> float:
        """Return the seconds until `exp`, or `default` if the token has no `exp`."""
        return default if self.exp is None else self.exp - time.time()


def parse_unverified_claims(token: str) -> Claims:
    """Return the claims of `token` without verifying its signature, or empty claims if it is not a JWT."""
    try:
        return msgspec.convert(jwt.decode(token, options={"verify_signature": False}), Claims)
    except jwt.PyJWTError, ValueError, RecursionError:
        return Claims()


class JwtVerifier:
    """Verifies worker tokens locally. A token that is not accepted here is sent for a TokenReview."""

    def __init__(self, *, api: KubeClient, audience: str, may_exist: Callable[[str], bool], log: Log) -> None:
        """`may_exist` takes a pod's UID. It is needed because a signature stays valid after the pod is deleted."""
        self._api = api
        self._audience = audience
        self._pod_may_exist = may_exist
        self._log = log
        self._issuer = ""
        self._keys_by_id: dict[str | None, jwt.PyJWK] = {}
        self._keys_expire_at = 0.0
        self._token_digests_by_pod: TtlCache[bytes] = TtlCache()

    async def run(self) -> None:
        """Refresh the issuer and the keys until cancelled. A failed refresh keeps the previous ones, and is retried."""
        failure_count = 0
        while True:
            try:
                await self._refresh_keys()
                failure_count = 0
                delay: float = _KEY_REFRESH_INTERVAL_SECONDS
            except CapacityError as error:
                self._log_refresh_failure(error)
                failure_count += 1
                delay = compute_backoff_delay(failure_count, max_delay=_KEY_REFRESH_INTERVAL_SECONDS)
            await asyncio.sleep(delay)

    def verify_token(self, token: str, pod_uid: str) -> bool:
        """Return whether `token` is valid and is bound to the existing pod `pod_uid`."""
        digest = hashlib.sha256(token.encode()).digest()
        if self._token_digests_by_pod.get(pod_uid) == digest:
            return True
        if not pod_uid or not self._pod_may_exist(pod_uid):
            return False
        claims = self._verify_token(token)
        if claims is None or claims.kubernetes.pod.uid != pod_uid:
            return False
        self._token_digests_by_pod.put(pod_uid, digest, min(claims.get_remaining_seconds(), WORKER_TOKEN_TTL_SECONDS))
        return True

    def _verify_token(self, token: str) -> Claims | None:
        """Return the claims if the signature, `iss`, `aud`, `nbf` and `exp` are valid, and otherwise None."""
        if not self._has_keys():
            return None
        try:
            # With the whole token, PyJWT would also decode the payload and the signature here.
            header = jwt.get_unverified_header(f"{token.partition('.')[0]}..")
            key = self._keys_by_id[header["kid"]]
            payload = jwt.decode(
                token,
                key=key,
                algorithms=[key.algorithm_name],
                audience=self._audience,
                issuer=self._issuer,
                options={"require": ["exp"]},
            )
            return msgspec.convert(payload, Claims)
        except jwt.PyJWTError, KeyError, ValueError, RecursionError:
            return None

    def _has_keys(self) -> bool:
        return bool(self._keys_by_id) and time.monotonic() < self._keys_expire_at

    async def _refresh_keys(self) -> None:
        """By default, the ClusterRole system:service-account-issuer-discovery allows both requests."""
        key_set = await self._fetch_document("/openid/v1/jwks", _KeySet)
        configuration = await self._fetch_document("/.well-known/openid-configuration", _OpenIdConfiguration)
        self._issuer = configuration.issuer
        self._keys_by_id = _parse_signing_keys(key_set)
        self._keys_expire_at = time.monotonic() + _KEY_TTL_SECONDS

    async def _fetch_document[T](self, path: str, document_type: type[T]) -> T:
        body = await self._api.send("GET", path)
        return self._api.decode_response(msgspec.json.Decoder(document_type).decode, body)

    def _log_refresh_failure(self, error: CapacityError) -> None:
        if not self._log.should_log("registry.signing_keys", _WARNING_INTERVAL_SECONDS):
            return
        effect = "the previous keys stay in use" if self._has_keys() else "each worker's token needs a TokenReview"
        message = f"cannot read the cluster's service-account signing keys, so {effect}: {error}"
        self._log.write_event("WARNING", "registry.signing_keys", message)


def _parse_signing_keys(key_set: _KeySet) -> dict[str | None, jwt.PyJWK]:
    """Return the keys by `kid`, without those that are malformed or have an unsupported algorithm."""
    keys_by_id = {}
    for fields in key_set.keys:
        with suppress(jwt.PyJWTError, ValueError, TypeError):
            if fields.get("alg") in _ALGORITHMS:
                key = jwt.PyJWK(fields)
                keys_by_id[key.key_id] = key
    return keys_by_id
