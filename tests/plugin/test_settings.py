import pytest

from everytoken_engine.settings import ATTENTION, EIGHT_BIT, EXACT, Request, read_request


@pytest.mark.parametrize("value", [None, "", "off", " OFF "])
def test_nothing_is_asked_for_by_default(value):
    assert not read_request({} if value is None else {"EVERYTOKEN_KERNELS": value})


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("auto", Request(EXACT, timed=True)),
        ("all", Request(EXACT)),
        ("auto,-fusions", Request((*EXACT[:-2], "replays"), timed=True)),
        ("linear, prefill_attention", Request(("prefill_attention", "linear"))),
    ],
)
def test_kernels_never_include_a_change_of_precision(value, expected):
    assert read_request({"EVERYTOKEN_KERNELS": value}) == expected


def test_each_precision_setting_works_alone():
    assert read_request({"EVERYTOKEN_KV_CACHE": "int8"}) == Request(ATTENTION, int8_cache=True)
    assert read_request({"EVERYTOKEN_PREFILL": "fp8"}) == Request((EIGHT_BIT,), prefill="fp8")


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"EVERYTOKEN_KERNELS": "atention"}, "'atention'.*prefill_attention"),
        ({"EVERYTOKEN_KERNELS": "-fusions"}, "begin it with auto"),
        ({"EVERYTOKEN_KERNELS": EIGHT_BIT}, "It takes"),
        ({"EVERYTOKEN_KV_CACHE": "fp8"}, "takes off or int8"),
        ({"EVERYTOKEN_PREFILL": "1"}, "takes off or int8 or fp8"),
        ({"EVERYTOKEN_KV_CACHE": "int8", "EVERYTOKEN_KERNELS": "all,-decode_attention"}, "both"),
    ],
)
def test_a_mistake_is_named(env, message):
    with pytest.raises(ValueError, match=message):
        read_request(env)
