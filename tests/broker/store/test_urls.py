import traceback

import pytest

from queue_runtime.errors import InvalidArgument
from queue_runtime_broker.store.urls import database_kind, postgres_address, sqlite_path


def test_sqlite_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link.db").symlink_to("real.db")
    assert sqlite_path("sqlite:///a%20b#.db") == tmp_path.resolve() / "a b#.db"
    assert sqlite_path(f"sqlite+aiosqlite:///{tmp_path}/link.db") == tmp_path.resolve() / "real.db"


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("sqlite://queues.db", "sqlite:///relative"),
        ("sqlite:///", "names a file"),
        ("sqlite:///a%00", "names a file"),
        ("sqlite:///:memory:", "memory://"),
        ("sqlite:///q.db?mode=ro", "no option 'mode'"),
    ],
)
def test_bad_sqlite_urls(url, advice):
    with pytest.raises(InvalidArgument, match=advice):
        sqlite_path(url)


@pytest.mark.parametrize("url", ["", "queues.db", "mysql://me:hunter2@db/x"])
def test_unknown_kinds(url):
    with pytest.raises(InvalidArgument, match="starts with sqlite:///"):
        database_kind(url)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("postgres://", {"host": None, "port": None, "user": None, "database": None}),
        ("postgresql://me:p%2F@s@db:6/app", {"password": "p/@s", "host": ["db"], "port": [6]}),
        ("postgresql://[::1]:6,two/app", {"host": ["::1", "two"], "port": [6, 5432]}),
        ("postgresql://%2Frun%2Fpg/app", {"host": ["/run/pg"], "database": "app"}),
        ("postgresql://me@:6/app?host=/run/pg", {"host": ["/run/pg"], "port": [6], "user": "me"}),
        ("postgresql://db/a?dbname=b&user=me@corp", {"database": "b", "user": "me@corp"}),
        ("postgresql:///app?host=one:6&host=two:7", {"host": ["one", "two"], "port": [6, 7]}),
        ("postgresql://db/app?hostaddr=127.0.0.2", {"host": ["127.0.0.2"]}),
        ("postgresql://db?ssl=true", {"dsn": "postgresql://?sslmode=require"}),
        ("postgresql://db?sslmode=no-verify", {"dsn": "postgresql://?sslmode=require"}),
        ("postgresql://db?connect_timeout=3&keepalives=1", {"timeout": 3}),
        ("postgresql://db?sslmode=verify-full", {"dsn": "postgresql://?sslmode=verify-full"}),
    ],
)
def test_libpq_spellings(url, expected):
    arguments = postgres_address(url).arguments
    assert {name: arguments[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("postgresql://me:hunter2/x@db/app", "percent-encode"),
        ("postgresql://me:12/hunter2@db/app", "percent-encode"),
        ("postgresql://me:12?hunter2@db/app", "percent-encode"),
        ("postgresql://db/app?password=x&hunter2", "percent-encode"),
        ("postgresql://me:hunter2@db:99999/app", "port must be"),
        ("postgresql://me:hunter2@db/app?sslmod=require", "'sslmod'; did you mean 'sslmode'"),
        ("postgresql://me:hunter2@db/app?pgbouncer=maybe", "true or false"),
        ("postgresql://me:hunter2@db/app?gssencmode=require", "not supported"),
        ("postgresql://me:hunter2@db/app?channel_binding=require&sslmode=disable", "needs TLS"),
        ("postgresql://me:hunter2@db/app?sslmode=require&sslrootcert=/absent", "no such file"),
        ("postgresql://me:hunter2@db/app?schema=", "is empty"),
        (f"postgresql://me:hunter2@db/app?schema={'s' * 64}", "63 bytes"),
        ("postgresql://me:hunter2@db/app?schema=pg_temp", "reserves"),
    ],
)
def test_bad_postgres_urls_keep_the_password_secret(url, advice):
    with pytest.raises(InvalidArgument, match=advice) as caught:
        postgres_address(url)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_an_address_prints_no_password():
    assert "hunter2" not in repr(postgres_address("postgresql://me:hunter2@db?sslpassword=hunter2"))


@pytest.mark.parametrize(
    ("query", "path", "options"),
    [
        ("options=-c%20search_path%3DQueues", ("queues",), None),
        ("options=-c+search_path%3Da,b+-c+jit%3Doff", ("a", "b"), "-c jit=off"),
        ('options=--search-path="$user",\\%20"A""b"', ("$user", 'A"b'), None),
        ("options=endpoint%3Dep-one%20-csearch_path%3Da", ("a",), "endpoint=ep-one"),
        ("currentSchema=a", ("a",), None),
        ("schema_search_path=a,public", ("a", "public"), None),
    ],
)
def test_the_search_path_is_read_as_the_server_would(query, path, options):
    address = postgres_address(f"postgresql://db/app?{query}")
    assert (address.search_path, address.settings.get("options")) == (path, options)


@pytest.mark.parametrize(
    ("place", "pooled"),
    [
        ("ep-one-pooler.us-east-2.aws.neon.tech", True),
        ("ep-one.us-east-2.aws.neon.tech", False),
        ("aws-0-eu-west-1.pooler.supabase.com:6543", True),
        ("aws-0-eu-west-1.pooler.supabase.com:5432", False),
    ],
)
def test_hosted_poolers_are_known_by_their_address(place, pooled):
    assert postgres_address(f"postgresql://me@{place}/app").pooled is pooled


def test_libpq_variables_fill_in_what_the_url_leaves_out(monkeypatch):
    monkeypatch.setenv("PGAPPNAME", "billing")
    monkeypatch.setenv("PGCONNECT_TIMEOUT", "7")
    monkeypatch.setenv("PGSSLROOTCERT", "system")
    address = postgres_address("postgresql://db/app?connect_timeout=3")
    assert (address.settings["application_name"], address.arguments["timeout"]) == ("billing", 3)
    assert address.arguments["ssl"].check_hostname


def test_a_url_for_an_encrypted_sqlite_file_is_not_opened_in_the_clear():
    with pytest.raises(InvalidArgument, match="encrypted"):
        database_kind("sqlite+pysqlcipher:///queues.db")
