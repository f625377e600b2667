"""The lookup of Kubernetes' binaries."""

import pytest

from scripts.binaries import find_binary


def test_binary_in_assets_directory_takes_precedence(tmp_path, monkeypatch):
    (tmp_path / "kube-apiserver").touch()
    monkeypatch.setenv("KUBEBUILDER_ASSETS", str(tmp_path))
    assert find_binary("kube-apiserver") == str(tmp_path / "kube-apiserver")


@pytest.mark.integration
def test_binary_missing_from_assets_directory_uses_default_source(tmp_path, monkeypatch):
    monkeypatch.delenv("KUBEBUILDER_ASSETS", raising=False)
    expected = find_binary("etcd")
    monkeypatch.setenv("KUBEBUILDER_ASSETS", str(tmp_path))
    assert find_binary("etcd") == expected


def test_missing_assets_directory_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBEBUILDER_ASSETS", str(tmp_path / "missing"))
    with pytest.raises(NotADirectoryError, match="KUBEBUILDER_ASSETS"):
        find_binary("kube-apiserver")
