// Draws the spans of spans.py on two charts that share one window of time.

const byId = (id) => document.getElementById(id);
const step = JSON.parse(byId("step").textContent);
const deflated = new Blob([Uint8Array.from(atob(step.spans), (letter) => letter.charCodeAt(0))]);
const inflated = new Response(deflated.stream().pipeThrough(new DecompressionStream("deflate")));
const table = new Float32Array(await inflated.arrayBuffer());
const count = table.length / 8;
const columns = Array.from({ length: 8 }, (_, number) => table.subarray(number * count, (number + 1) * count));
const [activities, rows, starts, lengths, exposed, hidden, microBatches, chunks] = columns;
const spansOfRow = Array.from({ length: step.stages * step.replicas }, () => []);
rows.forEach((row, span) => spansOfRow[row].push(span));

const LABELS = 68, AXIS = 24, MARGIN = 6; // pixels
const view = { from: 0, to: step.seconds, replica: step.busiest };
const style = getComputedStyle(document.body);
const colours = {};
const colourOf = (kind) => (colours[kind] ??= style.getPropertyValue(`--${kind}`));
const kindOf = (span) => step.activities[activities[span]].kind;
const clamp = (value, least, most) => Math.min(Math.max(value, least), most);
const number = (value) => value.toLocaleString("en");

function duration(seconds, digits = 3) {
  const [scale, unit] = seconds >= 1 || seconds === 0 ? [1, "s"] : [1e3, "ms"];
  return `${Number((seconds * scale).toPrecision(digits))} ${unit}`;
}

// A chart has a band for each stage, and in each band a row for each of `replicas()`.
class Chart {
  constructor(canvas, replicas, band, isDetailed) {
    Object.assign(this, { canvas, replicas, band, isDetailed, gap: band >= 12 ? 3 : 1 });
    canvas.style.height = `${AXIS + band * step.stages}px`;
    canvas.addEventListener("pointerdown", (event) => {
      this.pressedAt = event.offsetX;
      canvas.setPointerCapture(event.pointerId);
    });
    canvas.addEventListener("pointermove", (event) => this.move(event));
    canvas.addEventListener("pointerup", (event) => this.release(event));
    canvas.addEventListener("pointercancel", () => this.endDrag());
    canvas.addEventListener("pointerleave", () => (byId("tip").hidden = true));
  }

  get width() {
    return this.canvas.clientWidth - LABELS - MARGIN;
  }

  timeAt(x) {
    return view.from + clamp((x - LABELS) / this.width, 0, 1) * (view.to - view.from);
  }

  placeAt(y) {
    const stage = clamp(Math.floor((y - AXIS) / this.band), 0, step.stages - 1), replicas = this.replicas();
    const within = (y - AXIS - stage * this.band) / (this.band - this.gap);
    return { stage, replica: replicas[clamp(Math.floor(within * replicas.length), 0, replicas.length - 1)] };
  }

  draw() {
    const { canvas } = this, context = canvas.getContext("2d"), replicas = this.replicas();
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    context.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(context, { font: "12px system-ui, sans-serif", textBaseline: "middle" });
    this.drawAxis(context);
    const height = (this.band - this.gap) / replicas.length, labelEvery = Math.ceil(14 / this.band);
    for (let stage = 0; stage < step.stages; stage++) {
      const top = AXIS + stage * this.band;
      Object.assign(context, { fillStyle: style.color, textAlign: "left" });
      if (stage % labelEvery === 0) context.fillText(`Stage ${stage}`, 0, top + (this.band - this.gap) / 2);
      if (!this.isDetailed) context.fillRect(LABELS - 6, top + view.replica * height, 4, Math.max(height, 2));
      context.fillStyle = colourOf("idle");
      context.fillRect(LABELS, top, this.width, this.band - this.gap);
      replicas.forEach((replica, place) => {
        const [above, below] = [place, place + 1].map((edge) => Math.round(top + edge * height));
        if (below > above) this.drawRow(context, stage * step.replicas + replica, above, below - above);
      });
    }
  }

  drawAxis(context) {
    const shown = view.to - view.from, least = shown / Math.max(2, this.width / 90);
    const power = 10 ** Math.floor(Math.log10(least));
    const spacing = power * [1, 2, 5, 10].find((factor) => factor * power >= least);
    Object.assign(context, { fillStyle: style.color, textAlign: "left", globalAlpha: 0.7 });
    for (let tick = Math.ceil(view.from / spacing); tick * spacing <= view.to; tick++) {
      const x = LABELS + ((tick * spacing - view.from) / shown) * this.width, text = duration(tick * spacing, 7);
      context.fillRect(Math.round(x), 4, 1, AXIS - 6);
      if (x + context.measureText(text).width < LABELS + this.width) context.fillText(text, x + 4, 11);
    }
    context.globalAlpha = 1;
  }

