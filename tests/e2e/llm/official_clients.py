"""Calls a server on loopback with the official OpenAI and Anthropic clients, and prints what they saw as JSON.

    official_clients.py PORT formats
    official_clients.py PORT refusal openai|anthropic KEY MAX_TOKENS MAX_RETRIES

PYTHONPATH must name target/tools/model-clients, where scripts/test installs the clients.
"""

import json
import os
import sys

import anthropic
import openai

MODEL = "big-1"
PROMPT = "Say something."
MESSAGES = [{"role": "user", "content": PROMPT}]
FORMATS_KEY = "sk-formats"
FORMATS_MAX_TOKENS = 100
# With its default timeout, Anthropic's client refuses to send a large max_tokens without streaming.
TIMEOUT_SECONDS = 60


def connect(sdk, port, key, max_retries, on_request=lambda _request: None):
    """Returns a client of the given package that raises an error if a response does not match the package's types."""
    client_class, path = (openai.OpenAI, "/v1") if sdk is openai else (anthropic.Anthropic, "")
    return client_class(
        base_url=f"http://127.0.0.1:{port}{path}",
        api_key=key,
        max_retries=max_retries,
        timeout=TIMEOUT_SECONDS,
        http_client=sdk.DefaultHttpxClient(trust_env=False, event_hooks={"request": [on_request]}),
        _strict_response_validation=True,
    )


def summary(text, usage, chunks=0):
    return {"text": text, "usage": usage.to_dict() if usage else None, "chunks": chunks}


def chat(client, max_tokens):
    completion = client.chat.completions.create(model=MODEL, messages=MESSAGES, max_completion_tokens=max_tokens)
    return summary(completion.choices[0].message.content, completion.usage)


def chat_stream(client, max_tokens):
    """Does not ask for usage, and so fails on a chunk without choices, as many applications would."""
    chunks = list(
        client.chat.completions.create(model=MODEL, messages=MESSAGES, max_completion_tokens=max_tokens, stream=True)
    )
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    return summary(text, next((chunk.usage for chunk in chunks if chunk.usage), None), len(chunks))


def responses(client, max_tokens):
    response = client.responses.create(model=MODEL, input=PROMPT, max_output_tokens=max_tokens)
    return summary(response.output_text, response.usage)


def responses_stream(client, max_tokens):
    events = list(client.responses.create(model=MODEL, input=PROMPT, max_output_tokens=max_tokens, stream=True))
    text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    usage = next((event.response.usage for event in events if event.type == "response.completed"), None)
    return summary(text, usage, len(events))


def embeddings(client):
    # The client asks for base64 by default, which its own strict validation rejects.
    return summary("", client.embeddings.create(model=MODEL, input=PROMPT, encoding_format="float").usage)


def messages(client, max_tokens):
    message = client.messages.create(model=MODEL, messages=MESSAGES, max_tokens=max_tokens)
    return summary("".join(block.text for block in message.content if block.type == "text"), message.usage)


def messages_stream(client, max_tokens):
    with client.messages.stream(model=MODEL, messages=MESSAGES, max_tokens=max_tokens) as stream:
        # The client drops pings, and adds events of its own that are not counted here.
        events = [event for event in stream if event.type.startswith(("message_", "content_block_"))]
        return summary(stream.get_final_text(), stream.get_final_message().usage, len(events))


def formats(port):
    openai_client, anthropic_client = (connect(sdk, port, FORMATS_KEY, max_retries=0) for sdk in (openai, anthropic))
    return {
        "chat": chat(openai_client, FORMATS_MAX_TOKENS),
        "chat_stream": chat_stream(openai_client, FORMATS_MAX_TOKENS),
        "responses": responses(openai_client, FORMATS_MAX_TOKENS),
        "responses_stream": responses_stream(openai_client, FORMATS_MAX_TOKENS),
        "embeddings": embeddings(openai_client),
        "messages": messages(anthropic_client, FORMATS_MAX_TOKENS),
        "messages_stream": messages_stream(anthropic_client, FORMATS_MAX_TOKENS),
    }


def refusal(port, vendor, key, max_tokens, max_retries):
    """Makes one call, and describes the response to its last attempt."""
    sdk, call = {"openai": (openai, chat), "anthropic": (anthropic, messages)}[vendor]
    attempts = []
    try:
        call(connect(sdk, port, key, int(max_retries), attempts.append), int(max_tokens))
    except sdk.APIStatusError as error:
        return {
            "exception": type(error).__name__,
            "status": error.status_code,
            "body": error.body,
            "retry_after": error.response.headers.get("retry-after"),
            "attempts": len(attempts),
        }
    return {"exception": None, "status": 200, "body": None, "retry_after": None, "attempts": len(attempts)}


def main():
    port, scenario, *arguments = sys.argv[1:]
    # The clients read keys, headers and proxies from the environment, and a developer's own must have no effect.
    os.environ.clear()
    print(json.dumps({"formats": formats, "refusal": refusal}[scenario](int(port), *arguments)))


if __name__ == "__main__":
    main()
