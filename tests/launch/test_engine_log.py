"""What `serve` makes of the engine's log."""

from everytoken.launch.log import FIRST_PHASE, EngineLog


def test_the_proof_is_a_phase_and_a_restart_on_stock_begins_them_again():
    log, phases = EngineLog(), []
    for text in (
        "init engine (profile, create kv cache, warmup model) took 9 s",
        "everytoken: proving the whole model",
        "everytoken: kernels in use: none, because it failed its proof. Starting stock",
        "Starting to load model m",
    ):
        log.add(f"(EngineCore pid=7) INFO 01-01 00:00:00 [a.py:1] {text}\n")
        phases.append(log.phase)
    assert phases[1:] == [
        "proving the kernels against stock",
        FIRST_PHASE,
        "fetching and loading the weights",
    ]


def test_a_warning_that_follows_the_error_is_no_part_of_it():
    log = EngineLog()
    log.add("IndexError: list index out of range")
    log.add("/lib/resource_tracker.py:254: UserWarning: a leaked semaphore")
    assert log.cause(1) == "IndexError: list index out of range"
