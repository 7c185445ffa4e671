// Sortable tables. Names reach the page only as `textContent`, so none is ever read as markup.

const ROWS_SHOWN = 200;
const HEADERS = {
  alloc_bytes: "Allocates", freed_bytes: "Frees", delta_bytes: "Change", op_index: "#", step_count: "Steps",
  parameter_bytes: "Parameters", gradient_bytes: "Gradients", activation_bytes: "Activations",
  peak_reserved_bytes: "Reserved", rss_peak_bytes: "RSS peak", rss_bytes: "RSS", stepCount: "Steps",
  tensor_shape: "Shape", born_op: "Born at #", freed_op: "Freed at #",
};

const byId = (id) => document.getElementById(id);

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function formatBytes(size) {
  for (const [power, name, digits] of [[40, "TiB", 2], [30, "GiB", 2], [20, "MiB", 1], [10, "KiB", 1]]) {
    if (Math.abs(size) >= 2 ** power) return `${(size / 2 ** power).toFixed(digits)} ${name}`;
  }
  return `${size} B`;
}

/** The rows of a table that `data.py` packed. */
function unpack(table) {
  const rows = Array.from({ length: table.length }, () => ({}));
  for (const [name, column] of Object.entries(table.columns)) {
    let sum = 0;
    const values = column.values ?? column.codes?.map((code) => column.words[code] ?? null)
      ?? column.changes.map((change) => (sum += change));
    values.forEach((value, row) => (rows[row][name] = value));
  }
  return rows;
}

function cellText(name, value) {
  if (value == null) return "";
  if (name === "module") return value || "(root)";
  if (!name.endsWith("_bytes")) return String(value);
  return (name === "delta_bytes" && value > 0 ? "+" : "") + formatBytes(value);
}

function header(name) {
  return HEADERS[name] ?? name[0].toUpperCase() + name.slice(1).replace("_bytes", "");
}

function showTable(id, rows, names, { total = rows.length, sortBy = null } = {}) {
  byId(id).closest("section").hidden = !rows.length;
  names = names.filter((name) => rows.some((row) => row[name] != null));
  const numeric = new Set(names.filter((name) => rows.some((row) => typeof row[name] === "number")));
  const className = (name) => (numeric.has(name) ? "number" : "");
  const body = element("tbody");
  const count = element("span", { className: "quiet" });
  const filter = element("input", { type: "search", placeholder: "Filter", ariaLabel: "Filter", oninput: fill });
  let descending = true;

  const heads = names.map((name) => {
    const onclick = () => {
      descending = name === sortBy ? !descending : numeric.has(name);
      sortBy = name;
      fill();
    };
    return element("th", { className: className(name), onclick }, element("button", {}, header(name)));
  });

  function compare({ [sortBy]: a }, { [sortBy]: b }) {
    if (a == null || b == null) return (a == null) - (b == null); // unknown goes last either way
    const order = numeric.has(sortBy) ? a - b : a.localeCompare(b, undefined, { numeric: true });
    return descending ? -order : order;
  }

  function fill() {
    const wanted = filter.value.toLowerCase();
    const fits = (row) => names.some((name) => cellText(name, row[name]).toLowerCase().includes(wanted));
    const found = rows.filter(fits);
    if (sortBy) found.sort(compare);
    const shown = found.slice(0, ROWS_SHOWN);
    body.replaceChildren(...shown.map((row) => element("tr", {}, ...names.map((name) => {
      const text = cellText(name, row[name]);
      const title = text && name.endsWith("_bytes") ? `${row[name].toLocaleString("en")} bytes` : text;
      return element("td", { className: className(name), textContent: text, title });
    }))));
    heads.forEach((head, at) => (head.ariaSort = names[at] !== sortBy ? null : descending ? "descending" : "ascending"));
    const kept = rows.length < total ? `; this page holds ${rows.length.toLocaleString("en")}` : "";
    count.textContent = `${shown.length} of ${total.toLocaleString("en")} rows${kept}`;
  }

  fill();
  const table = element("table", {}, element("thead", {}, element("tr", {}, ...heads)), body);
  const tools = element("div", { className: "tools", hidden: total <= 12 }, filter, count);
  byId(id).replaceChildren(tools, element("div", { className: "scroll" }, table));
}
