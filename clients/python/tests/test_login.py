"""Tests Django's own login view against the policies that `tidegate init login` writes."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest
import urllib3

from servers import BINARY, TESTS, Tidegate, start_site

pytestmark = pytest.mark.parametrize("app", ["login_site:wsgi", "login_site:asgi"])


class LoginForm:
    def __init__(self, url: str) -> None:
        self._url, page = url, urllib3.request("GET", url, timeout=60)
        self._cookie, self._token = page.headers["set-cookie"].split(";")[0], page.data.decode()

    def post(self, *names: str, password: str = "wrong", multipart: bool = False) -> urllib3.BaseHTTPResponse:
        fields = [("csrfmiddlewaretoken", self._token), ("password", password), *(("username", name) for name in names)]
        headers = {"cookie": self._cookie, "accept": "text/html"}
        with urllib3.PoolManager(retries=False) as pool:
            return pool.request_encode_body("POST", self._url, fields, headers, encode_multipart=multipart)


@pytest.fixture(scope="module")
def database(tmp_path_factory: pytest.TempPathFactory) -> str:
    path = str(tmp_path_factory.mktemp("django") / "db")
    variables = os.environ | {"DATABASE": path, "CHECK_URL": "http://127.0.0.1"}
    subprocess.run([sys.executable, TESTS / "login_site.py"], env=variables, check=True)
    return path


@contextmanager
def login_form(app: str, database: str, folder: Path, *init: str) -> Iterator[LoginForm]:
    subprocess.run([BINARY, "init", "login", "--dir", folder, *init], check=True)
    with (
        Tidegate(folder / "policy.yaml") as tidegate,
        start_site(app, CHECK_URL=tidegate.url, DATABASE=database) as site,
    ):
        yield LoginForm(f"{site.url}/accounts/login/")


def test_the_django_starter_refuses_and_then_bans_a_guesser(app: str, database: str, tmp_path: Path) -> None:
    with login_form(app, database, tmp_path, "--app", "django") as form:
        # Django reads all of these as one name.
        guesses = [form.post(" " * n + "ada" + "\x1f" * n, multipart=n % 2 == 0) for n in range(31)]
        assert [guess.status for guess in guesses] == [200] * 5 + [429] * 26
        assert b"Too many login attempts." in guesses[5].data
        assert b"You can try again in 15 minutes." in guesses[5].data
        assert guesses[-1].headers["retry-after"] == "1800"

        assert form.post("nobody", "ada", password="right").status == 400
        assert form.post(" " * 100_000 + "ada", password="right").status == 400
        assert {form.post("grace", password="right").status for _ in range(20)} == {302}


def test_the_generic_starter_counts_only_wrong_passwords(app: str, database: str, tmp_path: Path) -> None:
    with login_form(app, database, tmp_path, "--path", "/accounts/login/") as form:
        assert {form.post("ada", password="right").status for _ in range(20)} == {302}
        assert [form.post("ada").status for _ in range(11)] == [200] * 10 + [429]
