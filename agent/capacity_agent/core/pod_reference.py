"""Parses and resolves a reference to a pod: POD, NAMESPACE/POD, or kubectl's KIND/NAME."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from difflib import get_close_matches

from msgspec import Struct

from capacity_agent.core.errors import InputError, PermissionDeniedError, UsageError, quote_value
from capacity_agent.core.messages.slot_messages import format_unschedulable
from capacity_agent.core.model.pods import Pod

POD_KIND = "Pod"
# The API group and the short name of each kind.
_KINDS = {
    POD_KIND: ("", "po"),
    "Deployment": ("apps", "deploy"),
    "ReplicaSet": ("apps", "rs"),
    "StatefulSet": ("apps", "sts"),
    "DaemonSet": ("apps", "ds"),
    "Job": ("batch", "job"),
    "Rollout": ("argoproj.io", "ro"),
}
MISSING_REFERENCE_MESSAGE = "specify the worker as NAMESPACE/POD, or as KIND/NAME with --namespace"
_MAX_SUGGESTIONS = 3
_MAX_COMPARED_NAMES = 5000


class PodNotFoundError(InputError):
    """No pod matches a reference."""


class PodReference(Struct, frozen=True):
    """A pod, or a workload that stands for one of its pods. An empty `namespace` is unspecified."""

    kind: str
    namespace: str
    name: str

    def __str__(self) -> str:
        """Return the form in which the filter of ListWorkers accepts this reference."""
        kind = "" if self.kind == POD_KIND else self.kind
        return "/".join(filter(None, (self.namespace, kind, self.name)))

    def matches(self, pod: Pod) -> bool:
        """Return whether `pod` is the referenced pod, or belongs to the referenced workload."""
        if self.namespace not in ("", pod.namespace):
            return False
        if self.kind == POD_KIND:
            return pod.name == self.name
        workload = pod.workload
        if workload is None:
            return False
        if self.kind == "ReplicaSet" and workload.kind in ("Deployment", "Rollout"):
            return self.name == f"{workload.name}-{pod.revision}"
        return workload.kind == self.kind and workload.name == self.name

    def format_not_found(self, similar_names: Iterable[str]) -> str:
        """Return the message for a reference that matches no pod. It suggests the closest of `similar_names`."""
        subject = "pod" if self.kind == POD_KIND else f"pod of {self.kind}"
        scope = f" in namespace {self.namespace}" if self.namespace else ""
        message = f"there is no pending or running {subject} {self.name}{scope}"
        if suggestions := find_similar_names(self.name, similar_names):
            return f"{message}; did you mean {' or '.join(suggestions)}?"
        namespace_flag = f"-n {self.namespace}" if self.namespace else "-A"
        return f"{message}; check the name and the namespace with `kubectl get pods {namespace_flag}`"


def parse_kind(text: str) -> str | None:
    """Return the kind that kubectl's resource type `text` names, such as deploy or deployments.v1.apps, or None."""
    resource, _, qualifier = text.lower().partition(".")
    for kind, (group, short_name) in _KINDS.items():
        is_in_group = qualifier in ("", group, f"v1.{group}", f"v1alpha1.{group}")
        if is_in_group and resource in (kind.lower(), f"{kind.lower()}s", short_name):
            return kind
    return None


def parse_pod_references(text: str, namespace: str) -> list[PodReference]:
    """Return the meanings of `text` in the order in which to try them. `namespace` is the value of --namespace.

    A namespace may be named like a kind, so `jobs/a` is first the pod `a` in the namespace `jobs`, and then a Job.
    """
    prefix, separator, name = text.partition("/")
    if not separator:
        return [PodReference(POD_KIND, namespace, text)]
    kind = parse_kind(prefix)
    if kind == POD_KIND and "/" in name:
        return parse_pod_references(name, namespace)
    if not prefix or not name or "/" in name:
        raise UsageError(f"invalid worker {quote_value(text)}: expected POD, NAMESPACE/POD or KIND/NAME")
    if kind is None:
        return [PodReference(POD_KIND, prefix, name)]
    if namespace in ("", prefix):
        return [PodReference(POD_KIND, prefix, name), PodReference(kind, namespace, name)]
    return [PodReference(kind, namespace, name)]


def parse_workload_filter(text: str) -> PodReference | None:
    """Return the workload that `text` names as NAMESPACE/KIND/NAME, or None if it has another form."""
    match text.split("/"):
        case [namespace, kind_text, name] if kind := parse_kind(kind_text):
            return PodReference(kind, namespace, name)
    return None


def resolve_first[T](references: Sequence[PodReference], resolve: Callable[[PodReference], T]) -> T:
    """Return the result of `resolve` for the first of `references` that exists, or raise the error of the last."""
    for reference in references[:-1]:
        with suppress(PodNotFoundError, PermissionDeniedError):
            return resolve(reference)
    return resolve(references[-1])


def select_pod(reference: PodReference, pods: Collection[Pod]) -> Pod:
    """Return the scheduled pod among `pods` that `reference` names, or for a workload its first pod by name.

    Raise PodNotFoundError if none matches, and InputError if several namespaces match or the pod has no node.
    """
    matches = [pod for pod in pods if reference.matches(pod)]
    if not matches:
        raise PodNotFoundError(reference.format_not_found(_list_names(reference, pods)))
    namespaces = sorted({pod.namespace for pod in matches})
    if len(namespaces) > 1:
        names = ", ".join(f"{namespace}/{reference.name}" for namespace in namespaces[:5])
        raise InputError(f"several namespaces have this {reference.kind} ({names}); select one with --namespace")
    pod = min(matches, key=lambda pod: (not pod.node, pod.terminating, pod.name))
    if pod.lacks_slot:
        cause = format_unschedulable(pod.namespace, pod.workload, pod.slot_settings.cap)
        raise InputError(f"pod {pod.namespaced_name} is unschedulable, because {cause}")
    if not pod.node:
        raise InputError(f"pod {pod.namespaced_name} is not scheduled yet; `kubectl describe pod` shows the cause")
    return pod


def find_similar_names(name: str, candidates: Iterable[str]) -> list[str]:
    """Return up to three `candidates` whose part after the last slash is close to `name`, or starts with it."""
    by_name = {candidate.rpartition("/")[2]: candidate for candidate in candidates}
    short_names = sorted(by_name)
    matches = get_close_matches(name[:253], short_names[:_MAX_COMPARED_NAMES], _MAX_SUGGESTIONS, cutoff=0.75)
    matches = matches or [short_name for short_name in short_names if short_name.startswith(name)]
    return [by_name[match] for match in matches[:_MAX_SUGGESTIONS]]


def _list_names(reference: PodReference, pods: Collection[Pod]) -> list[str]:
    """Return the references to the pods and workloads that a mistyped `reference` may have meant."""
    candidates = [pod for pod in pods if reference.namespace in ("", pod.namespace)]
    workloads = {pod.workload for pod in candidates if pod.workload and pod.workload.kind in _KINDS}
    names = [f"{workload.kind.lower()}/{workload.name}" for workload in workloads]
    if reference.kind == POD_KIND:
        names += [pod.namespaced_name for pod in candidates]
    return names
