"""The dashboard against Grafana's own models. test_prometheus.py runs its queries."""

import copy
import json
import runpy
import sys
import typing
import warnings

import pytest

from tests.deploy.programs import ROOT

if sys.version_info < (3, 11):
    pytest.skip("Grafana's SDK needs Python 3.11", allow_module_level=True)

# The SDK would rather have the second dashboard schema, which older Grafanas cannot load.
pytestmark = pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")
with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "Prefer using dashboardv2")
    from grafana_foundation_sdk.cog.encoder import JSONEncoder
    from grafana_foundation_sdk.cog.plugins import register_default_plugins
    from grafana_foundation_sdk.models import dashboard, units

BOARD = json.loads((ROOT / "dashboards/everytoken.json").read_text())
PANELS = [panel for panel in BOARD["panels"] if panel["type"] != "row"]


def conforms(value, hint):
    """Whether a value has the type that Grafana's model declares. Loading one checks none."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Union:
        return any(conforms(value, each) for each in arguments)
    if origin is typing.Literal:
        return value in arguments
    if origin is list:
        return isinstance(value, list) and all(conforms(each, arguments[0]) for each in value)
    if hasattr(hint, "__members__"):
        return value in list(hint)
    if not isinstance(value, int | float if hint is float else origin or hint):
        return False
    fields = typing.get_type_hints(type(value)) if hasattr(value, "to_json") else {}
    return all(conforms(getattr(value, name), each) for name, each in fields.items())


def valid(board):
    register_default_plugins()
    loaded = dashboard.Dashboard.from_json(board)
    # A key that the models do not know is lost on the way back.
    kept = json.loads(JSONEncoder().encode(loaded)) == board
    return kept and conforms(loaded, dashboard.Dashboard)


def test_it_validates_against_grafanas_models():
    assert valid(BOARD)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda panel: panel.update(titel="Typo"),
        lambda panel: panel["gridPos"].update(w="8"),
        lambda panel: panel["options"]["legend"].update(placement="left"),
        lambda panel: panel["fieldConfig"]["defaults"]["custom"].update(showPoints="sometimes"),
        lambda panel: panel["targets"][0].update(format="pie"),
    ],
)
def test_the_validation_notices_a_mistake(mistake):
    board = copy.deepcopy(BOARD)
    mistake(next(panel for panel in board["panels"] if panel["type"] == "timeseries"))
    assert not valid(board)


def test_the_json_is_what_the_script_builds():
    built = runpy.run_path(str(ROOT / "dashboards/build.py"))["build"]()
    assert built == BOARD, "run `python dashboards/build.py`"


@pytest.mark.parametrize("panel", PANELS, ids=lambda panel: panel["title"])
def test_a_panel_has_a_unit_and_a_description_and_follows_the_variables(panel):
    unit = panel["fieldConfig"]["defaults"]["unit"]
    assert unit in vars(units).values() or unit.startswith("suffix:")
    assert panel["description"]
    assert panel["targets"]
    for target in panel["targets"]:
        assert target["datasource"]["uid"] == panel["datasource"]["uid"] == "${datasource}"
        assert target["expr"].count("{") == target["expr"].count('instance=~"$instance"')


def test_panels_do_not_overlap():
    cells = [
        (x, y)
        for place in (panel["gridPos"] for panel in BOARD["panels"])
        for x in range(place["x"], place["x"] + place["w"])
        for y in range(place["y"], place["y"] + place["h"])
    ]
    assert len(cells) == len(set(cells))
    assert max(x for x, _ in cells) == 23
