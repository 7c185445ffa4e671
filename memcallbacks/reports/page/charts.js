// The three charts. Plotly reads some HTML in its labels, so every name goes through `asText`.

const data = JSON.parse(byId("data").textContent);
const colours = data.colours;
const CONFIG = {
  responsive: true,
  displaylogo: false,
  modeBarButtons: [["toImage", "zoom2d", "pan2d", "resetScale2d"]],
};
const LAYOUT = {
  font: { family: "system-ui, sans-serif", size: 12, color: "#1d232b" },
  margin: { l: 64, r: 12, t: 34, b: 44 },
  legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
  hoverlabel: { bgcolor: "white", bordercolor: "#c5ccd3", align: "left", font: { color: "#1d232b" } },
};
const NOTE = { showarrow: false, yref: "paper", y: 1, yanchor: "top", font: { size: 11, color: "#59636e" } };

const asText = (name) => name.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const highest = (values) => values.reduce((most, value) => Math.max(most, value ?? 0), 0);
const sizeUnit = (most) => (most >= 2 ** 31 ? [2 ** 30, "GiB"] : most < 2 ** 20 ? [2 ** 10, "KiB"] : [2 ** 20, "MiB"]);
const timeUnit = (most) => (most >= 2 ? [1, "s"] : [0.001, "ms"]);
const countAxis = (text, span) => ({
  title: { text }, showgrid: false, zeroline: false, tickformat: ",d", ticks: "outside", dtick: span < 10 ? 1 : null,
});
const valueAxis = (text, most) => ({
  title: { text }, range: [0, most * 1.2 || 1], fixedrange: true, nticks: 6, zerolinecolor: "#8c959f", gridcolor: "#0000000f",
});

function drawRun(run, steps, chosen) {
  const words = { peak_bytes: "peak", allocated_bytes: "after the step", reserved_bytes: "reserved" };
  const panels = [
    { title: "Tensors", names: Object.keys(words), height: 240 },
    { title: "RSS", names: ["rss_bytes"], height: 125 },
    { title: "Step time", names: ["duration_s", "median_s"], height: 125 },
  ].map((panel) => ({ ...panel, names: panel.names.filter((name) => run.curves[name]) }))
    .filter((panel) => panel.names.length);
  byId("run-chart").closest("section").hidden = !panels.length || (run.stepCount < 2 && steps.length > 0);
  const height = panels.reduce((sum, panel) => sum + panel.height, 0);
  const layout = { ...LAYOUT, height: height + 80, hovermode: "x unified", hoversubplots: "axis" };
  const traces = [];
  let top = height;
  panels.forEach((panel, position) => {
    const number = position ? position + 1 : "";
    const most = highest(panel.names.flatMap((name) => run.curves[name][1]));
    const [unit, unitName] = (panel.title === "Step time" ? timeUnit : sizeUnit)(most);
    const domain = [(top - panel.height) / height, (top - (position ? 26 : 0)) / height];
    top -= panel.height;
    layout[`yaxis${number}`] = { ...valueAxis(`${panel.title} (${unitName})`, most / unit), domain };
    if (panel.title === "RSS") delete layout[`yaxis${number}`].range; // from 0, its growth would not show
    layout.xaxis = { ...countAxis("Step", run.stepCount), anchor: `y${number}` };
    for (const name of panel.names) {
      const [x, y] = run.curves[name];
      const isBackdrop = name === "duration_s" && "median_s" in run.curves;
      traces.push({
        x, y: y.map((value) => value / unit), yaxis: `y${number}`, name: words[name] ?? (name === "median_s" ? "median" : panel.title),
        mode: name === "duration_s" && !isBackdrop ? "markers" : x.length < 30 ? "lines+markers" : "lines",
        opacity: isBackdrop ? 0.3 : 1,
        marker: { size: 4, color: colours.levels[name] }, showlegend: name in words,
        line: { color: colours.levels[name], width: 1.6, dash: name === "reserved_bytes" ? "dash" : "solid" },
        hovertemplate: `%{y:,.2f} ${unitName}`,
      });
    }
    if (panel.title === "Tensors" && steps.length) {
      const fills = steps.map((step) => (step === chosen ? "#1d232b" : "white"));
      traces.push({
        x: steps.map((step) => step.step), y: steps.map((step) => step.peak_bytes / unit), name: "traced",
        mode: "markers", marker: { size: 8, color: fills, line: { color: "#1d232b", width: 1 } }, hoverinfo: "none",
      });
    }
  });
  const rule = (x, color) => ({
    type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, layer: "below", line: { color, width: 1 },
  });
  layout.shapes = [
    ...run.epochStarts.map(([step]) => rule(step, "#d8dee4")),
    ...run.marks.map((mark) => rule(mark.step, colours.alert)),
  ];
  layout.annotations = [
    ...run.epochStarts.map(([x, epoch]) => ({ ...NOTE, x, xanchor: "left", text: `epoch ${epoch}` })),
    ...run.marks.map((mark, position) => ({
      ...NOTE, x: mark.step, yshift: -16 * (1 + (position % 4)), bgcolor: "#ffffffd0",
      xanchor: mark.step > run.stepCount * 0.8 ? "right" : "left",
      text: asText(mark.kind.replaceAll("_", " ")), font: { size: 11, color: colours.alert },
    })),
  ];
  return Plotly.react("run-chart", traces, layout, CONFIG);
}

