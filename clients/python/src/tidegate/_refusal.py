"""Builds the response that a refused end user gets. It names no rule and no limit."""

import html
import json
import math
import re
from typing import NamedTuple

from ._decision import Decision

_WEIGHT = re.compile(r";\s*q=([01](?:\.[0-9]*)?)")
_PAGE = """<!doctype html>
<html lang="en">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{message}</title>
<body style="font-family: system-ui, sans-serif; max-width: 36em; margin: 4em auto; padding: 0 1em">
<h1>{message}</h1>
<p>{wait}</p>
"""


class Refusal(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


def build_refusal(decision: Decision, accept: str) -> Refusal:
    headers = {**decision.headers, "cache-control": "no-store"}
    is_browser = _preference(accept, "text/html") > max(_preference(accept, "application/json"), (0, 3))
    if decision.redirect and is_browser:
        return Refusal(303, headers | {"location": decision.redirect}, b"")
    if decision.body is not None:
        content_type, body = decision.content_type or "application/json", decision.body
    elif is_browser:
        content_type = "text/html; charset=utf-8"
        body = _PAGE.format(message=html.escape(decision.message), wait=_describe_wait(decision))
    else:
        wait = {} if decision.retry_after is None else {"retry_after": decision.retry_after}
        content_type = "application/json"
        body = json.dumps({"error": decision.verdict, "message": decision.message, **wait})
    return Refusal(decision.status, headers | {"content-type": content_type}, body.encode())


def _preference(accept: str, media_type: str) -> tuple[float, int]:
    """Returns the weight that `Accept` gives a media type, and how specifically it names the type."""
    ranges = {entry.partition(";")[0].strip(): entry for entry in accept.lower().split(",")}
    for specificity, name in [(3, media_type), (2, media_type.partition("/")[0] + "/*"), (1, "*/*")]:
        if name in ranges:
            return (float(weight[1]) if (weight := _WEIGHT.search(ranges[name])) else 1), specificity
    return 0, 0


def _describe_wait(decision: Decision) -> str:
    seconds = decision.retry_after
    if not seconds or str(seconds) in decision.message:
        return ""
    units = [("day", 86400), ("hour", 3600), ("minute", 60)]
    unit, length = next(((unit, length) for unit, length in units if seconds >= 2 * length), ("second", 1))
    count = math.ceil(seconds / length)
    return f"You can try again in {count} {unit}{'' if count == 1 else 's'}."
