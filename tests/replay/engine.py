"""A small model of vLLM: a chat template, a prefix cache, a batch limit, and all four routes."""

import asyncio
import json
import random
import time

from tests.support.fake_engine import DONE, FakeEngine, chat_event, event

START, END = 1, 2
BLOCK = 16
_FIRST_LETTER = 1000


def encode(text):
    return [_FIRST_LETTER + byte for byte in text.encode(errors="replace")]


def decode(ids):
    return "".join(chr(32 + (token - _FIRST_LETTER - 32) % 95) for token in ids if token > END)


def template(messages):
    ids = []
    for message in messages:
        content = message.get("content") or ""
        if not isinstance(content, str):
            content = "".join(part.get("text") or json.dumps(part) for part in content)
        ids += [START, *encode(message.get("role", "") + content), END]
    return [*ids, START, *encode("assistant")]


def logprob_of(token):
    return -(token % 64) / 8


class Model:
    """A handler for `FakeEngine`. `served` lists each request's call, ids and times."""

    def __init__(self, *, prefill_s=0.0, slots=1000, answer_tokens=24, step_s=0.0, is_new=False):
        self.prefill_s, self.step_s, self.answer_tokens = prefill_s, step_s, answer_tokens
        self.is_new = is_new  # as in vLLM 0.35, /v1/messages takes a salt and counts its hits
        self.cache = set()
        self.served = []
        self._slots = asyncio.Semaphore(slots)

    def _blocks(self, ids, salt):
        return [(salt, *ids[:end]) for end in range(BLOCK, len(ids) + 1, BLOCK)]

    def _generate(self, fields, prompt):
        limit = fields.get("max_tokens") or fields.get("max_output_tokens") or 1000
        if allowed := fields.get("allowed_token_ids"):
            return allowed[:1] * limit
        letters = random.Random(str(prompt)).choices("abcdefghij ", k=self.answer_tokens - 1)
        return [*encode("".join(letters)), END][:limit]

    async def __call__(self, call):
        fields = call.json
        if fields.get("model") != "m" and not fields.get("any_model"):
            return await call.reply({"error": {"message": "no such model"}}, 404)
        given = fields.get("prompt") or fields.get("messages") or fields["input"]
        if "system" in fields:
            given = [{"role": "system", "content": fields["system"]}, *given]
        if isinstance(given, str):
            prompt = encode(given)
        else:
            prompt = given if "prompt" in fields else template(given)
        salt = (
            None if call.target == "/v1/messages" and not self.is_new else fields.get("cache_salt")
        )
        output = self._generate(fields, prompt)
        call.cached = BLOCK * sum(block in self.cache for block in self._blocks(prompt[:-1], salt))
        call.prompt, call.output, call.arrived_s = prompt, output, time.monotonic()
        self.served.append(call)
        self.cache.update(self._blocks(prompt + output[:-1], salt))
        async with self._slots:
            await asyncio.sleep(self.prefill_s)
        route = call.target.rsplit("/", 1)[1]
        await {"responses": self._respond, "messages": self._message}.get(route, self._complete)(
            call
        )

    async def _stream(self, call, events):
        await call.start()
        for one in events:
            call.ended_s = time.monotonic()
            await call.send(one)
            await asyncio.sleep(self.step_s)
        await call.end()

    async def _complete(self, call):
        fields, is_chat = call.json, "chat" in call.target
        wants_ids = fields.get("return_token_ids")
        prompt_ids = call.prompt if wants_ids else None

        def choice(ids, *, first=True, last=True):
            logprobs = None
            if fields.get("logprobs") is True:
                logprobs = {"content": [{"token": "", "logprob": logprob_of(t)} for t in ids]}
            elif fields.get("logprobs") is not None and not is_chat:
                logprobs = {"token_logprobs": [logprob_of(token) for token in ids]}
            key = "delta" if fields.get("stream") else "message"
            text = {key: {"content": decode(ids)}} if is_chat else {"text": decode(ids)}
            reason = ("stop" if ids[-1] == END else "length") if last else None
            own = {} if is_chat else {"prompt_token_ids": prompt_ids if first else None}
            rest = {"logprobs": logprobs, "finish_reason": reason, **own}
            return {"index": 0, **text, **rest, "token_ids": ids if wants_ids else None}

        usage = {"prompt_tokens": len(call.prompt), "completion_tokens": len(call.output)}
        usage["prompt_tokens_details"] = {"cached_tokens": call.cached} if call.cached else None
        if not fields.get("stream"):
            whole = {"model": "m", "choices": [choice(call.output)], "usage": usage}
            return await call.reply(whole | ({"prompt_token_ids": prompt_ids} if is_chat else {}))
        opening = {"index": 0, "delta": {"role": "assistant", "content": ""}, "logprobs": None}
        events = [chat_event([opening], prompt_token_ids=prompt_ids)] if is_chat else []
        for at, token in enumerate(call.output, 1):
            events.append(chat_event([choice([token], first=at == 1, last=at == len(call.output))]))
        if (fields.get("stream_options") or {}).get("include_usage"):
            events.append(chat_event([], usage=usage))
        await self._stream(call, [*events, DONE])

    async def _respond(self, call):
        fields = call.json
        wants = "message.output_text.logprobs" in fields.get("include", ())

        def logprobs(ids):
            return [{"token": "", "logprob": logprob_of(token)} for token in ids if wants]

        def raw(ids):
            message = {"message": decode(ids), "tokens": ids, "type": "raw_message_tokens"}
            message = json.dumps(message) if fields.get("stream") else message
            return [message] if fields.get("enable_response_messages") else None

        part = {"text": decode(call.output), "logprobs": logprobs(call.output) or None}
        usage = {"input_tokens": len(call.prompt), "output_tokens": len(call.output)}
        response = {"model": "m", "output": [{"content": [part]}], "status": "completed"}
        response |= {"top_logprobs": 0 if wants else None, "usage": usage}
        response |= {"input_messages": raw(call.prompt), "output_messages": raw(call.output)}
        if not fields.get("stream"):
            return await call.reply(response)
        kind = "response.output_text.delta"
        events = [
            {"delta": decode([t]), "logprobs": logprobs([t]), "type": kind} for t in call.output
        ]
        events.append({"response": response, "type": "response.completed"})
        await self._stream(call, map(event, events))

    async def _message(self, call):
        usage = {"input_tokens": len(call.prompt), "output_tokens": len(call.output)}
        if self.is_new:
            usage["input_tokens"] -= call.cached
            usage["cache_read_input_tokens"] = call.cached
        events = [
            {"type": "message_start", "message": {"model": "m", "usage": usage}},
            {"type": "content_block_delta", "delta": {"text": decode(call.output)}},
            {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage},
            {"type": "message_stop"},
        ]
        await self._stream(call, map(event, events))


def modelled_engine(**settings):
    engine = FakeEngine(Model(**settings))
    engine.version = "0.35.0" if engine.handler.is_new else engine.version
    return engine
