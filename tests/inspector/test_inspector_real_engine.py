"""The page on a real proxy's admin port, before real vLLM."""

import httpx
from playwright.async_api import expect
from tokenizers import Tokenizer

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
