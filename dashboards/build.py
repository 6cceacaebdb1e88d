"""Writes everytoken.json, the Grafana dashboard. Run `python dashboards/build.py` after an edit."""

import json
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from grafana_foundation_sdk.builders import common, dashboard, heatmap, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as common_model
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models import heatmap as heatmap_model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = common_model.DataSourceRef(type_val="prometheus", uid="${datasource}")
INSTANCE = 'instance=~"$instance"'
PROXY = f'model=~"$model", {INSTANCE}'
PROCESS = f'job="everytoken", {INSTANCE}'
ENGINE = f'model_name=~"$model", {INSTANCE}'
JUDGED = 'result!="unknown"'
TTFT = "everytoken_time_to_first_token_seconds"
TPOT = "everytoken_time_per_output_token_seconds"
STEP, RANGE = "$__rate_interval", "$__range"

COLOURS = {
    "ok": "green",
    "met": "green",
    "missed": "red",
    "unknown": "orange",
    "cancelled": "blue",
    "client_error": "yellow",
    "engine_error": "red",
    "truncated": "dark-red",
    "timeout": "orange",
    "rejected": "purple",
}


def rate(counter: str, labels: str = PROXY, *, by: str = "", window: str = STEP) -> str:
    return f"sum{f' by ({by}) ' if by else ''}(rate({counter}{{{labels}}}[{window}]))"


def samples(histogram: str, *, by: str, window: str = STEP) -> str:
    """The samples that each bucket gained in the window.

    A tier's series appear with its first requests already counted, and `increase` cannot see those.
    They are the cold ones that decide a P99, so a series that began in the window counts whole.
    That holds only if the proxy did not restart, and was scraped before the series began: otherwise
    a new Prometheus would take a proxy's whole past for one window.
    """
    series = f"{histogram}_bucket{{{PROXY}}}"
    requests = f"everytoken_requests_total{{{INSTANCE}}}"
    return (
        f"sum by ({by}) (\n"
        f"  (last_over_time({series}[{window}]) unless {series} offset {window})\n"
        f"    and on (instance) changes(process_start_time_seconds{{{PROCESS}}}[{window}]) == 0\n"
        f"    and on (instance) (\n"
        f"      everytoken_engine_up{{{INSTANCE}}} offset {window}\n"
        f"      or sum by (instance) (min_over_time({requests}[{window}])) == 0\n"
        f"    )\n"
        f"  or increase({series}[{window}])\n"
        f")"
    )


def quantile(q: float, histogram: str, *, by: str, window: str = STEP) -> str:
    """Buckets are summed first: percentiles of replicas cannot be averaged.

    `>= 0` drops the NaN of a tier that had no request.
    """
    return f"histogram_quantile({q}, {samples(histogram, by=f'le, {by}', window=window)}) >= 0"


def share(part: str, whole: str) -> str:
    """A part that has never happened has no series, and counts as 0."""
    return f"({part} or 0 * {whole}) / ({whole} > 0)"


def limit(metric: str) -> str:
    return f'min(everytoken_slo_limit_seconds{{metric="{metric}", {INSTANCE}}})'


def worst_tier(name: str, metric: str) -> str:
    return f"max({quantile(0.99, name, by='tier', window=RANGE)}) / {limit(metric)}"


def by_tier(name: str) -> dict[str, str]:
    return {f"P{p} {{{{tier}}}}": quantile(p / 100, name, by="tier") for p in (99, 50)}


def query(expression: str, ref_id: str = "A") -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(SOURCE).ref_id(ref_id).expr(expression)


def steps(first: str, *rest: tuple[float, str]) -> dashboard.ThresholdsConfig:
    values = [model.Threshold(None, first), *(model.Threshold(*step) for step in rest)]
    return dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(values)


def colour(name: str) -> model.DynamicConfigValue:
    return model.DynamicConfigValue("color", {"mode": "fixed", "fixedColor": name})


