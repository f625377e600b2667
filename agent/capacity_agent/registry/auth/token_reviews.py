"""Authenticates and authorizes callers with TokenReviews and SubjectAccessReviews."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Hashable
from typing import Any

import msgspec

from capacity_agent.core.errors import CapacityError, LimitError, PermissionDeniedError, UnavailableError
from capacity_agent.core.model.identity import Identity
from capacity_agent.kube.client.api_client import KubeClient
from capacity_agent.kube.client.reviews import create_subject_access_review, create_token_review
from capacity_agent.registry.auth.authorizer import Authorizer, Call
from capacity_agent.registry.auth.jwt_verifier import WORKER_TOKEN_TTL_SECONDS, JwtVerifier, parse_unverified_claims
from capacity_agent.registry.rate_limit import RateLimiter, TtlCache

API_GROUP = "capacity-agent"
_MAX_CONCURRENT_REVIEWS = 16
_OPERATOR_TTL_SECONDS = 60
_DENIAL_TTL_SECONDS = 5
_POD_UID_KEY = "authentication.kubernetes.io/pod-uid"


class _UserInfo(msgspec.Struct, frozen=True, gc=False):
    username: str = ""
    uid: str = ""
    groups: tuple[str, ...] = ()
    extra: dict[str, tuple[str, ...]] = {}


class _InconclusiveReviewError(UnavailableError):
    """The review failed, possibly because an authenticator or authorizer is unavailable. The caller should retry."""


class ClusterAuthorizer(Authorizer):
    """Delegates to the API server, and caches the result of each review."""

    def __init__(self, api: KubeClient, audience: str, signed_tokens: JwtVerifier) -> None:
        self._api = api
        self._audience = audience
        self._signed_tokens = signed_tokens
        self._review_semaphore = asyncio.Semaphore(_MAX_CONCURRENT_REVIEWS)
        self._results: TtlCache[str | CapacityError] = TtlCache()
        self._pending_reviews: dict[Hashable, asyncio.Task[str | CapacityError]] = {}
        self._denial_rate_limit = RateLimiter(per_second=1, burst=20)

    async def authorize_worker(self, call: Call, identity: Identity) -> str:
        """Check that the token is bound to the pod `identity`. Return "", since a pod needs no owner."""
        if self._signed_tokens.verify_token(call.token, identity.uid):
            return ""

        async def review_pod_uid() -> str:
            user = await self._review_token(call.token)
            return user.extra.get(_POD_UID_KEY, ("",))[0]

        pod_uid = await self._get_review_result(
            call, permission=None, review=review_pod_uid, ttl=WORKER_TOKEN_TTL_SECONDS
        )
        if not pod_uid:
            raise PermissionDeniedError("the token is not bound to a pod; use a projected service-account token")
        if pod_uid != identity.uid:
            raise PermissionDeniedError(f"the token belongs to another pod than {identity.namespaced_name}")
        return ""

    async def authorize_operator(self, call: Call, verb: str, resource: str) -> str:
        """Check that the token's user may perform `verb` on `resource`, and return the user's name."""

        async def review_operator() -> str:
            user = await self._review_token(call.token)
            await self._review_permission(user, verb=verb, resource=resource)
            return user.username

        return await self._get_review_result(
            call, permission=(verb, resource), review=review_operator, ttl=_OPERATOR_TTL_SECONDS
        )

    async def _get_review_result(
        self, call: Call, *, permission: Hashable, review: Callable[[], Awaitable[str]], ttl: float
    ) -> str:
        """Return the cached result of `review`. Concurrent calls with the same token and `permission` share one."""
        if not call.token:
            raise PermissionDeniedError(
                f"pass a token for the audience {self._audience} with --token-file", authenticated=False
            )
        cache_key = (hashlib.sha256(call.token.encode()).digest(), permission)
        result: str | CapacityError | None = self._results.get(cache_key)
        if result is None:
            if cache_key not in self._pending_reviews:
                peer_host = call.context.peer().rpartition(":")[0]
                token_ttl = parse_unverified_claims(call.token).get_remaining_seconds(default=_OPERATOR_TTL_SECONDS)
                coroutine = self._run_review(cache_key, peer_host=peer_host, review=review, ttl=min(ttl, token_ttl))
                self._pending_reviews[cache_key] = asyncio.create_task(coroutine)
            result = await asyncio.shield(self._pending_reviews[cache_key])
        if isinstance(result, CapacityError):
            raise result.with_traceback(None)
        return result

    async def _run_review(
        self, cache_key: Hashable, *, peer_host: str, review: Callable[[], Awaitable[str]], ttl: float
    ) -> str | CapacityError:
        try:
            async with self._review_semaphore:
                if self._denial_rate_limit.is_exceeded(peer_host):
                    return LimitError("too many tokens from this address were refused; try again in a second")
                result = await review()
            self._results.put(cache_key, result, ttl)
            return result
        except (PermissionDeniedError, _InconclusiveReviewError) as error:
            self._denial_rate_limit.try_acquire(peer_host)
            self._results.put(cache_key, error, _DENIAL_TTL_SECONDS)
            return error
        except CapacityError as error:
            return error
        finally:
            del self._pending_reviews[cache_key]

    async def _review_token(self, token: str) -> _UserInfo:
        spec = {"token": token, "audiences": [self._audience]}
        status = await _read_review_status(create_token_review(self._api, spec))
        # The server sets `error` both for an invalid token and for an unavailable authenticator. So the denial is
        # final only if the token's own claims are invalid.
        if not status.get("authenticated") and status.get("error") and self._has_valid_claims(token):
            raise _InconclusiveReviewError(f"the API server could not confirm the token: {str(status['error'])[:300]}")
        if not status.get("authenticated") or self._audience not in status.get("audiences", ()):
            remedy = f"it must be current and have the audience {self._audience}"
            raise PermissionDeniedError(f"the API server does not accept the token; {remedy}", authenticated=False)
        return msgspec.convert(status["user"], _UserInfo)

    async def _review_permission(self, user: _UserInfo, *, verb: str, resource: str) -> None:
        spec = {
            "user": user.username,
            "uid": user.uid,
            "groups": user.groups,
            "extra": user.extra,
            "resourceAttributes": {"group": API_GROUP, "resource": resource, "verb": verb},
        }
        status = await _read_review_status(create_subject_access_review(self._api, spec))
        if status.get("allowed"):
            return
        if not status.get("denied") and status.get("evaluationError"):
            raise _InconclusiveReviewError(f"cannot check the permission: {status['evaluationError']}")
        raise PermissionDeniedError(f"{user.username} may not {verb} {resource}.{API_GROUP}; bind a role that can")

    def _has_valid_claims(self, token: str) -> bool:
        claims = parse_unverified_claims(token)
        return claims.has_audience(self._audience) and claims.get_remaining_seconds(default=_OPERATOR_TTL_SECONDS) > 0


async def _read_review_status(request: Awaitable[bytes]) -> Any:
    try:
        return msgspec.json.decode(await request)["status"]
    except (CapacityError, msgspec.DecodeError) as error:  # A 401 here concerns the registry's token, not the caller's.
        raise UnavailableError(f"cannot check the token: {error}") from None
