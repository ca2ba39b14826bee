"""A Django site with the stock LoginView, and the settings that the guide gives for it."""

import os
from pathlib import Path
from typing import Any

from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.urls import path

import django_setup

guide = (Path(__file__).parents[3] / "docs/python.md").read_text()
from_guide: dict[str, Any] = {"MIDDLEWARE": [*django_setup.MIDDLEWARE, "django.middleware.csrf.CsrfViewMiddleware"]}
exec(guide.split("```python\n")[1].split("```")[0], from_guide)

django_setup.configure(
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": os.environ["DATABASE"]}},
    MIDDLEWARE=from_guide["MIDDLEWARE"],
    ROOT_URLCONF=__name__,
    TIDEGATE=from_guide["TIDEGATE"] | {"url": os.environ["CHECK_URL"], "timeout": 30},
)

# These need a configured Django.
from django.contrib.auth.models import User  # noqa: E402
from django.contrib.auth.views import LoginView  # noqa: E402
from django.core.management import call_command  # noqa: E402

urlpatterns = [path("accounts/login/", LoginView.as_view())]
wsgi, asgi = get_wsgi_application(), get_asgi_application()

if __name__ == "__main__":
    call_command("migrate", verbosity=0)
    for name in ("ada", "grace"):
        User.objects.create_user(name, password="right")
