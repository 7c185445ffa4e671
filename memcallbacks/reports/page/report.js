// Keeps the page in step with the three switches.

const chosen = { ...data.first };

/** Fills a switch, and keeps the choice if it is still on offer. */
function offer(name, values, fallback = values[0], label = String) {
  if (!values.includes(chosen[name])) chosen[name] = fallback;
  const select = byId(name);
  select.replaceChildren(...values.map((value) => new Option(label(value), value, false, value === chosen[name])));
  select.disabled = values.length < 2;
  select.parentElement.hidden = !values.length;
  select.onchange = () => show({ [name]: values[select.selectedIndex] });
}

function showPacked(id, table, options = {}) {
  showTable(id, unpack(table), Object.keys(table.columns), { total: table.total, ...options });
}

function showStep(step) {
  const ops = unpack(step.ops);
  byId("step-number").textContent = step.step;
  byId("step-peak").textContent = step.sentence;
  const names = ["op_index", "op", "phase", "module", "source", "alloc_bytes", "freed_bytes", "workspace_bytes", "peak_bytes"];
  showTable("ops", ops, names, { total: step.ops.total, sortBy: "alloc_bytes" });
  showPacked("modules", step.modules);
  showPacked("tensors", step.tensors, { sortBy: "size_bytes" });
  return Promise.all([drawStep(step, ops), drawTreemap(step)]);
}

async function show(change) {
  Object.assign(chosen, change);
  offer("rank", [...new Set(data.runs.map((run) => run.rank))]);
  const runs = data.runs.filter((run) => run.rank === chosen.rank);
  const byPeak = (a, b) => (b.peak_bytes ?? 0) - (a.peak_bytes ?? 0);
  offer("device", runs.map((run) => run.device), [...runs].sort(byPeak)[0].device);
  const run = runs.find((each) => each.device === chosen.device);
  const steps = data.steps.filter((step) => step.rank === run.rank && step.device === run.device)
    .sort((a, b) => a.step - b.step);
  const numbered = (number) => steps.find((step) => step.step === number);
  const label = (number) => `${number} (peak ${formatBytes(numbered(number).peak_bytes)})`;
  offer("step", steps.map((step) => step.step), [...steps].sort(byPeak)[0]?.step, label);
  const step = numbered(chosen.step);

  byId("traced").hidden = !step;
  byId("untraced").hidden = Boolean(step);
  showPacked("epochs", run.epochs);
  showPacked("regions", run.regions);
  const [chart] = await Promise.all([drawRun(run, steps, step), step && showStep(step)]);
  chart.removeAllListeners("plotly_click");
  chart.on("plotly_click", ({ points }) => {
    const ring = points.find((point) => point.data.name === "traced");
    if (ring) show({ step: ring.x });
  });
  document.body.dataset.shown = [chosen.rank, chosen.device, chosen.step].join(" ").trim();
}

if (data.omittedSteps) {
  byId("omitted").textContent = `${data.omittedSteps.toLocaleString("en")} more traced steps are left out; `
    + "to_html(step=, global_rank=) includes any of them.";
}
showTable("places", data.runs.length > 1 ? data.runs : [], ["rank", "device", "status", "stepCount", "peak_bytes", "rss_bytes"], {
  sortBy: "peak_bytes",
});
if (data.runs.length) {
  show({});
} else {
  document.querySelectorAll("nav, main").forEach((part) => (part.hidden = true));
  document.body.dataset.shown = "";
}