def figure(
    title: str, description: str, unit: str, expression: str, colours: dashboard.ThresholdsConfig
) -> stat.Panel:
    panel = stat.Panel().title(title).description(description).unit(unit).span(4).height(3)
    panel.datasource(SOURCE).with_target(query(expression).instant()).thresholds(colours)
    panel.color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.THRESHOLDS))
    panel.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    panel.graph_mode(common_model.BigValueGraphMode.NONE).no_value("-")
    return panel.color_mode(common_model.BigValueColorMode.VALUE)


def graph(title: str, description: str, unit: str, lines: dict[str, str]) -> timeseries.Panel:
    """`lines` maps each legend to its query."""
    panel = timeseries.Panel().title(title).description(description).unit(unit).span(6).height(6)
    panel.datasource(SOURCE).min(0).line_width(1).show_points(common_model.VisibilityMode.AUTO)
    panel.color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.PALETTE_CLASSIC))
    legend = common.VizLegendOptions().display_mode(common_model.LegendDisplayMode.LIST)
    panel.legend(legend.placement(common_model.LegendPlacement.BOTTOM).show_legend(True))
    panel.tooltip(common.VizTooltipOptions().mode(common_model.TooltipDisplayMode.MULTI))
    for ref_id, (name, expression) in zip(ascii_uppercase, lines.items(), strict=False):
        # The least step makes $__rate_interval a minute, whatever the data source's settings.
        panel.with_target(query(expression, ref_id).range().interval("15s").legend_format(name))
    return panel


def latency(title: str, description: str, name: str, metric: str) -> timeseries.Panel:
    return beside_limit(title, description, {**by_tier(name), "limit": limit(metric)})


def beside_limit(title: str, description: str, lines: dict[str, str]) -> timeseries.Panel:
    panel = graph(title, description, "s", lines)
    dashed = model.DynamicConfigValue("custom.lineStyle", {"fill": "dash", "dash": [10, 10]})
    thick = model.DynamicConfigValue("custom.lineWidth", 2)
    dotted = model.DynamicConfigValue("custom.lineStyle", {"fill": "dot", "dash": [0, 4]})
    panel.override_by_name("limit", [colour("red"), dashed, thick])
    return panel.override_by_regexp("/^P50/", [dotted]).span(8).height(7)


def stacked(panel: timeseries.Panel, *names: str) -> timeseries.Panel:
    for name in names:
        panel.override_by_name(name, [colour(COLOURS[name])])
    stacking = common.StackingConfig().mode(common_model.StackingMode.NORMAL)
    return panel.stacking(stacking).fill_opacity(40)


def inter_token_heat_map() -> heatmap.Panel:
    buckets = query(samples("everytoken_inter_token_latency_seconds", by="le"))
    panel = heatmap.Panel().title("Inter-token latency").unit("s").span(8).height(7)
    panel.description(
        "Tokens of about the last minute, by the gap before them. A second band above the main one "
        "is decoding that stalls while another request's prompt is read."
    )
    panel.datasource(SOURCE).max_data_points(120).calculate(False).cell_gap(0)
    buckets.range().interval("15s").format(PromQueryFormat.HEATMAP)
    panel.with_target(buckets.legend_format("{{le}}"))
    panel.rows_frame(heatmap.RowsHeatmapOptions().layout(common_model.HeatmapCellLayout.LE))
    scheme = heatmap.HeatmapColorOptions().mode(heatmap_model.HeatmapColorMode.SCHEME)
    panel.color(scheme.scheme("Viridis").steps(64).fill("green").exponent(0.5))
    panel.cell_values(heatmap.CellValues().unit("suffix: tokens").decimals(0))
    axis = heatmap.YAxisConfig().axis_placement(common_model.AxisPlacement.LEFT)
    return panel.y_axis(axis.unit("s"))


