"""`--database` is parsed as libpq parses it, and no output contains any part of a password."""

from itertools import product
from urllib.parse import quote

import pytest
from psycopg.conninfo import conninfo_to_dict

from capacity_agent.core.errors import UsageError
from capacity_agent.registry.storage.database_url import parse_database_url
from tests.support.processes import reserve_port, run_cli

DELIMITERS = ["", *"@/:?#&=%,[] \n'\\", "%ff", "%00", "\udcff"]
URL_TEMPLATES = [
    "postgresql://user:{}@db.example:5432/app",
    "postgres://user:{}@db.example",
    "postgresql://user:{}@[::1/app",
    "postgresql://db.example/app?password={}",
    "postgresql://db.example?password={}",
    "postgresql://db.example:5432?sslmode=require&password={}",
    "postgresql://user@db.example/app?sslpassword={}",
    "postgresql://db.example/app&password={}",
    "postgresql:/user:{}@db.example/app",
    "postgresql://postgresql://user:{}@db.example/app",
    "postgresql+psycopg://user:{}@db.example/app",
    "host=db.example password={}",
    "sqlite://user:{}@/file",
    "sqlite:///file?password={}",
]


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("postgresql://db.example:5432/app?user=sa@project.iam", "postgresql://sa@project.iam@db.example:5432/app"),
        ("postgresql://db.example:5432/app?password=a@b", "postgresql://db.example:5432/app"),
        ("postgres://user:a?b#c@db.example/app?sslmode=require", "postgresql://user@db.example/app"),
        ("postgresql:///app?host=/run/postgresql", "postgresql:///run/postgresql/app"),
        ("postgresql://one:1,two:2/app", "postgresql://one,two:1,2/app"),
    ],
)
def test_description_has_parameters_that_libpq_parsed(url, expected):
    assert parse_database_url(url).description == expected


@pytest.mark.parametrize("template", URL_TEMPLATES)
def test_description_and_errors_omit_password(template):
    for prefix, first, second in product(["SECRET", "97531"], DELIMITERS, DELIMITERS):
        url = template.format(f"{prefix}{first}SECRET{second}SECRET")
        try:
            output = parse_database_url(url).description
        except UsageError as error:
            output = str(error)
        assert "CRET" not in output, url
        assert "97531" not in output, url


def test_percent_encoded_password_is_accepted():
    password = "a@b/c:d?password=e&f%g h"
    url = parse_database_url(f"postgresql://user:{quote(password, safe='')}@db.example/app")
    assert conninfo_to_dict(url.conninfo)["password"] == password


@pytest.mark.parametrize(
    "url", ["postgresql+psycopg://db.example/app", "sqlite+pysqlite:///file", "sqlite:///file?timeout=5", "sqlite:///"]
)
def test_unsupported_form_is_usage_error(url):
    with pytest.raises(UsageError, match="--database"):
        parse_database_url(url)


@pytest.mark.parametrize(
    ("template", "exit_code"),
    [
        ("postgresql://127.0.0.1:{port}/app?user=sa@project.iam&password=SECRET@SECRET", 69),
        ("postgresql://user:SECRET/SECRET@127.0.0.1:{port}/app", 2),
    ],
)
def test_registry_output_omits_password(template, exit_code):
    url = template.format(port=reserve_port())
    result = run_cli("registry", "--no-cluster", "--listen", "127.0.0.1:0", "--database", url)
    assert result.returncode == exit_code
    assert "SECRET" not in result.stdout + result.stderr


@pytest.mark.parametrize("arguments", [["registry"], ["registry", "--databse"], []])
def test_usage_error_omits_password_of_misplaced_url(arguments):
    result = run_cli(*arguments, "postgresql://user:SECRET SECRET@db.example/app")
    assert result.returncode == 2
    assert "SECRET" not in result.stdout + result.stderr
