#!/usr/bin/env bash
set -euo pipefail

usage() {
  cat <<'END'
usage: deploy/install.sh IMAGE [OPTION...]

Installs or upgrades capacity-agent in the cluster of kubectl's current context, without Helm.

  --sidecar-image IMAGE  The image to inject. Default: IMAGE.
  --deny, --warn         What happens to a worker with neither limits nor the sidecar. Default: unchanged; initially warn.
  --component DIR        A kustomize component of your own, applied last. Repeatable.
  --render               Print the manifests, and change nothing.
  --no-wait              Do not wait for the registry to be ready.

The registry uses PostgreSQL, with a standby, if the Secret capacity-agent/registry-database exists.
END
}

deploy_directory=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

fail() {
  echo "install.sh: $*" >&2
  exit 1
}

fail_with_usage() {
  echo "install.sh: $*" >&2
  usage >&2
  exit 2
}

# get_field OBJECT JSONPATH: prints the field, or nothing if the object does not exist.
get_field() {
  kubectl --namespace capacity-agent get "$1" --ignore-not-found --output "jsonpath={$2}"
}

image=''
sidecar_image=''
action=''
render=false
wait=true
user_components=()
while (($#)); do
  case $1 in
    --sidecar-image)
      [[ ${2-} ]] || fail_with_usage "$1 needs an image"
      sidecar_image=$2
      shift
      ;;
    --component)
      [[ -d ${2-} ]] || fail_with_usage "$1 needs a directory"
      user_components+=("$(cd "$2" && pwd)")
      shift
      ;;
    --deny) action=Deny ;;
    --warn) action=Warn ;;
    --render) render=true ;;
    --no-wait) wait=false ;;
    -h | --help)
      usage
      exit
      ;;
    -*) fail_with_usage "unknown option $1" ;;
    *)
      [[ ! $image ]] || fail_with_usage "more than one image: $image and $1"
      image=$1
      ;;
  esac
  shift
done
[[ $image ]] || fail_with_usage "name the image"
for name in "$image" "${sidecar_image:=$image}"; do
  [[ $name =~ ^[A-Za-z0-9][A-Za-z0-9._/:@-]*$ ]] || fail_with_usage "not an image name: $name"
done
command -v kubectl >/dev/null || fail "needs kubectl"

api_versions=$(kubectl api-versions)
# is_served VERSION RESOURCE: succeeds if admissionregistration.k8s.io/VERSION has the resource.
is_served() {
  [[ $'\n'$api_versions$'\n' == *$'\n'admissionregistration.k8s.io/$1$'\n'* ]] &&
    [[ $(kubectl get --raw "/apis/admissionregistration.k8s.io/$1") == *\""$2"\"* ]]
}
is_served v1 validatingadmissionpolicies || fail "needs Kubernetes 1.30 or newer"

components=()
injection_version=''
for version in v1beta1 v1; do
  if is_served $version mutatingadmissionpolicies; then injection_version=$version; fi
done
[[ ! $injection_version ]] || components+=("$deploy_directory/injection/$injection_version")

[[ $action ]] || action=$(get_field validatingadmissionpolicybinding/capacity-agent-limits .spec.validationActions)
[[ $action != *Deny* ]] || components+=("$deploy_directory/deny")

database_secret=$(get_field secret/registry-database .metadata.name)
[[ ! $database_secret ]] || components+=("$deploy_directory/postgres")

temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT
ln -s / "$temporary_directory/root" # kustomize accepts only relative paths.
{
  printf 'resources:\n'
  printf -- '- "root%s"\n' "$deploy_directory/registry" "$deploy_directory/policy"
  printf 'components:\n'
  for path in ${components[@]+"${components[@]}"} ${user_components[@]+"${user_components[@]}"}; do
    printf -- '- "root%s"\n' "$path"
  done
  cat <<END
patches:
- target: {kind: Deployment, name: registry}
  patch: |
    {kind: Deployment, metadata: {name: registry}, spec: {template: {spec: {containers: [{name: registry, image: "$image"}]}}}}
- target: {kind: MutatingAdmissionPolicy, name: capacity-agent-inject}
  patch: |
    - {op: test, path: /spec/variables/0/name, value: image}
    - {op: replace, path: /spec/variables/0/expression, value: "'$sidecar_image'"}
END
} >"$temporary_directory/kustomization.yaml"
kubectl kustomize "$temporary_directory" >"$temporary_directory/manifests.yaml"
if $render; then
  cat "$temporary_directory/manifests.yaml"
  exit
fi

helm_release=$(get_field deployment/registry '.metadata.annotations.meta\.helm\.sh/release-name')
[[ ! $helm_release ]] || fail "the Helm release $helm_release manages capacity-agent here: upgrade it with helm"

kubectl apply --filename "$temporary_directory/manifests.yaml"
if $wait; then
  kubectl --namespace capacity-agent rollout status deployment/registry --timeout 10m ||
    fail "the registry is not ready. For the cause, run: kubectl -n capacity-agent describe pods,pvc"
fi

if [[ $injection_version ]]; then
  echo "Installed. Label a pod template or a namespace capacity-agent/inject=true: its new pods get the sidecar."
else
  echo "Installed without injection: this cluster has no MutatingAdmissionPolicy, so capacity-agent/inject=true adds nothing."
  echo "Add the sidecar with deploy/components/sidecar: see docs/injection.md."
fi
