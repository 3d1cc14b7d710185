"use strict";
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const table = byId("matrix"), form = byId("filters"), dialog = byId("details");
const heads = [...table.tHead.rows[0].cells], rows = [...table.tBodies[0].rows];
const filters = [...form.elements].filter((element) => element.name);
const PAGE_ROWS = 10;
let current = null; // the table's one tab stop

const isShown = (button) => !button.closest("[hidden]");
const buttonsIn = (parent) => [...parent.querySelectorAll("button")].filter(isShown);

function makeCurrent(button) {
  if (current) current.tabIndex = -1;
  current = button;
  if (current) current.tabIndex = 0;
}

// The address holds the filters and the open cell, so that a view can be sent to someone.
function remember() {
  const state = new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
  if (dialog.open) state.set("cell", current.value);
  try {
    history.replaceState(null, "", `#${state}`);
  } catch {} // a sandboxed frame has no address of its own
}

function filter() {
  const { find, outcome, tag, compiler, regressions } = Object.fromEntries(new FormData(form));
  const words = find.toLowerCase().split(/\s+/);
  heads.forEach((head, column) => {
    const hidden = Boolean(column && compiler && head.dataset.compiler !== compiler);
    if (head.hidden !== hidden) for (const row of table.rows) row.cells[column].hidden = hidden;
  });
  const matches = (button) =>
    !button.parentElement.hidden &&
    (!outcome || button.dataset.outcome === outcome) &&
    (!regressions || button.classList.contains("alarm"));
  rows.forEach((row, index) => {
    const text = row.cells[0].textContent.toLowerCase();
    row.hidden = !(
      words.every((word) => text.includes(word)) &&
      (!tag || data.tags[index].includes(tag)) &&
      [...row.querySelectorAll("button")].some(matches)
    );
  });
  const shown = rows.filter((row) => !row.hidden);
  byId("shown").value = `${shown.length} of ${rows.length} shown`;
  byId("nothing").hidden = shown.length > 0;
  if (!current || !isShown(current)) makeCurrent(shown.length ? buttonsIn(shown[0])[0] : null);
}

function show(button) {
  makeCurrent(button);
  const numbers = data.cells[button.value];
  const { link, ...parts } = Object.fromEntries(data.keys.map((key, index) => [key, data.texts[numbers[index]]]));
  parts.tags = data.tags[rows.indexOf(button.closest("tr"))].join(", ");
  for (const [id, text] of Object.entries(parts)) {
    byId(id).textContent = text;
    byId(id).closest("[data-part]")?.toggleAttribute("hidden", !text);
  }
  if (link) byId("source").href = link;
  else byId("source").removeAttribute("href");
  Object.assign(byId("verdict"), { textContent: button.textContent, className: button.className });
  const graph = byId(`graph-${numbers[data.keys.indexOf("code")]}`);
  const missing = parts.code ? "No graph can be read from this code." : "The results file does not hold this model.";
  byId("graph").replaceChildren(graph ? graph.content.cloneNode(true) : missing);
  byId("copy").textContent = "Copy";
  if (!dialog.open) dialog.showModal();
  dialog.scrollTop = 0;
  byId("log").scrollTop = byId("log").scrollHeight; // a log's cause is at its end
}

function neighbour(event) {
  const inRow = buttonsIn(current.closest("tr")), column = current.parentElement.cellIndex;
  const shown = rows.filter((row) => !row.hidden), at = shown.indexOf(current.closest("tr"));
  // The nearest cell that was run, so that a gap in a column is no dead end.
  const down = (steps) => {
    const distance = (button) => Math.abs(button.parentElement.cellIndex - column);
    const row = shown[Math.max(0, Math.min(shown.length - 1, at + steps))];
    return buttonsIn(row).sort((a, b) => distance(a) - distance(b))[0];
  };
  const whole = event.ctrlKey || event.metaKey;
  switch (event.key) {
    case "ArrowLeft": return inRow[inRow.indexOf(current) - 1] ?? current;
    case "ArrowRight": return inRow[inRow.indexOf(current) + 1] ?? current;
    case "ArrowUp": return down(-1);
    case "ArrowDown": return down(1);
    case "PageUp": return down(-PAGE_ROWS);
    case "PageDown": return down(PAGE_ROWS);
    case "Home": return whole ? down(-rows.length) : inRow[0];
    case "End": return whole ? down(rows.length) : inRow.at(-1);
  }
}

function restore() {
  const state = new URLSearchParams(location.hash.slice(1));
  for (const element of filters) {
    if (element.type === "checkbox") element.checked = state.has(element.name);
    else element.value = state.get(element.name) ?? "";
    if (element.selectedIndex === -1) element.selectedIndex = 0;
  }
  filter();
  const button = state.has("cell") && buttonsIn(table).find((each) => each.value === state.get("cell"));
  if (button) show(button);
}

table.addEventListener("focusin", (event) => makeCurrent(event.target));
table.addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (!button) return;
  show(button);
  remember();
});
table.addEventListener("keydown", (event) => {
  const next = !event.altKey && neighbour(event);
  if (!next) return;
  event.preventDefault();
  next.focus({ preventScroll: true });
  next.scrollIntoView({ block: "nearest", inline: "nearest" });
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || dialog.open || event.target === form.elements.find) return;
  event.preventDefault();
  form.elements.find.focus();
});
form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("input", () => {
  filter();
  remember();
});
byId("clear").addEventListener("click", () => {
  form.reset();
  form.dispatchEvent(new Event("input"));
});
byId("close").addEventListener("click", () => dialog.close());
byId("copy").addEventListener("click", async () => {
  getSelection().selectAllChildren(byId("rerun"));
  try {
    await navigator.clipboard.writeText(byId("rerun").textContent);
    byId("copy").textContent = "Copied";
  } catch {
    byId("copy").textContent = "Selected"; // no clipboard on plain http
  }
});
dialog.addEventListener("close", () => {
  if (!dialog.open) current.focus();
  remember();
});
addEventListener("hashchange", restore);
// The sticky header and first column must not cover the cell that has the focus.
const sticky = new ResizeObserver(() => {
  table.parentElement.style.scrollPadding = `${table.tHead.offsetHeight + 12}px 12px 12px ${heads[0].offsetWidth + 8}px`;
});
sticky.observe(heads[0]);
form.hidden = false;
restore();
