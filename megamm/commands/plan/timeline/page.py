"""Lays a step out. The page loads nothing, and Jinja escapes every value."""

import base64
import zlib
from collections import defaultdict
from importlib import resources

import jinja2
import numpy as np

from megamm.commands.plan import report
from megamm.commands.plan.ranking import GIB, Estimate, Planner
from megamm.commands.plan.simulator.flops import MEDIA_TOKENS, TOKENS
from megamm.commands.plan.timeline.spans import Spans, spans_of
from megamm.commands.plan.workload import Workload

_LEGEND = {
    "towers": "Towers",
    "forward": "Layers, forward",
    "backward": "Layers, backward",
    "head": "Head and loss",
    "transfer": "Transfers",
    "update": "Optimizer",
}


def render_page(estimate: Estimate, workload: Workload, planner: Planner) -> str:
    """Shows the simulated step whose time is nearest to the average."""
    layout, simulated = estimate.layout, planner.simulator.simulate(estimate.layout)
    step = int(np.abs(simulated.seconds - simulated.seconds.mean()).argmin())
    seconds, spans = float(simulated.seconds[step]), spans_of(simulated, step)
    spent, of_replicas = defaultdict[str, float](float), np.zeros(layout.dp)
    in_all = seconds * layout.pp * layout.dp
    for one in spans:
        spent[one.kind] += (one.seconds - one.exposed).sum() / in_all
        spent["transfer"] += one.exposed.sum() / in_all
        spent["hidden"] += one.hidden.sum() / in_all
        of_replicas += np.bincount(one.rows % layout.dp, one.seconds, layout.dp)
    shares = [(kind, name, spent[kind]) for kind, name in _LEGEND.items() if spent[kind]]
    shares.append(("idle", "Idle", max(0, 1 - sum(share for _, _, share in shares))))
    work = simulated.work[..., step * layout.dp : (step + 1) * layout.dp].round().astype(int)
    data = {
        "seconds": seconds,
        "stages": layout.pp,
        "replicas": layout.dp,
        "ranksARow": layout.tp * layout.cp,
        "busiest": int(of_replicas.argmax()),
        "layers": layout.stages,
        "tokens": work[TOKENS].tolist(),
        "mediaTokens": work[MEDIA_TOKENS].tolist(),
        "activities": [{"kind": one.kind, "name": one.name} for one in spans],
        "spans": _packed(spans),
    }
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"number": "{:,.0f}".format, "percent": "{:.1%}".format, "rough": "{:,.3g}".format}
    files = resources.files(__package__)
    return environment.from_string(files.joinpath("page.html").read_text("utf-8")).render(
        name=workload.name,
        described=report.described(layout, workload),
        estimate=estimate,
        gib=estimate.fullest.total / GIB,
        flags=report.to_paste(layout),
        where_to_paste=report.where_to_paste(workload),
        assumptions=report.assumptions(workload, planner.machine),
        shares=shares,
        hidden=spent["hidden"],
        data=data,
        script=files.joinpath("page.js").read_text("utf-8"),
    )


def _packed(spans: list[Spans]) -> str:
    """Returns the number of each span's activity and then the arrays, in float32, deflated. There may be a million."""
    tables = [np.stack([np.full(len(one.rows), number), *one[2:]]) for number, one in enumerate(spans)]
    return base64.b64encode(zlib.compress(np.concatenate(tables, 1).astype("<f4").tobytes())).decode()
