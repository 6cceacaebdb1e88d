"""The attention backend. Here a backend chooses its cache's shape, so it takes the kernels'."""

from everytoken_engine.compat.cpu.attention import TorchAttention, TorchAttentionBackend


class Backend(TorchAttentionBackend):
    accept_output_buffer = True

    @staticmethod
    def get_impl_cls() -> type[TorchAttention]:
        return TorchAttention

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_size: int,
        cache_dtype_str: str = "auto",
    ) -> tuple[int, ...]:
        return num_blocks, 2, block_size, num_kv_heads, head_size
