"""vLLM's engine core before it is ready: its own scheduler, a step at a time, and its workers."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class Fed(NamedTuple):
    """One request's part in a step."""

    request: str
    rows: int  # of logits: one, and one for each draft
    length: int  # its tokens before the step
    gained: tuple[int, ...]  # none while its prompt is still being read


class Core:
    def __init__(self, core: Any) -> None:
        self._core = core
        self._requests: dict[str, Any] = {}

    def ask_workers(self, work: Callable[..., T], *arguments: object) -> T:
        """Each is given to `work`, before the arguments. Returns the first rank's answer."""
        answers: list[T] = self._core.model_executor.collective_rpc(work, args=arguments)
        return answers[0]

    def submit(self, name: str, prompt: Sequence[int], *, new_tokens: int, salt: str) -> None:
        """A greedy request. Only those with the same salt share the prefix cache."""
        from vllm import SamplingParams
        from vllm.v1.request import Request

        self._requests[name] = Request(
            request_id=name,
            prompt_token_ids=list(prompt),
            sampling_params=SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True),
            pooling_params=None,
            cache_salt=salt,
            block_hasher=self._core.request_block_hasher,
        )
        self._core.scheduler.add_request(self._requests[name])

    def is_open(self, name: str) -> bool:
        return not self._requests[name].is_finished()

    def abort(self, names: Collection[str]) -> None:
        self._core.abort_requests(list(names))

    def step(self) -> list[Fed]:
        """In the order of the step's logits. The core's own loop would overlap it with the next."""
        scheduler, executor = self._core.scheduler, self._core.model_executor
        planned = scheduler.schedule()
        drafts = {name: len(ids) for name, ids in planned.scheduled_spec_decode_tokens.items()}
        output = executor.execute_model(planned, non_block=True).result()
        if output is None:
            output = executor.sample_tokens(None, non_block=True).result()
        names = list(output.req_ids)
        before = [self._requests[name].num_tokens for name in names]
        scheduler.update_from_output(planned, output)
        self._core.post_step(bool(names))
        return [
            Fed(
                request=name,
                rows=1 + drafts.get(name, 0),
                length=length,
                gained=tuple(map(int, self._requests[name].all_token_ids[length:])),
            )
            for name, length in zip(names, before, strict=True)
        ]

    def forget(self) -> None:
        """Leave no request in the workers, no block in the prefix cache, and no count of either."""
        self.abort(self._requests)
        self.step()
        self._core.scheduler.reset_prefix_cache()
        self._core.scheduler.make_stats()
        self._requests.clear()