def verdict() -> list[stat.Panel]:
    over_limit = steps("green", (0.8, "orange"), (1, "red"))
    return [
        figure(
            "Within the SLO",
            "Share of judged requests in the time range that met both limits, from exact counts. "
            "An unstreamed one is judged by its duration, and a failure is a miss. "
            "Needs --slo-ttft or --slo-tpot. The objective is 99%.",
            "percentunit",
            share(
                rate("everytoken_slo_requests_total", f'result="met", {PROXY}', window=RANGE),
                rate("everytoken_slo_requests_total", f"{JUDGED}, {PROXY}", window=RANGE),
            ),
            steps("red", (0.99, "green")),
        ).decimals(2),
        figure(
            "TTFT P99 / limit",
            "The worst tier's P99 time to first token over the time range, as a share of "
            "--slo-ttft. Above 100%, look at the engine's queue and KV cache.",
            "percentunit",
            worst_tier(TTFT, "ttft"),
            over_limit,
        ).decimals(0),
        figure(
            "TPOT P99 / limit",
            "The worst tier's P99 time per output token over the time range, as a share of "
            "--slo-tpot. Above 100%, look at the running requests and the heat map.",
            "percentunit",
            worst_tier(TPOT, "tpot"),
            over_limit,
        ).decimals(0),
        figure(
            "Failed",
            "Share of requests in the time range that ended in an engine error, a cut stream, a "
            "time-out or a rejection. Clients that erred or left are not failures.",
            "percentunit",
            share(
                rate("everytoken_failures_total", PROXY, window=RANGE),
                rate("everytoken_requests_total", PROXY, window=RANGE),
            ),
            steps("green", (0.001, "orange"), (0.01, "red")),
        ).decimals(2),
        figure(
            "Output",
            "Mean output tokens a second over the time range, idle time included.",
            "suffix: tok/s",
            rate("everytoken_output_tokens_total", window=RANGE),
            steps("text"),
        ).decimals(1),
        figure(
            "Engines up",
            "Share of the instances whose proxy can be scraped and reaches its engine, now.",
            "percentunit",
            f"avg(everytoken_engine_up{{{INSTANCE}}} or up{{{PROCESS}}})",
            steps("red", (1, "green")),
        ).decimals(0),
    ]


def what_clients_get() -> list[timeseries.Panel | heatmap.Panel]:
    output = rate("everytoken_output_tokens_total")
    tokens = graph(
        "Tokens a second",
        "Output tokens on the left axis, and prompt tokens on the right.",
        "suffix: tok/s",
        {"output": output, "prompt": rate("everytoken_prompt_tokens_total")},
    ).override_by_name("prompt", [model.DynamicConfigValue("custom.axisPlacement", "right")])
    goodput = graph(
        "Goodput",
        "Requests a second that met both limits, under those that missed one or failed. "
        "`unknown` ones may have missed, but lack a count of their tokens or a limit.",
        "reqps",
        {"{{result}}": rate("everytoken_slo_requests_total", by="result")},
    )
    outcomes = graph(
        "Outcomes",
        "Requests a second by how they ended. `truncated` is a stream that the engine cut off.",
        "reqps",
        {"{{outcome}}": rate("everytoken_requests_total", by="outcome")},
    )
    return [
        latency(
            "Time to first token",
            "From a streamed request's arrival to its first token, by prompt length.",
            TTFT,
            "ttft",
        ),
        latency(
            "Time per output token",
            "Each completed answer's mean time per token after the first, by prompt length.",
            TPOT,
            "tpot",
        ),
        inter_token_heat_map(),
        stacked(goodput, "met", "missed"),
        tokens,
        stacked(outcomes, *(name for name in COLOURS if name not in ("met", "missed"))),
        graph(
            "Silent tokens",
            "Share of output tokens that showed nothing: special tokens, held-back text and parts "
            "of a character. A jump means that clients wait while the engine generates.",
            "percentunit",
            {"silent": f"{rate('everytoken_silent_tokens_total')} / ({output} > 0)"},
        ),
    ]