  drawRow(context, row, top, height) {
    const scale = this.width / (view.to - view.from);
    context.textAlign = "center";
    for (const span of spansOfRow[row]) {
      const kind = kindOf(span), left = Math.max(starts[span] - view.from, 0) * scale;
      const width = (Math.min(starts[span] + lengths[span], view.to) - view.from) * scale - left;
      if (width <= 0) continue;
      const fill = (colour, above, tall) => {
        context.fillStyle = colourOf(colour);
        context.fillRect(LABELS + left, top + above, width > 6 ? width - 0.7 : width, tall);
      };
      // Transfers within layers take their share of the span's height.
      const computing = height * (1 - exposed[span] / lengths[span]);
      const behind = Math.min((height * hidden[span]) / lengths[span], computing / 3);
      fill(kind, 0, computing - behind);
      if (behind > 0) fill("hidden", computing - behind, behind);
      if (computing < height) fill("transfer", computing, height - computing);
      const isLayers = kind === "forward" || kind === "backward", label = String(microBatches[span]);
      if (this.isDetailed && isLayers && computing - behind >= 12 && width > 2 + 8 * label.length) {
        context.fillStyle = kind === "forward" ? "#10243d" : "#fff";
        context.fillText(label, LABELS + left + width / 2, top + (computing - behind) / 2 + 1);
      }
    }
  }

  move(event) {
    const tip = byId("tip"), { offsetX: x, offsetY: y } = event;
    tip.hidden = this.pressedAt !== undefined || x < LABELS || y < AXIS;
    if (this.pressedAt !== undefined) {
      const { left, top, height } = this.canvas.getBoundingClientRect();
      const box = { left: left + Math.min(x, this.pressedAt), width: Math.abs(x - this.pressedAt), top, height };
      for (const [side, pixels] of Object.entries(box)) byId("selection").style[side] = `${pixels}px`;
      byId("selection").hidden = false;
    } else if (!tip.hidden) {
      tip.textContent = describe(this.placeAt(y), this.timeAt(x)).join("\n");
      tip.style.left = `${clamp(event.clientX + 14, 0, innerWidth - tip.offsetWidth - 20)}px`;
      tip.style.top = `${clamp(event.clientY + 14, 0, innerHeight - tip.offsetHeight)}px`;
    }
  }

  endDrag() {
    this.pressedAt = undefined;
    byId("selection").hidden = true;
  }

  release(event) {
    const edges = [this.pressedAt ?? event.offsetX, event.offsetX].sort((a, b) => a - b);
    this.endDrag();
    if (edges[1] - edges[0] > 4) return show(...edges.map((x) => this.timeAt(x)));
    view.replica = this.placeAt(event.offsetY).replica;
    draw();
  }
}

function describe({ stage, replica }, time) {
  const row = stage * step.replicas + replica, first = row * step.ranksARow;
  const ranks = step.ranksARow > 1 ? `ranks ${first} to ${first + step.ranksARow - 1}` : `rank ${first}`;
  const where = `Stage ${stage}, replica ${replica}: ${ranks}`;
  const span = spansOfRow[row].find((one) => starts[one] <= time && time < starts[one] + lengths[one]);
  if (span === undefined) return ["Idle: it waits for other ranks", where];
  const lines = [step.activities[activities[span]].name, `${duration(lengths[span])}, from ${duration(starts[span], 4)}`];
  if (exposed[span] > 0) lines.push(`${duration(exposed[span])} of that it waits for transfers`);
  if (hidden[span] > 0) lines.push(`${duration(hidden[span])} of transfers run behind its compute`);
  if (microBatches[span] >= 0) {
    const [tokens, media] = [step.tokens, step.mediaTokens].map((of) => number(of[microBatches[span]][replica]));
    lines.push(`Micro-batch ${microBatches[span]}: ${tokens} tokens, ${media} of them media`);
    lines.push(`Chunk ${chunks[span]}: ${step.layers[chunks[span]]} layer(s)`);
  }
  return [...lines, where];
}

function show(from, to) {
  const shown = clamp(to - from, step.seconds / 1e4, step.seconds);
  view.from = clamp(from, 0, step.seconds - shown);
  view.to = view.from + shown;
  draw();
}

function draw() {
  if (byId("replica")) byId("replica").value = view.replica;
  charts.forEach((chart) => chart.draw());
}

const charts = [new Chart(byId("pipeline"), () => [view.replica], clamp(Math.floor(640 / step.stages), 8, 40), true)];
if (step.replicas > 1) {
  const replicas = [...Array(step.replicas).keys()];
  const rowHeight = clamp(Math.floor(640 / spansOfRow.length), 1, 16);
  charts.push(new Chart(byId("all"), () => replicas, Math.min(rowHeight * step.replicas, 2048) + 3, false));
  for (const replica of replicas) {
    byId("replica").add(new Option(`replica ${replica}${replica === step.busiest ? ", the busiest" : ""}`, replica));
  }
  byId("replica").addEventListener("change", (event) => {
    view.replica = Number(event.target.value);
    draw();
  });
}
const moves = { in: [1 / 4, -1 / 4], out: [-1 / 2, 1 / 2], earlier: [-1 / 2, -1 / 2], later: [1 / 2, 1 / 2] };
for (const [id, [left, right]] of Object.entries(moves)) {
  byId(id).addEventListener("click", () => {
    const shown = view.to - view.from;
    show(view.from + left * shown, view.to + right * shown);
  });
}
byId("whole").addEventListener("click", () => show(0, step.seconds));
addEventListener("resize", draw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
draw();
document.body.dataset.drawn = "";
