"""Prints the OpenAI SDK's version, and what it gets from each URL given."""

import json
import sys

import openai


def answers(url):
    sdk = openai.OpenAI(base_url=f"{url}/v1", api_key="k", max_retries=0)
    ask = {"model": "m", "temperature": 0}
    messages = [{"role": "user", "content": "Say hi."}]
    with sdk.chat.completions.stream(**ask, messages=messages, max_tokens=8) as chat:
        said = "".join(event.delta for event in chat if event.type == "content.delta")
    completion = sdk.completions.create(**ask, prompt="One, two,", max_tokens=8, stream=True)
    text = "".join(chunk.choices[0].text for chunk in completion)
    response = sdk.responses.create(**ask, input="Say hi.", max_output_tokens=8, stream=True)
    return [said, text, "".join(getattr(event, "delta", "") for event in response)]


if __name__ == "__main__":
    print(json.dumps([openai.__version__, *map(answers, sys.argv[1:])]))