def why() -> list[timeseries.Panel]:
    lag = rate("everytoken_event_loop_lag_seconds_bucket", INSTANCE, by="le, instance")
    return [
        graph(
            "Engine queue",
            "Requests in vLLM. Waiting ones add to TTFT, and more running ones raise TPOT.",
            "short",
            {
                "waiting": f"sum(vllm:num_requests_waiting{{{ENGINE}}})",
                "running": f"sum(vllm:num_requests_running{{{ENGINE}}})",
            },
        ),
        graph(
            "Engine time before the first token",
            "Mean time that finished requests spent in vLLM's queue, and having their prompt "
            "read. Queueing calls for more replicas, and prefill for a faster engine.",
            "s",
            {
                phase: f"{rate(f'vllm:request_{phase}_time_seconds_sum', ENGINE)}"
                f" / ({rate(f'vllm:request_{phase}_time_seconds_count', ENGINE)} > 0)"
                for phase in ("queue", "prefill")
            },
        ),
        graph(
            "KV cache in use",
            "For each engine. Near 100%, vLLM queues new requests and preempts running ones.",
            "percentunit",
            {"{{instance}}": f"max by (instance) (vllm:kv_cache_usage_perc{{{ENGINE}}})"},
        ).max(1),
        graph(
            "Proxy event-loop lag",
            "P99 of how late each proxy runs a timer. Lag near the TPOT means that the proxy, "
            "not the engine, delays tokens: give it more CPU.",
            "s",
            {"{{instance}}": f"histogram_quantile(0.99, {lag})"},
        ),
    ]


def pacing() -> list[timeseries.Panel]:
    gaps = "everytoken_inter_token_latency_seconds"
    lines = {
        f"P{p:g}": f"histogram_quantile({p / 100:g}, {samples(gaps, by='le')}) >= 0"
        for p in (99.9, 99, 50)
    }
    late = rate("everytoken_late_steps_total", INSTANCE, by="instance")
    paced = rate("everytoken_paced_steps_total", INSTANCE, by="instance")
    return [
        beside_limit(
            "Gap between tokens",
            "How long streams wait for a token, beside --max-gap if the engine paces its prompts. "
            "With drafts, a step's wait is divided among its tokens.",
            lines | {"limit": f"max(everytoken_max_gap_seconds{{{INSTANCE}}})"},
        ).span(12),
        graph(
            "Steps over the gap",
            "Share of the steps for which a stream waited that took longer than --max-gap. Near "
            "100%, the gap cannot be held, and the engine's log says why.",
            "percentunit",
            {"{{instance}}": f"{late} / ({paced} > 0)"},
        )
        .span(12)
        .height(7),
    ]


def tenants() -> list[timeseries.Panel]:
    """The tenants' counters have no model label."""

    def of(counter: str, labels: str = INSTANCE) -> str:
        return rate(f"everytoken_tenant_{counter}_total", labels, by="tenant")

    def top(expression: str) -> dict[str, str]:
        return {"{{tenant}}": f"topk(10, {expression})"}

    missed = of("slo_requests", f'result="missed", {INSTANCE}')
    judged = of("slo_requests", f"{JUDGED}, {INSTANCE}")
    return [
        graph(
            "Requests by tenant",
            "The ten busiest tenants at each time, over all models. Needs --tenant.",
            "reqps",
            top(f"{of('requests')} > 0"),
        ),
        graph(
            "Uncached prompt tokens by tenant",
            "Prompt tokens less those that the engine said were cached. Reading them is what "
            "stalls other streams: `everytoken explain` names the requests.",
            "suffix: tok/s",
            top(f"{of('prompt_tokens')} - {of('cached_tokens')} > 0"),
        ),
        graph(
            "Output tokens by tenant",
            "Counted when each request ends.",
            "suffix: tok/s",
            top(f"{of('output_tokens')} > 0"),
        ),
        graph(
            "Missed the SLO, by tenant",
            "Share of each tenant's judged requests that missed a limit or failed.",
            "percentunit",
            top(f"{missed} / ({judged} > 0)"),
        ).max(1),
    ]


