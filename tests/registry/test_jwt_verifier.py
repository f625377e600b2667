"""The registry's own check of a token accepts only what the cluster signed for that pod."""

import asyncio
import time

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from capacity_agent.kube.client.api_client import KubeClient
from capacity_agent.registry.auth import jwt_verifier
from capacity_agent.telemetry.log import SilentLog
from tests.support.api_proxy import ApiProxy

KEYS = {
    "RS256": rsa.generate_private_key(65537, 2048),
    "ES256": ec.generate_private_key(ec.SECP256R1()),
    "ES512": ec.generate_private_key(ec.SECP521R1()),
}
ISSUER = "https://kubernetes.default.svc"
FAILED_RESPONSES = [
    (500, {}, {"message": "internal error"}),
    (403, {}, {"message": "forbidden"}),
    (200, {}, {"keys": 3}),
    (200, {}, "<html>Sign in</html>"),
    (200, {}, "[]"),
]
pytestmark = pytest.mark.filterwarnings("ignore:Passing a key")


class RecordingLog(SilentLog):
    def __init__(self):
        super().__init__()
        self.records = []

    def write(self, record):
        self.records.append(record)


def build_token(algorithm="RS256", *, key=None, key_id=None, uid="mine", **overrides):
    claims = {
        "iss": ISSUER,
        "aud": ["capacity-agent"],
        "nbf": time.time() - 1,
        "exp": time.time() + 600,
        "kubernetes.io": {"pod": {"uid": uid}},
    }
    payload = {name: value for name, value in (claims | overrides).items() if value}
    return jwt.encode(payload, key or KEYS.get(algorithm), algorithm, headers={"kid": key_id or algorithm})


def build_jwks_response(*algorithms, extra_keys=()):
    keys = list(extra_keys)
    for algorithm in algorithms:
        key = jwt.get_algorithm_by_name(algorithm).to_jwk(KEYS[algorithm].public_key(), as_dict=True)
        keys.append(key | {"alg": algorithm, "kid": algorithm})
    return 200, {}, {"keys": keys}


@pytest.fixture
def log():
    return RecordingLog()


@pytest.fixture
def load_verifier(k8s, log, monkeypatch):
    """Return a function that serves JWKS responses in order, and returns a verifier that has read them all."""
    proxy = ApiProxy(k8s)
    monkeypatch.setattr(jwt_verifier, "_KEY_REFRESH_INTERVAL_SECONDS", 0.01)

    async def serve_responses(responses):
        def get_response(method, path):
            if "/jwks" not in path:
                return None
            return responses[min(len(proxy.get_request_times("/jwks")), len(responses)) - 1]

        proxy.response_hook = get_response
        async with KubeClient(str(proxy.kubeconfig)) as api:
            verifier = jwt_verifier.JwtVerifier(
                api=api, audience="capacity-agent", may_exist=lambda uid: uid != "deleted", log=log
            )
            refresh_task = asyncio.create_task(verifier.run())
            while len(proxy.get_request_times("/jwks")) <= len(responses):
                assert not refresh_task.done(), refresh_task.exception()
                await asyncio.sleep(0.01)
            refresh_task.cancel()
        return verifier

    return lambda *responses: asyncio.run(serve_responses(responses))


def test_all_published_key_types_are_accepted(load_verifier, log):
    verifier = load_verifier(build_jwks_response(*KEYS, extra_keys=[{"kty": "RSA", "alg": "RS256", "kid": "broken"}]))
    assert [algorithm for algorithm in KEYS if not verifier.verify_token(build_token(algorithm), "mine")] == []
    assert log.records == []


def test_invalid_tokens_are_rejected_after_valid_token_is_cached(load_verifier):
    symmetric_key = {"kty": "oct", "k": "eHh4" * 16, "alg": "HS256", "kid": "HS256"}
    verifier = load_verifier(build_jwks_response(*KEYS, extra_keys=[symmetric_key]))
    valid_token = build_token()
    assert verifier.verify_token(valid_token, "mine")
    header, _, signature = build_token(uid="another").split(".")
    invalid_tokens = {
        "unpublished key": build_token("ES256", key=ec.generate_private_key(ec.SECP256R1())),
        "unknown kid": build_token(key_id="unknown"),
        "kid of another key": build_token(key_id="ES256"),
        "another pod": build_token(uid="another"),
        "signature of another token": f"{header}.{valid_token.split('.')[1]}.{signature}",
        "no signature": build_token("none", key_id="RS256"),
        "symmetric key": build_token("HS256", key=b"x" * 48),
        "expired": build_token(exp=time.time() - 1),
        "no expiry": build_token(exp=None),
        "not yet valid": build_token(nbf=time.time() + 300),
        "another issuer": build_token(iss="https://issuer.invalid"),
        "prefix of the issuer": build_token(iss=ISSUER[:-4]),
        "no issuer": build_token(iss=None),
        "another audience": build_token(aud=["capacity-agent-2"]),
        "audience as a substring": build_token(aud="not-capacity-agent"),
        "truncated": valid_token[:-5],
        "not a JWT": "é.é.é",
        "empty": "",
    }
    assert [name for name, token in invalid_tokens.items() if verifier.verify_token(token, "mine")] == []
    assert not verifier.verify_token(valid_token, "another")
    assert not verifier.verify_token(build_token(uid="deleted"), "deleted")
    assert not verifier.verify_token(build_token(uid=""), "")


def test_token_issued_by_api_server_is_accepted(k8s, load_verifier):
    pod = k8s.add_pod()
    verifier = load_verifier(None)
    assert verifier.verify_token(k8s.api.create_token(k8s.namespace, pod=pod), pod["metadata"]["uid"])


@pytest.mark.parametrize("remaining_algorithms", [["ES256"], []])
def test_key_removed_from_jwks_is_rejected(load_verifier, remaining_algorithms):
    verifier = load_verifier(build_jwks_response("RS256"), build_jwks_response(*remaining_algorithms))
    assert not verifier.verify_token(build_token(), "mine")


@pytest.mark.parametrize("failed_response", FAILED_RESPONSES)
def test_failed_refresh_keeps_keys_and_logs_once(load_verifier, log, failed_response):
    verifier = load_verifier(build_jwks_response("RS256"), failed_response, failed_response)
    assert verifier.verify_token(build_token(), "mine")
    [record] = log.records
    assert record["event"] == "registry.signing_keys"
    assert "the previous keys stay in use" in record["message"]


def test_keys_expire_without_successful_refresh(load_verifier, log, monkeypatch):
    monkeypatch.setattr(jwt_verifier, "_KEY_TTL_SECONDS", 0)
    verifier = load_verifier(build_jwks_response("RS256"), FAILED_RESPONSES[0])
    assert not verifier.verify_token(build_token(), "mine")
    assert "needs a TokenReview" in log.records[0]["message"]
