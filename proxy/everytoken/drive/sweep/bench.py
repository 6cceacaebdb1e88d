"""The load generator's command."""

import json
from pathlib import Path

from everytoken.drive.sweep.plan import Load
from everytoken.drive.sweep.prompts import TierPrompts
from everytoken.launch.command import VLLM, Launch


def bench_command(
    launch: Launch, url: str, load: Load, prompts: TierPrompts, seed: int, folder: Path
) -> list[str]:
    """`vllm bench serve` for one tier. It reads and writes in `folder`, and leaves result.json."""
    options: dict[str, object] = {
        "backend": "openai-chat",
        "base-url": url,
        "endpoint": "/v1/chat/completions",
        "model": launch.model,
        "served-model-name": launch.served_name,
        "temperature": 0,
        "num-prompts": len(prompts.prompts) or load.requests,
        "num-warmups": load.warmups,
        "max-concurrency": load.concurrency,
        "seed": seed,
        "result-filename": folder / "result.json",
    }
    for name in ("tokenizer", "tokenizer-mode"):
        if name in launch.settings:
            options[name] = launch.settings[name]
    switches = ["--save-result", "--save-detailed", "--disable-tqdm"]
    if launch.settings.get("trust-remote-code"):
        switches.append("--trust-remote-code")
    if prompts.prompts:
        file = folder / "prompts.jsonl"
        file.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in prompts.prompts))
        options |= {"dataset-name": "custom", "dataset-path": file}
        options["custom-output-len"] = load.output_tokens
        # The engine applies the chat template. The benchmark would apply it a second time.
        switches += ["--skip-chat-template", "--disable-shuffle"]
    else:
        options |= {"dataset-name": "random", "random-input-len": prompts.random_tokens}
        options["random-output-len"] = load.output_tokens
    return [*VLLM, "bench", "serve", *(f"--{k}={v}" for k, v in options.items()), *switches]