def details() -> list[timeseries.Panel]:
    in_flight = f"sum by (instance) (everytoken_requests_in_flight{{{INSTANCE}}})"
    missed = rate("everytoken_slo_requests_total", f'result="missed", {PROXY}', by="instance")
    judged = rate("everytoken_slo_requests_total", f"{JUDGED}, {PROXY}", by="instance")
    return [
        graph(
            "Missed the SLO, by instance",
            "Share of each replica's judged requests, streamed or not, that missed or failed.",
            "percentunit",
            {"{{instance}}": f"{missed} / ({judged} > 0)"},
        ).max(1),
        graph(
            "Request duration",
            "From arrival to the end, by prompt length. An unstreamed answer has no other latency.",
            "s",
            by_tier("everytoken_request_duration_seconds"),
        ),
        graph(
            "Time to first answer",
            "From arrival to the first content or tool call. Its lead over TTFT is reasoning.",
            "s",
            by_tier("everytoken_time_to_first_answer_seconds"),
        ),
        graph(
            "TTFT P99 by instance",
            "One line apart from the rest is a slow replica, or one that gets the long prompts.",
            "s",
            {"{{instance}}": quantile(0.99, TTFT, by="instance")},
        ),
        graph(
            "Open requests",
            "Requests open in each proxy, of any model. It shows how evenly load is spread.",
            "short",
            {"{{instance}}": in_flight},
        ),
        graph(
            "Preemptions",
            "Requests a second that vLLM put back in the queue for want of KV cache.",
            "reqps",
            {"{{instance}}": rate("vllm:num_preemptions_total", ENGINE, by="instance")},
        ),
        graph(
            "Source of token counts",
            "`ids` is exact for each chunk, `usage` for each request; `chunks` is a lower bound.",
            "reqps",
            {"{{source}}": rate("everytoken_counted_requests_total", by="source")},
        ),
        graph(
            "Measuring misses",
            "Events a second that were forwarded but could not be measured. It should be 0.",
            "ops",
            {"misses": rate("everytoken_measuring_misses_total")},
        ),
        graph(
            "Proxy CPU",
            "A proxy is one process, so 100% is its ceiling.",
            "percentunit",
            {"{{instance}}": rate("process_cpu_seconds_total", PROCESS, by="instance")},
        ),
        graph(
            "Proxy memory",
            "Resident memory of each proxy.",
            "bytes",
            {"{{instance}}": f"max by (instance) (process_resident_memory_bytes{{{PROCESS}}})"},
        ),
    ]


def choice(name: str, series: str) -> dashboard.QueryVariable:
    variable = dashboard.QueryVariable(name).label(name.capitalize()).datasource(SOURCE)
    variable.query(f"label_values({series}, {name})").sort(model.VariableSort.ALPHABETICAL_ASC)
    variable.refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED).multi(True).include_all(True)
    return variable.current(model.VariableOption(text="All", value="$__all"))


def build() -> dict[str, Any]:
    board = dashboard.Dashboard("everytoken").uid("everytoken").tags(["everytoken", "vllm"])
    board.description("Is the service within its SLO, and if not, why?")
    board.time("now-30m", "now").refresh("10s").tooltip(model.DashboardCursorSync.CROSSHAIR)
    board.with_variable(
        dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
    )
    board.with_variable(choice("model", "everytoken_requests_total").all_value(".*"))
    # From `up`, so that proxies that are down are listed too.
    board.with_variable(choice("instance", 'up{job="everytoken"}').all_value(".*"))
    for panel in (*verdict(), *what_clients_get(), *why(), *pacing()):
        board.with_panel(panel)
    for title, panels in (("Tenants", tenants()), ("Details", details())):
        board.with_row(dashboard.Row(title))
        for panel in panels:
            board.with_panel(panel)
    built: dict[str, Any] = json.loads(JSONEncoder().encode(board.build()))
    for number, built_panel in enumerate(built["panels"], 1):
        built_panel["id"] = number
    return built


if __name__ == "__main__":
    text = json.dumps(build(), indent=2, sort_keys=True)
    Path(__file__).with_name("everytoken.json").write_text(f"{text}\n")