function describeOp(op) {
  const sizes = { allocates: op.alloc_bytes, frees: op.freed_bytes, workspace: op.workspace_bytes };
  const levels = { peak: op.peak_bytes, after: op.allocated_bytes, reserved: op.reserved_bytes };
  const listed = (values) => Object.entries(values).filter(([, size]) => size)
    .map(([name, size]) => `${name} ${formatBytes(size)}`).join(", ");
  const place = [op.phase, op.module, op.source].filter(Boolean).map(asText).join(" · ");
  return [`<b>${asText(op.op)}</b> #${op.op_index}`, place, listed(sizes), listed(levels)].filter(Boolean).join("<br>");
}

function drawStep(step, ops) {
  byId("step-chart").hidden = !ops.length;
  if (!ops.length) return;
  // An op covers x from its index to the next one's, so the last level is there twice.
  const x = [...ops.map((op) => op.op_index), ops.at(-1).op_index + 1];
  const most = highest([step.peak_bytes, highest(ops.map((op) => op.reserved_bytes))]);
  const [unit, unitName] = sizeUnit(most);
  const series = (value) => [...ops, ops.at(-1)].map((op) => (value(op) == null ? null : value(op) / unit));
  const band = (name, color, value) => ({
    x, y: series(value), name, stackgroup: "live", mode: "lines", fillcolor: color,
    line: { width: 0, shape: "hv" }, hoverinfo: "skip",
  });
  const traces = Object.entries(colours.categories)
    .filter(([name]) => `live_${name}_bytes` in ops[0])
    .map(([name, color]) => band(name, color, (op) => op[`live_${name}_bytes`]));

  const spikes = ops.filter((op) => op.spike_bytes > op.allocated_bytes);
  if (spikes.length) {
    const colour = colours.categories.workspace;
    traces.push(band("inside an op", colour, (op) => op.spike_bytes - op.allocated_bytes));
    // As lines too, since one op of thousands is narrower than a pixel.
    traces.push({
      x: spikes.flatMap((op) => Array(3).fill(op.op_index + 0.5)),
      y: spikes.flatMap((op) => [op.allocated_bytes / unit, op.spike_bytes / unit, null]),
      mode: "lines", line: { color: colour, width: 1 }, legendgroup: "inside", showlegend: false, hoverinfo: "skip",
    });
    traces.at(-2).legendgroup = "inside";
  }
  for (const [name, dash] of [["allocated", "solid"], ["active", "dot"], ["reserved", "dash"]]) {
    if (!(`${name}_bytes` in ops[0])) continue;
    const line = { color: colours.levels[`${name}_bytes`], width: 1.2, dash, shape: "hv" };
    traces.push({ x, y: series((op) => op[`${name}_bytes`]), name, mode: "lines", line, hoverinfo: "skip" });
  }
  traces.push({
    x: ops.map((op) => op.op_index + 0.5), y: ops.map((op) => op.spike_bytes / unit), text: ops.map(describeOp),
    mode: "lines", line: { width: 0 }, hoverinfo: "text", showlegend: false,
  });

  const span = x.at(-1) - x[0];
  const phases = step.phases.filter(([name]) => name in colours.phases).map(([name, a, b]) => [name, x[a], x[b]]);
  const peakAt = step.peakOp == null ? x[0] : x[step.peakOp] + 0.5;
  return Plotly.react("step-chart", traces, {
    ...LAYOUT, height: 420, hovermode: "x",
    xaxis: { ...countAxis("Operators, in the order that they ran", span), range: [x[0], x.at(-1)] },
    yaxis: valueAxis(`${step.quantity} (${unitName})`, most / unit),
    shapes: phases.filter(([, x0, x1]) => x1 - x0 > span / 1000).map(([name, x0, x1]) => ({
      type: "rect", x0, x1, yref: "paper", y0: 0, y1: 1, layer: "below", line: { width: 0 },
      fillcolor: colours.phases[name],
    })),
    annotations: [
      ...phases.filter(([, x0, x1]) => x1 - x0 > span * 0.06).map(([text, x0, x1]) => ({ ...NOTE, x: (x0 + x1) / 2, text })),
      {
        x: peakAt, y: step.peak_bytes / unit, text: `Peak ${formatBytes(step.peak_bytes)}`, arrowhead: 0,
        arrowwidth: 1, ax: peakAt - x[0] > span / 2 ? -60 : 60, ay: -14,
      },
    ],
  }, CONFIG);
}

