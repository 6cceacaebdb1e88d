"""The page on a real proxy's admin port, before real vLLM."""

import httpx
import pytest
from playwright.async_api import expect
from tokenizers import Tokenizer

from tests.inspector.browsing import point_at_steps
from tests.inspector.fakes import saved_run
from tests.support.proxy import running_proxy
from tests.support.real_engine import model_folder

END_OF_REASONING, END_OF_TURN = 14, 2


async def test_real_tokens_are_shown_by_name(page, real_engine_with_parsers):
    tokenizer = Tokenizer.from_file(str(model_folder() / "tokenizer.json"))
    reasoning, answer = (tokenizer.encode(text).ids for text in ("A greeting.", "<b>Hi</b> 好"))
    script = [*reasoning, END_OF_REASONING, *answer, END_OF_TURN]
    request = {
        "model": real_engine_with_parsers.model,
        "messages": [{"role": "user", "content": "Say hi."}],
        "stream": True,
        "vllm_xargs": {"script": ",".join(map(str, script))},
    }
    with running_proxy(real_engine_with_parsers.url) as proxy:
        async with httpx.AsyncClient(trust_env=False, timeout=300) as client:
            response = await client.post(f"{proxy.url}/v1/chat/completions", json=request)
            assert "<|im_end|>" not in response.text
            assert (await client.get(f"{proxy.url}/api/requests")).status_code == 404
        await page.goto(f"{proxy.admin_url}/#request={response.headers['x-request-id']}")

        tokens = page.locator("#tokens .token")
        await expect(tokens.last).to_have_text("<|im_end|>")
        texts = await tokens.all_text_contents()
        assert len(texts) == len(script)
        assert "".join(texts) == "A greeting.</think><b>Hi</b> 好<|im_end|>"
        await expect(page.locator(".boundary")).to_contain_text("The answer begins")
        await expect(page.locator("#tiers tbody td").first).to_have_text("0-4K")


@pytest.mark.both_vllms
async def test_a_real_prefill_is_blamed_live_and_from_the_traces(
    page, real_engine, tmp_path, admin
):
    flags = ("--tenant", "user", "--trace-dir", tmp_path)
    with running_proxy(real_engine.url, *flags, env={"EVERYTOKEN_STEPS_KEY": "tests"}) as proxy:
        async with httpx.AsyncClient(base_url=proxy.url, trust_env=False, timeout=300) as client:

            def body(tenant, text, **more):
                messages = [{"role": "user", "content": text}]
                return {"model": real_engine.model, "messages": messages, "user": tenant, **more}

            route = "/v1/chat/completions"
            chat = body("chat", "Tell a story.", stream=True, max_tokens=1500, ignore_eos=True)
            async with client.stream("POST", route, json=chat) as stream:
                lines = stream.aiter_lines()
                for _ in range(40):
                    await anext(lines)
                long = body("batch", f"{tmp_path.name} {'word ' * 1500}", max_tokens=1)
                answer_id = (await client.post(route, json=long)).json()["id"]
                await lines.aclose()
            too_long = await client.post(route, json=body("chat", "word " * 50_000))
            unknown = await client.post(route, json={**body("chat", "Hi"), "model": "none"})

        async def look(url):
            await page.goto(url)
            await expect(page.locator("#method")).to_contain_text("from the engine's")
            await expect(page.locator("#pairs li").first).to_contain_text("batch → chat")
            await page.locator("#incidents li", has_text="(batch)").locator("a").click()
            await expect(page.locator("#pairs li").first).to_contain_text("batch → chat")
            await point_at_steps(page, 0.5)
            await expect(page.locator("#time-readout")).to_contain_text("(batch)")
            await page.goto(f"{url}#request={answer_id}")
            await expect(page.locator("#cost")).to_contain_text(": chat ")
            for refused, words in ((too_long, "too long"), (unknown, "does not know the model")):
                await page.goto(f"{url}#request={refused.headers['x-request-id']}")
                await expect(page.locator("#notes")).to_contain_text(words)

        await look(f"{proxy.admin_url}/")
    with saved_run(tmp_path) as admin.saved:
        await look(admin.url)
