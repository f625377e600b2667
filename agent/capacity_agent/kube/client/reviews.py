"""Creates TokenReviews and SubjectAccessReviews through the `kubernetes` package's typed API."""

from collections.abc import Mapping

from kubernetes.aio.client import AuthenticationV1Api, AuthorizationV1Api

from capacity_agent.kube.client.api_client import KubeClient

_REQUEST_TIMEOUT_SECONDS = 15.0


async def create_token_review(api: KubeClient, spec: Mapping[str, object]) -> bytes:
    """Create a TokenReview with `spec`, and return the response body."""
    return await api.call(
        lambda client: AuthenticationV1Api(client).create_token_review_without_preload_content(
            body={"spec": spec}, _request_timeout=_REQUEST_TIMEOUT_SECONDS
        )
    )


async def create_subject_access_review(api: KubeClient, spec: Mapping[str, object]) -> bytes:
    """Create a SubjectAccessReview with `spec`, and return the response body."""
    return await api.call(
        lambda client: AuthorizationV1Api(client).create_subject_access_review_without_preload_content(
            body={"spec": spec}, _request_timeout=_REQUEST_TIMEOUT_SECONDS
        )
    )