function drawTreemap(step) {
  // Ids are numbers, since a module may have any name.
  const nodes = new Map();
  const add = (key, label, parent, size, colour, path) => {
    if (!nodes.has(key)) nodes.set(key, { id: `n${nodes.size}`, label, parent: parent?.id ?? "", size: 0, colour, path });
    nodes.get(key).size += size;
    return nodes.get(key);
  };
  for (const { module, category, size_bytes: size } of unpack(step.alive)) {
    const parts = module ? module.split(".") : [];
    let parent = add("root", "everything", null, size, "#eef1f4", "everything");
    parts.forEach((part, depth) => {
      const path = parts.slice(0, depth + 1).join(".");
      const label = /^\d+$/.test(part) ? parts.slice(Math.max(depth - 1, 0), depth + 1).join(".") : part;
      parent = add(`module ${path}`, label, parent, size, depth % 2 ? "#eef1f4" : "#dfe4ea", path);
    });
    add(`${category} of ${module}`, category, parent, size, colours.categories[category], module && `${module}: ${category}`);
  }
  const column = (value) => [...nodes.values()].map(value);
  const share = (node) => `${formatBytes(node.size)}, ${((100 * node.size) / step.peak_bytes).toFixed(1)}% of the peak`;
  return Plotly.react("treemap", [{
    type: "treemap", branchvalues: "total", ids: column((node) => node.id), parents: column((node) => node.parent),
    labels: column((node) => asText(node.label)), values: column((node) => node.size),
    text: column((node) => formatBytes(node.size)), textinfo: "label+text", hoverinfo: "text",
    hovertext: column((node) => `<b>${asText(node.path || node.label)}</b><br>${share(node)}`),
    marker: { colors: column((node) => node.colour), pad: { t: 17, l: 2, r: 2, b: 2 }, line: { width: 0.5, color: "white" } },
    tiling: { pad: 1 }, textfont: { size: 11 },
  }], { ...LAYOUT, height: nodes.size > 12 ? 520 : 260, margin: { l: 0, r: 0, t: 22, b: 0 } }, { ...CONFIG, modeBarButtons: [["toImage"]] });
}
