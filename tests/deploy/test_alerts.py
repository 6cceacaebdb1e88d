import re
from pathlib import Path

import yaml

from tests.deploy.programs import ROOT, output, program

CASES = Path(__file__).with_name("alerts.yml")
GROUPS = yaml.safe_load((ROOT / "deploy/prometheus/rules.yml").read_text())["groups"]
ALERTS = {rule["alert"]: rule for group in GROUPS for rule in group["rules"] if "alert" in rule}


def test_the_config_and_rules_load():
    checked = output(
        program("promtool"), "check", "config", ROOT / "deploy/prometheus/prometheus.yml"
    )
    assert "1 rule files found" in checked


def test_alerts_fire_and_stay_quiet_as_the_cases_say():
    assert "SUCCESS" in output(program("promtool"), "test", "rules", CASES)


def test_every_alert_has_a_firing_case_a_quiet_case_and_a_line_in_the_manual():
    cases = yaml.safe_load(CASES.read_text())["tests"]
    seen = {(c["alertname"], "exp_alerts" in c) for each in cases for c in each["alert_rule_test"]}
    assert seen == {(alert, fires) for alert in ALERTS for fires in (True, False)}
    manual = (ROOT / "docs/monitoring.md").read_text()
    assert [alert for alert in ALERTS if f"`{alert}`" not in manual] == []


def test_every_alert_links_to_its_part_of_the_runbook():
    _, *parts = re.split(r"^## ", (ROOT / "docs/runbook.md").read_text(), flags=re.M)
    linked = {f"docs/runbook.md#{p.splitlines()[0].lower().replace(' ', '-')}": p for p in parts}
    for name, rule in ALERTS.items():
        assert f"`{name}`" in linked[rule["annotations"]["runbook_url"]]
