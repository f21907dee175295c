"""The Grafana dashboard's queries are valid PromQL over metrics that the admin listener serves."""

import json
import re
import subprocess
from contextlib import closing

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.admin.conftest import new_admin  # noqa: F401
from tests.support.tools import ROOT, require_program

pytestmark = pytest.mark.slow

DASHBOARD = (ROOT / "etc/grafana-dashboard.json").read_text()
SAMPLE_SUFFIXES = {"counter": "_total", "histogram": "_bucket"}


def test_every_metric_name_exists(new_hub, new_admin):  # noqa: F811
    with closing(new_admin(new_hub()).log_in()) as client:
        families = text_string_to_metric_families(client.get("/metrics").raise_for_status().text)
    served_names = {family.name + SAMPLE_SUFFIXES.get(family.type, "") for family in families}
    used_names = set(re.findall(r"\b(?:a2a_bridge|process)_\w+", DASHBOARD))
    assert len(used_names) > 10
    assert used_names <= served_names


def test_every_query_parses(tmp_path):
    queries = [
        target["expr"] for panel in json.loads(DASHBOARD)["panels"] for target in panel.get("targets", [])
    ]
    rules = [
        {"record": f"query_{index}", "expr": query.replace("$__rate_interval", "5m")}
        for index, query in enumerate(queries)
    ]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    subprocess.run([require_program("promtool"), "check", "rules", tmp_path / "rules.yaml"], check=True)
