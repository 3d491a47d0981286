"""Only the operator gets in."""

import os
import time

import httpx
import pytest
from hosted import _serving

from homebody.server import api
from homebody.server.console import Login

PAGES = [f"/console{p}" for p in ("", "/apps", "/tasks", "/tasks/0", "/health", "/attestation")]


@pytest.fixture
def another(host):
    """Starts one more server on the same database."""

    def start(login):
        world = host.world
        return _serving(api.create_app(host.settings, world.enclave, [], world.trust, (), login))

    return start


def ask(url, method="GET", session=None, headers=(), **options):
    headers = dict(headers) | ({"Cookie": f"homebody-console={session}"} if session else {})
    return httpx.request(method, url, headers=headers, trust_env=False, **options)


def log_in(url, secret, **options):
    return ask(f"{url}/console/login", "POST", data={"secret": secret}, **options)


@pytest.mark.parametrize("path", PAGES)
def test_no_page_opens_without_a_true_session(host, path):
    expires, signature = host.login.issue("session").split(".")
    false = [
        None,
        host.token,
        host.login.issue("link"),
        Login(os.urandom(32)).issue("session"),
        f"{int(expires) + 1}.{signature}",
    ]
    for session in false:
        reply = ask(host.url + path, "GET", session, {"Authorization": f"Bearer {host.token}"})
        assert (reply.status_code, reply.headers["location"]) == (303, "/console/login")
    assert ask(host.url + path, session=f"{expires}.{signature}").status_code in (200, 404)


@pytest.mark.parametrize(("purpose", "seconds"), [("session", 8 * 3600), ("link", 300)])
def test_a_pass_expires(monkeypatch, purpose, seconds):
    login, now = Login(os.urandom(32)), 1_800_000_000
    monkeypatch.setattr(time, "time", lambda: now)
    issued = login.issue(purpose)
    now += seconds - 1
    assert login.admits(purpose, issued)
    now += 1
    assert not login.admits(purpose, issued)


def test_a_session_does_not_renew_itself_as_a_link(host):
    reply = ask(f"{host.url}/console/enter", params={"link": host.login.issue("session")})
    assert (reply.status_code, reply.headers.get("set-cookie")) == (403, None)


@pytest.mark.parametrize("tls", [False, True])
def test_one_servers_session_opens_another_with_the_same_secret(host, another, tls):
    with another(Login(host.login.secret, tls)) as url:
        cookie = log_in(url, f" {host.login.secret.hex()}\n").headers["set-cookie"]
    session, *flags = cookie.removeprefix("homebody-console=").split("; ")
    assert {"HttpOnly", "SameSite=strict", "Path=/console", "Max-Age=28800"} <= set(flags)
    assert ("Secure" in flags) == tls
    reply = ask(f"{host.url}/console", session=session)
    assert reply.status_code == 200
    assert "frame-ancestors 'none'" in reply.headers["content-security-policy"]
    assert reply.headers["cache-control"] == "no-store"


def test_guessing_is_limited_and_then_even_the_secret_waits(host, another, monkeypatch):
    class Stopped:
        monotonic = staticmethod(lambda: 0.0)

    monkeypatch.setattr("homebody.server.limits.time", Stopped)
    with another(host.login) as url:
        guesses = ["", "é\0", host.token, *"abcdefg"]
        assert [log_in(url, each).status_code for each in guesses] == [403] * 10
        reply = log_in(url, host.login.secret.hex())
    assert (reply.status_code, reply.headers["retry-after"]) == (429, "6")
    assert "set-cookie" not in reply.headers


@pytest.mark.parametrize("path", ["login", "logout"])
def test_another_sites_form_is_refused(host, path):
    sent = {"headers": {"Sec-Fetch-Site": "same-site"}, "data": {"secret": host.login.secret.hex()}}
    reply = ask(f"{host.url}/console/{path}", "POST", **sent)
    assert (reply.status_code, reply.headers.get("set-cookie")) == (403, None)


def test_there_is_no_console_without_a_secret(another):
    with another(None) as url:
        assert {ask(url + path).status_code for path in (*PAGES, "/console/login")} == {404}


def test_the_console_is_no_part_of_the_api(operator):
    assert "console" not in operator.get("/openapi.json").text
    assert operator.get("/v1/business/tasks").status_code == 401
    assert {operator.post(path).status_code for path in PAGES} == {405}
